// Kernels that surround a run: a gate that holds its start, random data, and NaNs over a stalled output.
#include "output.cuh"

using namespace ctaflow;

// The gate's two flags, which lie in pinned host memory.
struct Gate {
  u32 open, expired;
};

extern "C" __global__ void hold(Gate *gate, u64 deadline_ns) {
  u64 began = now_ns();
  while (!load_relaxed(&gate->open))
    if (now_ns() - began > deadline_ns) return store_relaxed(&gate->expired, 1);
}

// Fills the target with NaNs if the flag is set. That is rare, so one CTA is enough.
extern "C" __global__ void spoil_if(const u32 *flag, Vector *target, u64 count) {
  if (!__syncthreads_or(threadIdx.x == 0 && load_relaxed(flag))) return;
  for (u64 index = threadIdx.x; index < count; index += blockDim.x) target[index] = NANS;
}

// SplitMix64's output function (Steele, Lea and Flood, 2014).
__device__ u64 scramble(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Writes normal values that depend only on the seed and on their place in the whole tensor, so that all ways
// of sharding it agree. Each CTA writes one row.
extern "C" __global__ void fill_normal(Output target, u32 columns, u32 first_row, u32 first_column, u64 seed,
                                       float deviation) {
  u64 row_key = scramble(scramble(seed) + first_row + blockIdx.x);
  for (u32 column = threadIdx.x; column < columns; column += blockDim.x) {
    Floats values;
    for (int i = 0; i < VECTOR; i += 2) {
      u64 bits = scramble(row_key + ((first_column + column) * VECTOR + i) * 0x9e3779b97f4a7c15);
      // Box and Muller's transform, of two uniform numbers of 24 bits.
      float radius = deviation * sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
      float angle = (bits & 0xffffff) * 0x1p-24f * 6.2831853f;
      values.at[i] = radius * __cosf(angle);
      values.at[i + 1] = radius * __sinf(angle);
    }
    target.store(blockIdx.x, column, values);
  }
}
