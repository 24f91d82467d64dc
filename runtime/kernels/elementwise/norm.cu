// RMS and layer norm, one CTA a row. The row comes from HBM once, and from L1 in the later passes.
#include "vectors.cuh"

using namespace ctaflow;

// The mean of `term` over the row, in every thread.
template <typename Term>
__device__ float row_mean(const Vector *row, u32 columns, Term term) {
  __shared__ float warp_sums[WARP];
  float sum = 0;
#pragma unroll 4
  for (u32 column = threadIdx.x; column < columns; column += blockDim.x)
    for (float x : widen(row[column]).at) sum += term(x);
  for (int distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (lane_id() == 0) warp_sums[threadIdx.x / WARP] = sum;
  __syncthreads();
  sum = 0;
  for (u32 warp = 0; warp < blockDim.x / WARP; warp++) sum += warp_sums[warp];
  return sum / (columns * VECTOR);
}

// `shift` may be null. Each lambda is a type of its own, so each pass has its own `warp_sums`.
extern "C" __global__ void norm_rows(Rows target, Rows source, const Floats *scale, const Floats *shift,
                                     u32 columns, u32 centred, float epsilon) {
  const Vector *row = &source.at(blockIdx.x, 0);
  float mean = centred ? row_mean(row, columns, [](float x) { return x; }) : 0;
  float variance = row_mean(row, columns, [mean](float x) { return (x - mean) * (x - mean); });
  float factor = rsqrtf(variance + epsilon);
  for (u32 column = threadIdx.x; column < columns; column += blockDim.x) {
    Floats result = widen(row[column]), gain = scale[column], offset = {};
    if (shift) offset = shift[column];
    for (int i = 0; i < VECTOR; i++)
      result.at[i] = (result.at[i] - mean) * factor * gain.at[i] + offset.at[i];
    target.at(blockIdx.x, column) = narrow(result);
  }
}
