// The Blackwell GEMM stage. It compiles for sm_100a and has not yet been run on a Blackwell GPU, so
// runtime/selfcheck tries it in a process of its own before anything relies on it.
//
// Beside the roles of gemm.cuh, one thread issues the multiplies and eight warps drain their sums. Tensor
// memory holds two tiles of sums, so one tile drains while the next is multiplied.
#include "epilogue.cuh"
#include "loader.cuh"
#include "scheduler.cuh"
#include "storer.cuh"
#include "tensor_memory.cuh"

namespace ctaflow {

constexpr int FIRST_DRAIN_WARP = 4, DRAIN_WARPS = TILE_M / STRIP_ROWS;
constexpr int ISSUE_WARP = FIRST_DRAIN_WARP + DRAIN_WARPS;
constexpr int MMA_K = 16, FRAGMENT_COLUMNS = 16;
constexpr int BUFFERS = 2;

constexpr u32 power_of_two_from(u32 least, u32 power = 32) {
  return power >= least ? power : power_of_two_from(least, 2 * power);
}
constexpr u32 TENSOR_COLUMNS = power_of_two_from(BUFFERS * TILE_N);

static_assert(TILE_M == 128 && TILE_N <= 256, "a tile has a row for each lane, and 256 columns at most");
static_assert(LAST_COLUMNS == SLAB_COLUMNS, "tensor memory is read a full slab at a time");
static_assert(CLUSTER == 1 && TEAMS == 1, "a CTA works alone, on one tile at a time");
static_assert(STEPS + BUFFERS + SLABS + 3 < MAILBOXES, "unread mail could be overwritten");

// FP32 sums of two K-major BF16 operands, in the shape of the tile.
constexpr u32 INSTRUCTION = 1 << 4 | 1 << 7 | 1 << 10 | TILE_N / 8 << 17 | TILE_M / 16 << 24;
static_assert(TILE_N != 256 || INSTRUCTION == 0x08400490);

// A K-major operand whose groups of 8 rows lie 1024 bytes apart; version 1; the 128-byte swizzle.
__device__ inline u64 describe(u32 address) {
  return (address & 0x3ffff) >> 4 | 1ull << 16 | u64(8 * ROW_BYTES >> 4) << 32 | 1ull << 46 | 2ull << 61;
}

struct Sums {
  Barrier full[BUFFERS], free[BUFFERS];
  u32 address;  // in tensor memory

  __device__ void init() {
    for (Barrier &barrier : full) barrier.init(1);
    for (Barrier &barrier : free) barrier.init(DRAIN_WARPS);
  }

  __device__ u32 of(u32 buffer) const { return address + buffer * TILE_N; }
};

static_assert(sizeof(Sums) <= sizeof(Shared::spare));

// A warp's role.
__device__ inline void multiply_tiles(const Stage &stage, const Gemm &gemm, Shared &shared, Sums &sums) {
  if (!elect_one()) return;
  Cursor<STEPS> step;
  Cursor<BUFFERS> buffer;
  for (u32 number = 0;; number++, buffer.step()) {
    const int tile = read_mail(shared, number).tile;
    if (tile == NO_TILE) return;
    sums.free[buffer.index].wait(buffer.parity ^ 1);
    const u32 target = sums.of(buffer.index);
    shared.step_full[step.index].wait(step.parity);
    trace_start(stage, tile);
#pragma unroll 1
    for (int k_step = 0; k_step < gemm.k_steps; k_step++, step.step()) {
      shared.step_full[step.index].wait(step.parity);
      fence_after_barrier();
      const u32 operands = shared_address(shared.steps[step.index]);
#pragma unroll
      for (int k = 0; k < TILE_K; k += MMA_K)
        multiply(target, describe(operands + 2 * k), describe(operands + SOURCE_BYTES + 2 * k), INSTRUCTION,
                 k_step || k);
      arrive_after_multiplies(shared.step_free[step.index]);
    }
    arrive_after_multiplies(sums.full[buffer.index]);
  }
}

__device__ inline void read_slab(float (&values)[SlabWriter::SUMS], u32 address) {
  __syncwarp();  // Lanes leave a barrier's wait one by one, and these instructions need them all.
#pragma unroll
  for (int column = 0; column < SLAB_COLUMNS; column += FRAGMENT_COLUMNS)
    read_fragments(values + column / 2, address + column);
  await_fragments(values);
}

// The role of eight warps. A warp reaches only its quarter of the lanes, so two share each quarter's 32 rows.
__device__ inline void drain_tiles(const Stage &stage, const Gemm &gemm, Shared &shared, Sums &sums,
                                   int warp) {
  constexpr int SLAB_STRIPS = SLAB_ROWS / STRIP_ROWS;
  const int strip = warp % 4 * 2 + (warp - FIRST_DRAIN_WARP) / 4;
  SlabWriter writer(gemm, shared, strip / SLAB_STRIPS, strip % SLAB_STRIPS);
  Cursor<BUFFERS> buffer;
  for (u32 number = 0;; number++, buffer.step()) {
    const int tile = uniform(read_mail(shared, number).tile);
    if (tile == NO_TILE) return;
    sums.full[buffer.index].wait(buffer.parity);
    fence_after_barrier();
    if (threadIdx.x == FIRST_DRAIN_WARP * WARP) trace_end(stage, tile);
    const u32 address = sums.of(buffer.index) + (strip * STRIP_ROWS << 16);
    const int left = corner_of(gemm, tile).column;
#pragma unroll 1
    for (int across = 0; across < SLABS_ACROSS; across++) {
      const int column = slab_column(across);
      float values[SlabWriter::SUMS], ups[SlabWriter::SUMS] = {};
      read_slab(values, address + column);
      if constexpr (GATED) read_slab(ups, address + OUTPUT_COLUMNS + column);
      writer.write(values, ups, left, across);
    }
    fence_before_barrier();
    __syncwarp();
    if (lane_id() == 0) sums.free[buffer.index].arrive();
  }
}

extern "C" __global__ void __launch_bounds__((ISSUE_WARP + 1) * WARP, 1)
blackwell_gemm(const __grid_constant__ Stage stage, const __grid_constant__ Gemm gemm) {
  Shared &shared = shared_memory();
  Sums &sums = reinterpret_cast<Sums &>(shared.spare);
  const int warp = uniform(threadIdx.x / WARP);
  if (warp == 1) prepare_loads(gemm, shared);
  if (warp == 2) {
    if (elect_one()) sums.init();
    init_barriers(shared, 1);
  }
  if (warp == ISSUE_WARP) allocate_columns(&sums.address, TENSOR_COLUMNS);
  __syncwarp();
  fence_before_barrier();
  begin_set_up();
  if (warp == 1) load_head(gemm, shared);
  if (warp == 0) {
    schedule_tiles(stage, gemm, shared);
  } else {
    end_set_up();
    fence_after_barrier();
    if (warp == 1) load_tiles(stage, gemm, shared);
    else if (warp < FIRST_DRAIN_WARP) store_tiles(stage, gemm, shared, warp - 2);
    else if (warp < ISSUE_WARP) drain_tiles(stage, gemm, shared, sums, warp);
    else multiply_tiles(stage, gemm, shared, sums);
  }
  // The only way out. An empty queue, a missed deadline and an abort all reach the roles as NO_TILE, and each
  // tile before that has been drained, so no multiply is still in flight.
  __syncwarp();
  fence_before_barrier();
  __syncthreads();
  fence_after_barrier();
  if (warp == ISSUE_WARP) free_columns(sums.address, TENSOR_COLUMNS);
}

}  // namespace ctaflow
