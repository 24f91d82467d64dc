// The Blackwell GEMM stage. It compiles for sm_100a and has not yet been run on a Blackwell GPU, so
// runtime/selfcheck tries it in a process of its own before anything relies on it.
//
// The consumers of gemm.cuh are an MMA warp, of which one thread issues, and eight epilogue warps. Tensor
// memory holds two accumulators, so that one tile's epilogue overlaps the next one's main loop.
#include "epilogue.cuh"
#include "epilogue_store.cuh"
#include "producer.cuh"
#include "tensor_memory.cuh"
#include "tile_scheduler.cuh"

namespace ctaflow {

constexpr int FIRST_EPILOGUE_WARP = 4, EPILOGUE_WARPS = TILE_M / WARP_M;
constexpr int MMA_WARP = FIRST_EPILOGUE_WARP + EPILOGUE_WARPS;
constexpr int MMA_K = 16, TMEM_LOAD_N = 16;
constexpr int ACCUM_STAGES = 2;

constexpr u32 next_power_of_two(u32 least, u32 power = 32) {
  return power >= least ? power : next_power_of_two(least, 2 * power);
}
constexpr u32 TMEM_COLUMNS = next_power_of_two(ACCUM_STAGES * TILE_N);

static_assert(TILE_M == 128 && TILE_N <= 256, "a tile has a row for each lane, and 256 columns at most");
static_assert(LAST_SUBTILE_N == SUBTILE_N, "tensor memory is read a full subtile at a time");
static_assert(CLUSTER_SIZE == 1 && !PINGPONG, "a CTA works alone, on one tile at a time");
static_assert(NUM_STAGES + ACCUM_STAGES + EPI_STAGES + 3 < SCHEDULER_STAGES,
              "an unread work tile could be overwritten");

// The instruction descriptor: an FP32 accumulator and two K-major BF16 operands, in the shape of the tile.
constexpr u32 INSTR_DESC = 1 << 4 | 1 << 7 | 1 << 10 | TILE_N / 8 << 17 | TILE_M / 16 << 24;
static_assert(TILE_N != 256 || INSTR_DESC == 0x08400490);

// Describes a K-major operand whose groups of 8 rows lie 1024 bytes apart; version 1; the 128-byte swizzle.
__device__ inline u64 make_umma_desc(u32 address) {
  return (address & 0x3ffff) >> 4 | 1ull << 16 | u64(8 * ROW_BYTES >> 4) << 32 | 1ull << 46 | 2ull << 61;
}

struct AccumPipeline {
  Barrier full_barriers[ACCUM_STAGES], empty_barriers[ACCUM_STAGES];
  u32 tmem_base;

  __device__ void init() {
    for (Barrier &barrier : full_barriers) barrier.init(1);
    for (Barrier &barrier : empty_barriers) barrier.init(EPILOGUE_WARPS);
  }

  __device__ u32 tmem_address(u32 index) const { return tmem_base + index * TILE_N; }
};

static_assert(sizeof(AccumPipeline) <= sizeof(SharedStorage::mainloop));

__device__ inline void run_mma_warp(const Stage &stage, const GemmParams &params, SharedStorage &smem,
                                    AccumPipeline &accums) {
  if (!elect_one()) return;
  PipelineState<NUM_STAGES> pipe;
  PipelineState<ACCUM_STAGES> accum_pipe;
  for (u32 work_index = 0;; work_index++, accum_pipe.advance()) {
    const int tile = fetch_work(smem, work_index).tile;
    if (tile == NO_TILE) return;
    accums.empty_barriers[accum_pipe.index].wait(accum_pipe.phase ^ 1);
    const u32 accum = accums.tmem_address(accum_pipe.index);
    smem.full_barriers[pipe.index].wait(pipe.phase);
    trace_start(stage, tile);
#pragma unroll 1
    for (int k_block = 0; k_block < params.num_k_blocks; k_block++, pipe.advance()) {
      smem.full_barriers[pipe.index].wait(pipe.phase);
      tcgen05_after_thread_sync();
      const u32 operands = smem_address(smem.k_blocks[pipe.index]);
#pragma unroll
      for (int k = 0; k < TILE_K; k += MMA_K)
        umma(accum, make_umma_desc(operands + 2 * k), make_umma_desc(operands + A_BYTES + 2 * k), INSTR_DESC,
             k_block || k);
      umma_arrive(smem.empty_barriers[pipe.index]);
    }
    umma_arrive(accums.full_barriers[accum_pipe.index]);
  }
}

__device__ inline void load_subtile(float (&accum)[Epilogue::VALUES], u32 address) {
  __syncwarp();  // Lanes leave a barrier's wait one by one, and these instructions need them all.
#pragma unroll
  for (int column = 0; column < SUBTILE_N; column += TMEM_LOAD_N)
    tmem_load(accum + column / 2, address + column);
  tmem_load_wait(accum);
}

// A warp reaches only its quarter of tensor memory's lanes, so two warps share each quarter's 32 rows.
__device__ inline void run_epilogue_warp(const Stage &stage, const GemmParams &params, SharedStorage &smem,
                                         AccumPipeline &accums, int warp) {
  const int warp_m = warp % 4 * 2 + (warp - FIRST_EPILOGUE_WARP) / 4;
  Epilogue epilogue(params, smem, warp_m / WARPS_PER_SUBTILE, warp_m % WARPS_PER_SUBTILE);
  PipelineState<ACCUM_STAGES> accum_pipe;
  for (u32 work_index = 0;; work_index++, accum_pipe.advance()) {
    const int tile = warp_uniform(fetch_work(smem, work_index).tile);
    if (tile == NO_TILE) return;
    accums.full_barriers[accum_pipe.index].wait(accum_pipe.phase);
    tcgen05_after_thread_sync();
    if (threadIdx.x == FIRST_EPILOGUE_WARP * WARP) trace_end(stage, tile);
    const u32 address = accums.tmem_address(accum_pipe.index) + (warp_m * WARP_M << 16);
    const int left = tile_origin(params, tile).column;
#pragma unroll 1
    for (int epi_n = 0; epi_n < SUBTILES_N; epi_n++) {
      const int column = subtile_column(epi_n);
      float accum[Epilogue::VALUES], accum_up[Epilogue::VALUES] = {};
      load_subtile(accum, address + column);
      if constexpr (GATED) load_subtile(accum_up, address + OUTPUT_N + column);
      epilogue.write_subtile(accum, accum_up, left, epi_n);
    }
    tcgen05_before_thread_sync();
    __syncwarp();
    if (lane_id() == 0) accums.empty_barriers[accum_pipe.index].arrive();
  }
}

extern "C" __global__ void __launch_bounds__((MMA_WARP + 1) * WARP, 1)
blackwell_gemm(const __grid_constant__ Stage stage, const __grid_constant__ GemmParams params) {
  SharedStorage &smem = shared_storage();
  AccumPipeline &accums = reinterpret_cast<AccumPipeline &>(smem.mainloop);
  const int warp = warp_uniform(threadIdx.x / WARP);
  if (warp == PRODUCER_WARP) init_producer(params, smem);
  if (warp == FIRST_STORE_WARP) {
    if (elect_one()) accums.init();
    init_barriers(smem, 1);
  }
  if (warp == MMA_WARP) tmem_allocate(&accums.tmem_base, TMEM_COLUMNS);
  __syncwarp();
  tcgen05_before_thread_sync();
  setup_arrive();
  if (warp == PRODUCER_WARP) preload(params, smem);
  if (warp == SCHEDULER_WARP) {
    run_scheduler_warp(stage, params, smem);
  } else {
    setup_wait();
    tcgen05_after_thread_sync();
    if (warp == PRODUCER_WARP) run_producer_warp(stage, params, smem);
    else if (warp < FIRST_EPILOGUE_WARP) run_store_warp(stage, params, smem, warp - FIRST_STORE_WARP);
    else if (warp < MMA_WARP) run_epilogue_warp(stage, params, smem, accums, warp);
    else run_mma_warp(stage, params, smem, accums);
  }
  // The only way out. An empty queue, a missed deadline and an abort all reach the warps as NO_TILE, and each
  // tile before that has been through its epilogue, so no MMA is still in flight.
  __syncwarp();
  tcgen05_before_thread_sync();
  __syncthreads();
  tcgen05_after_thread_sync();
  if (warp == MMA_WARP) tmem_free(accums.tmem_base, TMEM_COLUMNS);
}

}  // namespace ctaflow
