// The fallback GEMM stage: the warps of gemm.cuh, with an mma.sync main loop for Hopper and Blackwell.
//
// It is written to be plainly right. Each consumer warp computes 16 rows, and so reads all of the tile's B.
#include "epilogue_fusion.cuh"
#include "epilogue_store.cuh"
#include "producer.cuh"
#include "tile_scheduler.cuh"

namespace ctaflow {

constexpr int FIRST_CONSUMER_WARP = 4, CONSUMER_WARPS = TILE_M / WARP_M;
constexpr int MMA_N = 8, MMA_K = 16;

static_assert(DTYPE == Dtype::bf16 && !QUANTISES, "FP8 has no portable kernel");
static_assert(TILE_M == 128 && TILE_N <= 256, "a tile has rows for eight warps, and 256 columns at most");
static_assert(CLUSTER_SIZE == 1 && !PINGPONG, "a CTA works alone, on one tile at a time");

// Returns the address of a row's 16-byte chunk number `chunk`, under the 128-byte swizzle.
__device__ inline u32 swizzled_address(u32 operand, u32 row, u32 chunk) {
  return operand + row * ROW_BYTES + (chunk ^ row % 8) * 16;
}

__device__ inline void mma_k_block(float (&accum)[ROW_VALUES], u32 k_block, int warp_m) {
  const u32 lane = lane_id();
#pragma unroll
  for (int k = 0; k < TILE_K; k += MMA_K) {
    u32 a[4], b[4];
    // A's four matrices go down and then along K. B's go along K and then to the next 8 columns.
    ldmatrix_x4(a, swizzled_address(k_block, warp_m * WARP_M + lane % 16, k / 8 + lane / 16));
#pragma unroll
    for (int column = 0; column < TILE_N; column += 2 * MMA_N) {
      ldmatrix_x4(b, swizzled_address(k_block + A_BYTES, column + lane / 16 * MMA_N + lane % 8,
                                      k / 8 + lane / 8 % 2));
      mma_m16n8k16(accum + column / 2, a, b);
      mma_m16n8k16(accum + (column + MMA_N) / 2, a, b + 2);
    }
  }
}

// Arrives once for the whole warp on a pipeline stage's empty barrier.
__device__ inline void release_stage(Barrier &empty) {
  __syncwarp();
  if (lane_id() == 0) empty.arrive();
}

// `warp_m` is the warp's index along M, from 0 to 7.
__device__ inline void run_consumer_warp(const Stage &stage, const GemmParams &params, SharedStorage &smem,
                                         int warp_m) {
  const bool traces = threadIdx.x == FIRST_CONSUMER_WARP * WARP;
  RowsEpilogue epilogue(params, smem, warp_m);
  PipelineState<NUM_STAGES> pipe;
  for (u32 work_index = 0;; work_index++) {
    const int tile = warp_uniform(fetch_work(smem, work_index).tile);
    if (tile == NO_TILE) return;
    smem.full_barriers[pipe.index].wait(pipe.phase);
    if (traces) trace_start(stage, tile);
    float accum[ROW_VALUES] = {};
#pragma unroll 1
    for (int k = 0; k < params.num_k_blocks; k++, pipe.advance()) {
      smem.full_barriers[pipe.index].wait(pipe.phase);
      __syncwarp();
      mma_k_block(accum, smem_address(smem.k_blocks[pipe.index]), warp_m);
      fence_proxy_async_shared();  // TMA will overwrite what these ordinary loads have read.
      release_stage(smem.empty_barriers[pipe.index]);
    }
    if (traces) trace_end(stage, tile);
    epilogue.load_row_scales(tile_origin(params, tile));
    epilogue.add_residuals(accum, pipe, release_stage);
    epilogue.write(accum, tile_origin(params, tile));
  }
}

extern "C" __global__ void __launch_bounds__((FIRST_CONSUMER_WARP + CONSUMER_WARPS) * WARP, 1)
portable_gemm(const __grid_constant__ Stage stage, const __grid_constant__ GemmParams params) {
  SharedStorage &smem = shared_storage();
  const int warp = warp_uniform(threadIdx.x / WARP);
  if (warp == PRODUCER_WARP) init_producer(params, smem);
  if (warp == FIRST_STORE_WARP) init_barriers(smem, CONSUMER_WARPS);
  __syncwarp();
  setup_arrive();
  if (warp == PRODUCER_WARP) preload(params, smem);
  if (warp == SCHEDULER_WARP) return run_scheduler_warp(stage, params, smem);
  setup_wait();
  if (warp == PRODUCER_WARP) run_producer_warp(stage, params, smem);
  else if (warp < FIRST_CONSUMER_WARP) run_store_warp(stage, params, smem, warp - FIRST_STORE_WARP);
  else run_consumer_warp(stage, params, smem, warp - FIRST_CONSUMER_WARP);
}

}  // namespace ctaflow
