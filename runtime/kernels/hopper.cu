// The Hopper GEMM stage: the roles of gemm.cuh in one warpgroup, and a wgmma main loop in two more.
//
// With one team, each math warpgroup computes half the rows of every tile. With two, each computes every
// other tile whole, and its epilogue hides behind the other's main loop.
//
// wgmma gives each warpgroup blocks of 64 rows, so one team can't halve 192. Such a tile is TRANSPOSED: the
// weights are the first operand, and each warpgroup has every other block of 64 columns.
#include "epilogue.cuh"
#include "loader.cuh"
#include "scheduler.cuh"
#include "storer.cuh"

namespace ctaflow {

constexpr int GROUP_WARPS = 4, MATH_WARPS = 2 * GROUP_WARPS;
constexpr int MMA_ROWS = 64, MMA_K = 16;
constexpr int BLOCKS = TRANSPOSED ? 2 : SLABS_DOWN;       // for each warpgroup
constexpr int SUMS = (TRANSPOSED ? TILE_M : TILE_N) / 2;  // of one block, in each thread
constexpr int HELD = GEMM_HELD;  // slabs that wait in registers for the next tile to start
constexpr int FIRST_HELD = STORER_SLABS - HELD;

static_assert(FIRST_HELD >= 0 && (TEAMS == 1 || !HELD), "only a shared tile holds slabs, its own");
static_assert(SUMS <= 128 && BLOCKS * SUMS <= 192, "the tile's sums don't fit in the registers");

// A K-major operand under the 128-byte swizzle, whose groups of 8 rows lie 1024 bytes apart.
__device__ inline u64 describe(u32 address) {
  return (address & 0x3ffff) >> 4 | 1ull << 16 | u64(8 * ROW_BYTES >> 4) << 32 | 1ull << 62;
}

// Inline PTX can't take an array, so the build spells out the shape and one operand for each sum.
__device__ inline void multiply(float (&sums)[SUMS], u64 left, u64 right, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " WGMMA_FLAG ", 0;"
               "wgmma.mma_async.sync.aligned." WGMMA_SHAPE ".f32.bf16.bf16 " WGMMA_OPERANDS
               ", keep, 1, 1, 0, 0; }"
               : WGMMA_SUMS(sums) : "l"(left), "l"(right), "r"(accumulate));
}

template <int PENDING>
__device__ inline void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from reading the sums ahead of the wait for them.
__device__ inline void pin(float (&sums)[BLOCKS][SUMS]) {
#pragma unroll
  for (int i = 0; i < BLOCKS * SUMS; i++) asm volatile("" : "+f"(sums[i / SUMS][i % SUMS])::"memory");
}

__device__ inline void multiply_step(float (&sums)[BLOCKS][SUMS], u32 step, int top, bool afresh) {
  constexpr int BLOCK_BYTES = (TRANSPOSED ? 2 : 1) * MMA_ROWS * ROW_BYTES;
  const u32 source = step, weights = step + SOURCE_BYTES;
  const u64 left = describe((TRANSPOSED ? weights : source) + top * ROW_BYTES);
  const u64 right = describe(TRANSPOSED ? source : weights);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < TILE_K; k += MMA_K)
#pragma unroll
    for (int block = 0; block < BLOCKS; block++)
      multiply(sums[block], left + ((block * BLOCK_BYTES + 2 * k) >> 4), right + (2 * k >> 4), k || !afresh);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The partner's multicasts land here too, so both CTAs must know.
__device__ inline void free_step(Shared &shared, u32 index) {
  if constexpr (CLUSTER == 1) {
    if (lane_id() == 0) shared.step_free[index].arrive();
  } else {
    if (lane_id() < CLUSTER) shared.step_free[index].arrive_in(lane_id());
  }
}

// Teams use the ring of steps one after the other.
__device__ inline Barrier &turn_of(Shared &shared, int team) {
  return reinterpret_cast<Barrier &>(shared.spare[team]);
}

// The role of two warpgroups, numbered 0 and 1.
class Math {
 public:
  __device__ Math(const Stage &stage, const Gemm &gemm, Shared &shared, int group)
      : stage(stage), gemm(gemm), shared(shared), team(TEAMS == 1 ? 0 : group),
        top(TEAMS == 1 ? group * (TRANSPOSED ? MMA_ROWS : STORER_ROWS) : 0),
        writer(gemm, shared, group, threadIdx.x / WARP % GROUP_WARPS) {}

  __device__ void compute_tiles() {
    const bool traces = threadIdx.x == (1 + team) * GROUP_WARPS * WARP;
    step.skip(team * gemm.k_steps);
    for (u32 number = team;; number += TEAMS) {
      const Mail mail = next_tile(stage, gemm, shared, number);
      const int tile = uniform(mail.tile), mirrors = uniform(mail.mirrors);
      if (tile == NO_TILE) return;
      if constexpr (BIAS && TRANSPOSED) start_with_transposed_bias(corner_of(gemm, tile).column);
      else if constexpr (BIAS) start_with_bias(corner_of(gemm, tile).column);
      if constexpr (TEAMS == 2) turn_of(shared, team).wait((number / TEAMS & 1) ^ (team == 0));
      shared.step_full[step.index].wait(step.parity);
      if (traces && !mirrors) trace_start(stage, tile);
      issue_steps();
      if constexpr (TEAMS == 2) {
        if (lane_id() == 0) turn_of(shared, 1 - team).arrive();
        step.skip(gemm.k_steps);
      }
      await_multiplies<0>();
      pin(sums);
      free_step(shared, previous);
      if (traces && !mirrors) trace_end(stage, tile);
      if (!mirrors) write_tile();
    }
  }

 private:
  const Stage &stage;
  const Gemm &gemm;
  Shared &shared;
  const int team, top;
  SlabWriter writer;
  Cursor<STEPS> step;
  u32 previous = 0;
  float sums[BLOCKS][SUMS];
  u32 held[HELD ? HELD : 1][SlabWriter::WORDS];
  bool holding = false;

  // The warps of a group must take the same way to every wgmma.
  __device__ bool in_whole_group(bool vote) const { return all_warps<GROUP_WARPS>(2 + (top > 0), vote); }

  __device__ bool next_step_is_full() const {
    return in_whole_group(shared.step_full[step.index].is_over(step.parity));
  }

  // Adding the bias in the epilogue would take registers that the largest tiles don't have.
  __device__ void start_with_bias(int column) {
    load_bias<OUTPUT_COLUMNS / 2>(sums[0], gemm, column);
    if constexpr (GATED) load_bias<OUTPUT_COLUMNS / 2>(sums[0] + UP_SUMS, gemm, column, true);
#pragma unroll
    for (int i = SUMS; i < BLOCKS * SUMS; i++) sums[i / SUMS][i % SUMS] = sums[0][i % SUMS];
    pin(sums);
  }

  // A lane has two columns of each block, 8 apart. If the layer is gated, the second block is the up's.
  __device__ void start_with_transposed_bias(int left) {
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      const int own = left + top + threadIdx.x / WARP % GROUP_WARPS * STRIP_ROWS + lane_id() / 4;
      const int column = own + (GATED ? 0 : block * TILE_N / 2);
      const float *bias = gemm.bias + column + (GATED ? block * gemm.columns : 0);
      const float pair[] = {column < gemm.columns ? bias[0] : 0, column + 8 < gemm.columns ? bias[8] : 0};
#pragma unroll
      for (int i = 0; i < SUMS; i++) sums[block][i] = pair[i / 2 % 2];
    }
    pin(sums);
  }

  __device__ void issue_step(int k) {
    shared.step_full[step.index].wait(step.parity);
    multiply_step(sums, shared_address(shared.steps[step.index]), top, k == 0 && !BIAS);
    await_multiplies<1>();
    if (k) free_step(shared, previous);
    previous = step.index;
    step.step();
  }

  // The last tile's held slabs go out between steps, as soon as there is room. So the tensor cores don't wait
  // even for a link, which takes tens of microseconds over the burst of a whole wave. Nor do the slabs
  // wait for a K range that is still to come.
  __device__ void issue_steps() {
    int k = 0;
    if (holding) {
#pragma unroll
      for (int i = 0; i < HELD; i++) {
#pragma unroll 1
        while (k < gemm.k_steps && (k == 0 || !in_whole_group(writer.can_put())))
          if (!FED || k == 0 || next_step_is_full()) issue_step(k++);
        writer.put(held[i], (FIRST_HELD + i) % SLABS_ACROSS);
      }
      holding = false;
    }
#pragma unroll 1
    for (; k < gemm.k_steps; k++) issue_step(k);
  }

  __device__ void write_tile() {
#pragma unroll
    for (int i = 0; i < STORER_SLABS; i++) {
      u32 words[SlabWriter::WORDS];
      u32 *place = i < FIRST_HELD ? words : held[i - FIRST_HELD];
      const float *slab = TRANSPOSED ? sums[i / SLABS_DOWN] + i % SLABS_DOWN * SlabWriter::SUMS
                                     : sums[i / SLABS_ACROSS] + slab_column(i % SLABS_ACROSS) / 2;
      SlabWriter::finish(place, slab, slab + (TRANSPOSED ? SUMS : UP_SUMS), i % SLABS_ACROSS);
      // A full step means that the next tile has come. If not, holding slabs would only delay the signal.
      if (i == FIRST_HELD) holding = next_step_is_full();
      if (i < FIRST_HELD || !holding) writer.put(place, i % SLABS_ACROSS);
    }
  }
};

extern "C" __global__ void __launch_bounds__((GROUP_WARPS + MATH_WARPS) * WARP, 1) GEMM_CLUSTER_DIMS
hopper_gemm(const __grid_constant__ Stage stage, const __grid_constant__ Gemm gemm) {
  Shared &shared = shared_memory();
  const int warp = uniform(threadIdx.x / WARP);
  if (warp == 1) prepare_loads(gemm, shared);
  if (warp >= GROUP_WARPS) {
    const int part = warp - GROUP_WARPS;
    if (part < TEAMS && elect_one()) turn_of(shared, part).init(GROUP_WARPS);
    init_barriers<MATH_WARPS>(shared, MATH_WARPS / TEAMS * CLUSTER, part);
  }
  __syncwarp();
  begin_set_up();
  if (warp == 1) load_head(gemm, shared);
  // The first warpgroup hands most of its registers to the other two.
  if (warp < GROUP_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0) return schedule_tiles(stage, gemm, shared);
    end_set_up();
    if (warp == 1) load_tiles(stage, gemm, shared);
    else store_tiles(stage, gemm, shared, warp - 2);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    end_set_up();
    Math(stage, gemm, shared, warp / GROUP_WARPS - 1).compute_tiles();
  }
}

}  // namespace ctaflow
