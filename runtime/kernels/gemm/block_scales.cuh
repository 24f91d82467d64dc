// Supplies the consumer warps with the block scales of FP8 operands. For each k-block, a lane needs a scale
// for each of its two rows of A, and one for each block of B in the tile.
#pragma once
#include "gemm.cuh"

namespace ctaflow {

// Shared memory is full of k-blocks, so scales are prefetched from L2 into registers, for a group of four
// k-blocks at a time. Each of the four lanes that share a row holds the scales of one of those k-blocks.
class BlockScales {
 public:
  static constexpr int GROUP = 4;

  // `row` is the first of the lane's two rows. `ready` counts the k-blocks of A, and so of A's scales, that
  // upstream has written. That count includes the `earlier_k_blocks` of this CTA's earlier tiles.
  __device__ BlockScales(const GemmParams &params, int row, int column, const SharedCounter *ready,
                         u32 earlier_k_blocks)
      : params(params), row(row), column(column), ready(ready), earlier_k_blocks(earlier_k_blocks) {
    try_load(0);
  }

  // Moves on to k-block `k`, and must be called for each in turn. A warp that waits for one load may wait for
  // all its loads, so a group's loaded values are used before the next group's loads start.
  __device__ void advance(int k) {
    if (k % GROUP == 0) {
      while (!loaded) try_load(k);
      for (int i = 0; i < PRODUCTS; i++) of_group[i] = a[i % 2] * b[i / 2];
      try_load(k + GROUP);
    }
    for (int i = 0; i < PRODUCTS; i++) of_k_block[i] = __shfl_sync(ALL_LANES, of_group[i], k, GROUP);
  }

  // Returns the current k-block's scale for the value at `index` of a lane's accumulator.
  __device__ float of(int index) const {
    const int block = index / (TILE_N / 2 / B_BLOCKS), lower_row = index / 2 % 2;
    return of_k_block[2 * block + lower_row];
  }

 private:
  static constexpr int B_BLOCKS = GATED || TILE_N > SCALE_BLOCK ? 2 : 1, PRODUCTS = 2 * B_BLOCKS;
  const GemmParams &params;
  const int row, column;
  const SharedCounter *const ready;
  const u32 earlier_k_blocks;
  float a[2] = {}, b[B_BLOCKS] = {}, of_group[PRODUCTS], of_k_block[PRODUCTS];
  bool loaded = true;

  // Starts to load the group that begins at this k-block, if all of it exists.
  __device__ void try_load(int first) {
    const int count = params.num_k_blocks;
    if (HAS_UPSTREAM && ready) {
      const int existing = ready->load_acquire() - earlier_k_blocks;
      loaded = __all_sync(ALL_LANES, existing >= min(first + GROUP, count));
    }
    if (!loaded) return;
    const u32 k = min(first + int(lane_id() % GROUP), count - 1);
    // These loads bypass L1, which may still hold what an earlier layer left at this address.
    for (int i = 0; i < 2; i++)
      a[i] = __ldcg(&params.scales.of_a.at(min(row + 8 * i, params.fusion.rows - 1), k));
    for (int i = 0; i < B_BLOCKS; i++) {
      const u32 block = u32(column + i * (GATED ? params.columns : SCALE_BLOCK)) / SCALE_BLOCK;
      b[i] = __ldg(params.scales.of_b + (block * count + k));
    }
  }
};

}  // namespace ctaflow
