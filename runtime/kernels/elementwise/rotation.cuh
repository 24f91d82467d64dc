// RoPE's rotation of one pair of values, which our GEMM's epilogue and the baselines' RoPE kernel share.
#pragma once
#include "basics.cuh"

namespace ctaflow {

struct Rotation {
  float cosine, sine;

  // `frequency` is in 2^-32 turns for each token. The product then wraps exactly, however long the prompt.
  __device__ Rotation(u32 position, u32 frequency, float magnitude) {
    const float turns = __uint_as_float(0x3f800000 | position * frequency >> 9) - 1;
    cosine = magnitude * __cosf(6.2831853f * turns);
    sine = magnitude * __sinf(6.2831853f * turns);
  }

  __device__ void apply(float &low, float &high) const {
    const float turned = low * cosine - high * sine;
    high = high * cosine + low * sine;
    low = turned;
  }
};

}  // namespace ctaflow
