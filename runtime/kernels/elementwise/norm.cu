// RMS and layer norm, one CTA a row. The row comes from HBM once, and from L1 in the later passes.
#include "output.cuh"
#include "step.cuh"

using namespace ctaflow;

// Returns the mean of `term` over the row, to every thread.
template <typename Term>
__device__ float row_mean(const Vector *row, u32 columns, Term term) {
  float sum = 0;
#pragma unroll 4
  for (u32 column = threadIdx.x; column < columns; column += blockDim.x)
    for (float x : widen(row[column]).at) sum += term(x);
  return block_sum<Term>(sum) / (columns * VECTOR);
}

// Applies a layer norm to each row if `centred`, and otherwise an RMS norm. `shift` may be null. With `requests`,
// row i of the target comes from the last row of request i.
extern "C" __global__ void norm_rows(Output target, Rows source, const Floats *scale, const Floats *shift,
                                     u32 columns, u32 centred, float epsilon, const StepRequest *requests) {
  const Vector *row = &source.at(requests ? requests[blockIdx.x].last_row : blockIdx.x, 0);
  float mean = centred ? row_mean(row, columns, [](float x) { return x; }) : 0;
  float variance = row_mean(row, columns, [mean](float x) { return (x - mean) * (x - mean); });
  float factor = rsqrtf(variance + epsilon);
  for (u32 column = threadIdx.x; column < columns; column += blockDim.x) {
    Floats result = widen(row[column]), gain = scale[column], offset = {};
    if (shift) offset = shift[column];
    for (int i = 0; i < VECTOR; i++)
      result.at[i] = (result.at[i] - mean) * factor * gain.at[i] + offset.at[i];
    target.store(blockIdx.x, column, result);
  }
}

// Folds a norm's weights into those of the layer after it, in place.
extern "C" __global__ void scale_columns(Rows weights, const Floats *scale, u32 columns) {
  for (u32 column = threadIdx.x; column < columns; column += blockDim.x) {
    Floats values = widen(weights.at(blockIdx.x, column));
    for (int i = 0; i < VECTOR; i++) values.at[i] *= scale[column].at[i];
    weights.at(blockIdx.x, column) = narrow(values);
  }
}
