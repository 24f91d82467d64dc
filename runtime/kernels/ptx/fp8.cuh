// Quantising to FP8 (E4M3). sim/graph/quantise.py says what values and scales stand for.
#pragma once
#include "mma.cuh"

namespace ctaflow {

// An operand's type: with one scale for the tensor, or one for each block of a row.
enum class Dtype { bf16, fp8, fp8_block };

constexpr int SCALE_BLOCK = 128;
constexpr float FP8_LARGEST = 448;

// Rounds to the nearest, and saturates. The first value gets the lowest byte.
__device__ inline u32 pack_fp8(float a, float b, float c, float d) {
  u32 packed;
  asm("{ .reg .b16 low, high;"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(packed) : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

// Returns the factor that quantises a block with this scale. A block of zeros has the scale 0, and gets 1.
__device__ inline float inverse_of(float scale) { return scale > 0 ? __frcp_rn(scale) : 1; }

// A row-major view of FP32 values, such as scales, that threads store directly and not by TMA.
struct FloatRows {
  float *first;
  u64 pitch;

  __device__ float &at(u32 row, u32 column) const { return first[row * pitch + column]; }
};

// Returns the FP8 scales of a lane's two rows of an accumulator, for a block of which each lane has SIZE
// values.
template <int SIZE>
__device__ inline float2 block_scales(const float *values) {
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < SIZE; i++) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(values[i]));
  return {quad_max(largest[0]) * (1 / FP8_LARGEST), quad_max(largest[1]) * (1 / FP8_LARGEST)};
}

// Quantises SIZE values of an accumulator into SIZE / 4 words for `stmatrix_x4`. That needs four neighbouring
// bytes in each lane, but a lane has two pairs that are 8 columns apart. So a row's four lanes swap pairs.
template <int SIZE>
__device__ inline void quantise_fragments(u32 *words, const float *values, float2 factors) {
  const u32 source = lane_id() % 2 * 2, halves = lane_id() % 4 < 2 ? 0x5410 : 0x7632;
#pragma unroll
  for (int i = 0; i < SIZE / 4; i++) {
    const float *own = values + i / 2 * 8 + i % 2 * 2, factor = i % 2 ? factors.y : factors.x;
    const u32 pairs = pack_fp8(own[0] * factor, own[1] * factor, own[4] * factor, own[5] * factor);
    words[i] = __byte_perm(__shfl_sync(ALL_LANES, pairs, source, 4),
                           __shfl_sync(ALL_LANES, pairs, source + 1, 4), halves);
  }
}

}  // namespace ctaflow
