// Loads, converts and stores eight BF16 values at a time, for the memory-bound kernels.
#pragma once
#include "ordering.cuh"

namespace ctaflow {

constexpr int VECTOR = 8;
constexpr int MAX_RANKS = 80;  // more than the partitions of any GPU

// Sixteen bytes: the widest load of one thread. Every row starts on such a boundary.
struct alignas(16) Vector {
  u32 pairs[VECTOR / 2];
};

constexpr Vector NANS = {{~0u, ~0u, ~0u, ~0u}};

struct alignas(16) Floats {
  float at[VECTOR];
};

// A row-major view, counted in vectors. It may be null.
struct Rows {
  Vector *first;
  u64 pitch;

  __device__ Vector &at(u32 row, u32 column) const { return first[row * pitch + column]; }
};

__device__ inline Floats widen(Vector vector) {
  Floats floats;
#pragma unroll
  for (int i = 0; i < VECTOR / 2; i++) {
    floats.at[2 * i] = __uint_as_float(vector.pairs[i] << 16);
    floats.at[2 * i + 1] = __uint_as_float(vector.pairs[i] & 0xffff0000);
  }
  return floats;
}

__device__ inline Vector narrow(const Floats &floats) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < VECTOR / 2; i++)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
        : "=r"(vector.pairs[i]) : "f"(floats.at[2 * i + 1]), "f"(floats.at[2 * i]));
  return vector;
}

__device__ inline void add(Floats &sums, Floats floats) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sums.at[i] += floats.at[i];
}

// Returns the sum over a CTA to every thread. Each call in one kernel must pass a different type as USE,
// which gives it its own scratch in shared memory.
template <class USE = void>
__device__ inline float block_sum(float sum) {
  __shared__ float warp_sums[WARP];
  for (int distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (lane_id() == 0) warp_sums[threadIdx.x / WARP] = sum;
  __syncthreads();
  sum = 0;
  for (u32 warp = 0; warp < blockDim.x / WARP; warp++) sum += warp_sums[warp];
  return sum;
}

}  // namespace ctaflow
