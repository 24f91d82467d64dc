// Eight BF16 values at a time, for the kernels whose speed is that of memory.
#pragma once
#include "ordering.cuh"

namespace ctaflow {

constexpr int VECTOR = 8;

// Sixteen bytes: the widest load of one thread. Every row starts on such a boundary.
struct alignas(16) Vector {
  u32 pairs[VECTOR / 2];
};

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

}  // namespace ctaflow
