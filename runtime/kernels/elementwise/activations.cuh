// GELU and SiLU, which our GEMM's epilogue and the baselines' pointwise kernel share.
#pragma once

namespace ctaflow {

__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// GELU in its tanh form. The constants are sqrt(2 / pi), and 0.044715 times that.
__device__ inline float gelu(float x) {
  const float half = 0.5f * x;
  return fmaf(half, fast_tanh(x * fmaf(0.0356774081f * x, x, 0.7978845608f)), half);
}

// x * sigmoid(x), with one special-function instruction in place of two.
__device__ inline float silu(float x) {
  const float half = 0.5f * x;
  return fmaf(half, fast_tanh(half), half);
}

}  // namespace ctaflow
