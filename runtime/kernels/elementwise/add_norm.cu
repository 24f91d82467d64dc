// Adds a residual and applies the RMS norm after it in one pass, with a CTA for each row. The sources and the
// sum must be dense.
//
// The same pass can also do the all-reduce before it, as in TokenWeave. Ranks own the rows in turn. A row's
// owner adds every rank's update to its own residual, and writes the normed row to all ranks, or the sum if no
// norm follows. Behind an NVSwitch, the switch does those sums and copies. That part has not yet been run.
#include "output.cuh"
using namespace ctaflow;

constexpr int HELD = 4;  // vectors that a thread keeps in registers

struct Rank {
  const Vector *update, *residual;
  Vector *sum;  // null if the sum isn't kept
  Output normed;
};

template <int MOST>
struct Ranks {
  Rank of[MOST];
};

// Multicast addresses of all ranks' updates and results. `results` is null for FP8.
struct Switch {
  const Vector *updates;
  Vector *results;
};

__device__ inline Vector load_sum(const Vector *multicast) {
  Vector sum;
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2 {%0, %1, %2, %3}, [%4];"
               : "=r"(sum.pairs[0]), "=r"(sum.pairs[1]), "=r"(sum.pairs[2]), "=r"(sum.pairs[3])
               : "l"(multicast));
  return sum;
}

__device__ inline void store_to_all(Vector *multicast, Vector value) {
  asm volatile("multimem.st.relaxed.sys.global.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(multicast),
               "r"(value.pairs[0]), "r"(value.pairs[1]), "r"(value.pairs[2]), "r"(value.pairs[3]));
}

template <bool SWITCHED = false>
__device__ inline void add_norm(const Rank *ranks, u32 count, u32 row, const Floats *scale, u32 columns,
                                float epsilon, Switch through = {}) {
  const u32 owner = row % count;
  const u64 first = u64(row) * columns;
  Floats sums[HELD];
  // Past the row's end a thread rereads its last vector: a branch would keep the loads from overlapping.
  const auto column = [&](int i) { return min(threadIdx.x + i * blockDim.x, columns - 1); };
  const auto inside = [&](int i) { return threadIdx.x + i * blockDim.x < columns; };
#pragma unroll
  for (int i = 0; i < HELD; i++) sums[i] = widen(ranks[owner].residual[first + column(i)]);
  if constexpr (SWITCHED) {
    Vector updates[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) updates[i] = load_sum(through.updates + first + column(i));
    for (int i = 0; i < HELD; i++) add(sums[i], widen(updates[i]));
  }
  for (u32 rank = 0; rank < count && !SWITCHED; rank++)
#pragma unroll
    for (int i = 0; i < HELD; i++) add(sums[i], widen(ranks[rank].update[first + column(i)]));

  float squares = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    if (!inside(i)) continue;
    for (float x : sums[i].at) squares += x * x;
    if (SWITCHED && !scale) store_to_all(through.results + first + column(i), narrow(sums[i]));
    else for (u32 rank = scale ? owner : 0; rank < (scale ? owner + 1 : count); rank++)
      if (ranks[rank].sum) ranks[rank].sum[first + column(i)] = narrow(sums[i]);
  }
  if (!scale) return;

  const float factor = rsqrtf(block_sum(squares) / (columns * VECTOR) + epsilon);
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    if (!inside(i)) continue;
    const Floats gain = scale[column(i)];
    for (int j = 0; j < VECTOR; j++) sums[i].at[j] *= factor * gain.at[j];
    if (SWITCHED && through.results) store_to_all(through.results + first + column(i), narrow(sums[i]));
    else for (u32 rank = 0; rank < count; rank++) ranks[rank].normed.store(row, column(i), sums[i]);
  }
}

extern "C" __global__ void __launch_bounds__(1024)
residual_norm(const __grid_constant__ Ranks<1> own, const Floats *scale, u32 columns, float epsilon) {
  add_norm(own.of, 1, blockIdx.x, scale, columns, epsilon);
}

extern "C" __global__ void __launch_bounds__(1024)
residual_all_reduce(const __grid_constant__ Ranks<MAX_RANKS> ranks, const Floats *scale, u32 columns,
                    float epsilon, u32 count) {
  add_norm(ranks.of, count, blockIdx.x, scale, columns, epsilon);
}

// One rank's part of `residual_all_reduce`. A few CTAs take its rows in turn, and leave the other SMs free.
extern "C" __global__ void __launch_bounds__(512)
residual_own_rows(const __grid_constant__ Ranks<MAX_RANKS> ranks, const Floats *scale, u32 columns,
                  float epsilon, u32 count, u32 owner, u32 rows, Switch through) {
  for (u32 row = blockIdx.x * count + owner; row < rows; row += gridDim.x * count) {
    if (through.updates) add_norm<true>(ranks.of, count, row, scale, columns, epsilon, through);
    else add_norm(ranks.of, count, row, scale, columns, epsilon);
    __syncthreads();  // The next row reuses the scratch of `block_sum`.
  }
}
