// Stores an elementwise kernel's results: as BF16, or quantised to the OUTPUT_DTYPE that the build names.
#pragma once
#include "fp8.cuh"
#include "vectors.cuh"

namespace ctaflow {

#ifndef OUTPUT_DTYPE

struct Output {
  Rows rows;

  __device__ void store(u32 row, u32 column, const Floats &values) const {
    rows.at(row, column) = narrow(values);
  }
};

#else

struct Output {
  uint2 *first;
  u32 pitch;            // in vectors
  float inverse_scale;  // used only with a fixed scale
  float *scales;
  float *transposed;  // the scales again, transposed for cuBLASLt, or null
  u32 scales_pitch, transposed_pitch;

  // The 16 threads of a half warp call it together, with the vectors of one block.
  __device__ void store(u32 row, u32 column, const Floats &values) const {
    float factor = inverse_scale;
    if constexpr (Dtype::OUTPUT_DTYPE == Dtype::fp8_block) {
      constexpr u32 THREADS = SCALE_BLOCK / VECTOR;
      float largest = 0;
      for (float x : values.at) largest = fmaxf(largest, fabsf(x));
      for (int distance = THREADS / 2; distance; distance /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(0xffffu << (lane_id() & THREADS), largest, distance));
      const float scale = largest * (1 / FP8_LARGEST);
      if (column % THREADS == 0) scales[u64(row) * scales_pitch + column / THREADS] = scale;
      if (column % THREADS == 0 && transposed)
        transposed[u64(column / THREADS) * transposed_pitch + row] = scale;
      factor = inverse_of(scale);
    }
    const float *x = values.at;
    first[u64(row) * pitch + column] = {pack_fp8(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor),
                                        pack_fp8(x[4] * factor, x[5] * factor, x[6] * factor, x[7] * factor)};
  }
};

#endif

}  // namespace ctaflow
