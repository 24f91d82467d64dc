// The scales of FP8 operands in blocks, as the consumer warps need them: for each k-block, one for each of a
// lane's two rows of A, and one for each half of B.
#pragma once
#include "gemm.cuh"

namespace ctaflow {

// Shared memory is full of k-blocks, so scales come straight from L2, and ahead of their use. The four lanes
// of a row each load one of a group of four k-blocks.
class BlockScales {
 public:
  // `row` is the lane's first. A's scales exist only as far along K as A does, which `ready` tells.
  __device__ BlockScales(const GemmParams &params, int row, int column, const SharedCounter *ready,
                         u32 earlier_k_blocks)
      : params(params), row(row), column(column), ready(ready), earlier_k_blocks(earlier_k_blocks),
        b_next(load_b(0)) {}

  // Call it for each k-block in turn, once that is full.
  __device__ void advance(int k) {
    b = b_next, b_next = load_b(k + 1);
    if (k % GROUP == 0) a = a_next, valid = next_valid;
    if (k >= valid) load_a(k / GROUP * GROUP, a, valid);
    if (k % GROUP == 0) load_a(k + GROUP, a_next, next_valid);
  }

  // For the lane's two rows, in this half of the tile.
  __device__ float2 product(int k, int half) const {
    const float own = half ? b.y : b.x;
    return {own * __shfl_sync(ALL_LANES, a.x, k % GROUP, GROUP),
            own * __shfl_sync(ALL_LANES, a.y, k % GROUP, GROUP)};
  }

 private:
  static constexpr int GROUP = 4;
  const GemmParams &params;
  const int row, column;
  const SharedCounter *const ready;
  const u32 earlier_k_blocks;
  float2 a, a_next = {0, 0}, b, b_next;
  int valid, next_valid = 0;  // the k-blocks that existed when `a` and `a_next` were loaded

  __device__ void load_a(int first, float2 &scales, int &existing) const {
    existing = params.num_k_blocks;
    if (HAS_UPSTREAM && ready)
      existing = __reduce_min_sync(ALL_LANES, int(ready->load_acquire() - earlier_k_blocks));
    const int k = min(first + int(lane_id() % GROUP), params.num_k_blocks - 1), last = params.fusion.rows - 1;
    // From L2, as L1 may still have what an earlier layer left at this address.
    scales.x = __ldcg(&params.scales.of_a.at(min(row, last), k));
    scales.y = __ldcg(&params.scales.of_a.at(min(row + 8, last), k));
  }

  __device__ float2 load_b(int k) const {
    const u32 right = column + (GATED ? params.columns : TILE_N / 2), count = params.num_k_blocks;
    const float *scales = params.scales.of_b + min(k, params.num_k_blocks - 1);
    return {__ldg(scales + u32(column) / SCALE_BLOCK * count), __ldg(scales + right / SCALE_BLOCK * count)};
  }
};

}  // namespace ctaflow
