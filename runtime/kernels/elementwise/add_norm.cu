// Adds a residual and applies the RMS norm after it in one pass, with a CTA for each row. The sources and the
// sum must be dense.
//
// Between partitions the same pass also does the all-reduce. Ranks own the rows in turn. A row's owner adds
// every rank's update to its own residual, and writes the normed row to all ranks, or the sum if no norm
// follows.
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

__device__ inline void add_norm(const Rank *ranks, u32 count, u32 owner, const Floats *scale, u32 columns,
                                float epsilon) {
  const u64 first = u64(blockIdx.x) * columns;
  Floats sums[HELD];
  // Past the row's end a thread rereads its last vector: a branch would keep the loads from overlapping.
  const auto column = [&](int i) { return min(threadIdx.x + i * blockDim.x, columns - 1); };
  const auto inside = [&](int i) { return threadIdx.x + i * blockDim.x < columns; };
#pragma unroll
  for (int i = 0; i < HELD; i++) sums[i] = widen(ranks[owner].residual[first + column(i)]);
  for (u32 rank = 0; rank < count; rank++)
#pragma unroll
    for (int i = 0; i < HELD; i++) add(sums[i], widen(ranks[rank].update[first + column(i)]));

  float squares = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    if (!inside(i)) continue;
    for (float x : sums[i].at) squares += x * x;
    for (u32 rank = scale ? owner : 0; rank < (scale ? owner + 1 : count); rank++)
      if (ranks[rank].sum) ranks[rank].sum[first + column(i)] = narrow(sums[i]);
  }
  if (!scale) return;

  const float factor = rsqrtf(block_sum(squares) / (columns * VECTOR) + epsilon);
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    if (!inside(i)) continue;
    const Floats gain = scale[column(i)];
    for (int j = 0; j < VECTOR; j++) sums[i].at[j] *= factor * gain.at[j];
    for (u32 rank = 0; rank < count; rank++) ranks[rank].normed.store(blockIdx.x, column(i), sums[i]);
  }
}

extern "C" __global__ void __launch_bounds__(1024)
residual_norm(const __grid_constant__ Ranks<1> own, const Floats *scale, u32 columns, float epsilon) {
  add_norm(own.of, 1, 0, scale, columns, epsilon);
}

extern "C" __global__ void __launch_bounds__(1024)
residual_all_reduce(const __grid_constant__ Ranks<MAX_RANKS> ranks, const Floats *scale, u32 columns,
                    float epsilon, u32 count) {
  add_norm(ranks.of, count, blockIdx.x % count, scale, columns, epsilon);
}
