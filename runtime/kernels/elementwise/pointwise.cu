// activation(source + bias) + addend.
// A gated source holds the gate's columns and then the up projection's, as its bias does.
#include "activations.cuh"
#include "output.cuh"

using namespace ctaflow;

enum class Function { none, relu, gelu, silu };

// Vectors that a thread has in flight, which is what hides the latency of HBM.
constexpr int UNROLL = 2;

template <Function fn>
__device__ float apply(float x) {
  if (fn == Function::relu) return x < 0 ? 0 : x;  // Unlike fmaxf, this keeps a NaN.
  return fn == Function::gelu ? gelu(x) : fn == Function::silu ? silu(x) : x;
}

template <Function fn, bool gated>
__device__ void pointwise(Output target, Rows source, Rows addend, const Floats *bias, u32 rows,
                          u32 columns) {
  // Division is slow, so a thread divides for its first vector and steps from there to the others.
  u64 first = u64(blockIdx.x) * blockDim.x * UNROLL + threadIdx.x;
  u32 row[UNROLL] = {u32(first / columns)}, column[UNROLL] = {u32(first % columns)};
  Vector value[UNROLL], up[UNROLL], extra[UNROLL];
#pragma unroll
  for (int i = 0; i < UNROLL; i++) {
    if (i)
      for (row[i] = row[i - 1], column[i] = column[i - 1] + blockDim.x; column[i] >= columns; row[i]++)
        column[i] -= columns;
    if (row[i] >= rows) continue;
    value[i] = source.at(row[i], column[i]);
    if (gated) up[i] = source.at(row[i], columns + column[i]);
    if (addend.first) extra[i] = addend.at(row[i], column[i]);
  }
#pragma unroll
  for (int i = 0; i < UNROLL; i++) {
    if (row[i] >= rows) return;
    Floats result = widen(value[i]);
    if (bias) add(result, bias[column[i]]);
    for (float &x : result.at) x = apply<fn>(x);
    if (gated) {
      Floats factor = widen(up[i]);
      if (bias) add(factor, bias[columns + column[i]]);
      for (int j = 0; j < VECTOR; j++) result.at[j] *= factor.at[j];
    }
    if (addend.first) add(result, widen(extra[i]));
    target.store(row[i], column[i], result);
  }
}

#define ENTRY(name, fn, gated)                                                                           \
  extern "C" __global__ void pointwise_##name(Output target, Rows source, Rows addend,                   \
                                              const Floats *bias, u32 rows, u32 columns) {               \
    pointwise<Function::fn, gated>(target, source, addend, bias, rows, columns);                         \
  }

ENTRY(none, none, false)
ENTRY(relu, relu, false)
ENTRY(gelu, gelu, false)
ENTRY(swiglu, silu, true)
ENTRY(geglu, gelu, true)
