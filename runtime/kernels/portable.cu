// The fallback GEMM stage: the roles of gemm.cuh, and an mma.sync main loop for Hopper and Blackwell.
//
// It is written to be plainly right. Each warp computes 16 rows, and so reads all of the tile's weights.
#include "epilogue.cuh"
#include "loader.cuh"
#include "scheduler.cuh"
#include "storer.cuh"

namespace ctaflow {

constexpr int FIRST_MATH_WARP = 4, MATH_WARPS = TILE_M / STRIP_ROWS;
constexpr int MMA_N = 8, MMA_K = 16;
constexpr int SUMS = TILE_N / 2;  // in each thread

static_assert(TILE_M == 128 && TILE_N <= 256, "a tile has eight strips, and 256 columns at most");
static_assert(CLUSTER == 1 && TEAMS == 1, "a CTA works alone, on one tile at a time");

// Four 8 x 8 matrices, a quarter of the warp naming the rows of each. `piece` counts 16 bytes along a row.
__device__ inline void load_matrices(u32 (&matrices)[4], u32 operand, u32 row, u32 piece) {
  const u32 swizzled = operand + row * ROW_BYTES + (piece ^ row % 8) * 16;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(swizzled) : "memory");
}

__device__ inline void multiply(float *sums, const u32 (&source)[4], const u32 *weights) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(source[0]), "r"(source[1]), "r"(source[2]), "r"(source[3]), "r"(weights[0]), "r"(weights[1]));
}

__device__ inline void multiply_step(float (&sums)[SUMS], u32 step, int strip) {
  const u32 lane = lane_id();
#pragma unroll
  for (int k = 0; k < TILE_K; k += MMA_K) {
    u32 source[4], weights[4];
    // The source's matrices go down and then along K. The weights' go along K and then to the next 8 columns.
    load_matrices(source, step, strip * STRIP_ROWS + lane % 16, k / 8 + lane / 16);
#pragma unroll
    for (int column = 0; column < TILE_N; column += 2 * MMA_N) {
      load_matrices(weights, step + SOURCE_BYTES, column + lane / 16 * MMA_N + lane % 8,
                    k / 8 + lane / 8 % 2);
      multiply(sums + column / 2, source, weights);
      multiply(sums + (column + MMA_N) / 2, source, weights + 2);
    }
  }
}

// The role of eight warps, numbered by their strips.
__device__ inline void compute_tiles(const Stage &stage, const Gemm &gemm, Shared &shared, int strip) {
  constexpr int SLAB_STRIPS = SLAB_ROWS / STRIP_ROWS;
  const bool traces = threadIdx.x == FIRST_MATH_WARP * WARP;
  SlabWriter writer(gemm, shared, strip / SLAB_STRIPS, strip % SLAB_STRIPS);
  Cursor<STEPS> step;
  for (u32 number = 0;; number++) {
    const int tile = uniform(read_mail(shared, number).tile);
    if (tile == NO_TILE) return;
    shared.step_full[step.index].wait(step.parity);
    if (traces) trace_start(stage, tile);
    float sums[SUMS] = {};
#pragma unroll 1
    for (int k = 0; k < gemm.k_steps; k++, step.step()) {
      shared.step_full[step.index].wait(step.parity);
      __syncwarp();
      multiply_step(sums, shared_address(shared.steps[step.index]), strip);
      fence_shared_for_tma();  // TMA overwrites what these ordinary loads have read.
      __syncwarp();
      if (lane_id() == 0) shared.step_free[step.index].arrive();
    }
    if (traces) trace_end(stage, tile);
    writer.write_all(sums, corner_of(gemm, tile).column);
  }
}

extern "C" __global__ void __launch_bounds__((FIRST_MATH_WARP + MATH_WARPS) * WARP, 1)
portable_gemm(const __grid_constant__ Stage stage, const __grid_constant__ Gemm gemm) {
  Shared &shared = shared_memory();
  const int warp = uniform(threadIdx.x / WARP);
  if (warp == 1) prepare_loads(gemm, shared);
  if (warp == 2) init_barriers(shared, MATH_WARPS);
  __syncwarp();
  begin_set_up();
  if (warp == 1) load_head(gemm, shared);
  if (warp == 0) return schedule_tiles(stage, gemm, shared);
  end_set_up();
  if (warp == 1) load_tiles(stage, gemm, shared);
  else if (warp < FIRST_MATH_WARP) store_tiles(stage, gemm, shared, warp - 2);
  else compute_tiles(stage, gemm, shared, warp - FIRST_MATH_WARP);
}

}  // namespace ctaflow
