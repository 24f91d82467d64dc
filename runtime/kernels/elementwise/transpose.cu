// Transposes FP8 block scales that came from another device, for cuBLASLt. Each thread moves one value.
#include "fp8.cuh"
using namespace ctaflow;

extern "C" __global__ void transpose_floats(FloatRows target, FloatRows source, u32 rows, u32 columns) {
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x, row = index % rows, column = index / rows;
  if (column < columns) target.at(column, row) = source.at(row, column);
}
