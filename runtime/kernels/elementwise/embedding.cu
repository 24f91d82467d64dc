// Looks up the rows of a table, one CTA a token. An id that the table lacks gives NaNs.
#include "vectors.cuh"
using namespace ctaflow;

extern "C" __global__ void embed_rows(Rows target, Rows table, const u32 *ids, u32 vocabulary, u32 columns) {
  const u32 id = ids[blockIdx.x];
  for (u32 column = threadIdx.x; column < columns; column += blockDim.x)
    target.at(blockIdx.x, column) = id < vocabulary ? table.at(id, column) : NANS;
}
