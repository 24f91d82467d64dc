// The storers of a GEMM stage: two warps that send finished slabs to the targets, and signal each tile.
#pragma once
#include "gemm.cuh"

namespace ctaflow {

// Sends this storer's rows of a tile to the targets, and returns once they are written. One thread calls it.
__device__ inline void store_slabs(const Gemm &gemm, Shared &shared, int storer, Cursor<SLABS> &slab,
                                   Corner corner) {
  const int top = corner.row + (TEAMS == 1 && !TRANSPOSED ? storer * STORER_ROWS : 0);
  u32 previous = 0;
#pragma unroll 1
  for (int i = 0; i < STORER_SLABS; i++, slab.step()) {
    const int down = TRANSPOSED ? i % SLABS_DOWN : i / SLABS_ACROSS;
    const int across = TRANSPOSED ? i / SLABS_DOWN * STORERS + storer : i % SLABS_ACROSS;
    const int row = top + down * SLAB_ROWS, column = corner.column + slab_column(across);
    const bool narrow = slab_width(across) < SLAB_COLUMNS;
    const u32 place = shared_address(shared.slabs[storer][slab.index]);
    shared.slab_full[storer][slab.index].wait(slab.parity);
#pragma unroll 1
    for (const Target &target : gemm.targets)
      if (corner.row < target.past_row && corner.row + TILE_M > target.first_row)
        store_box(narrow ? target.last_map : target.map, place, row, column);
    commit_stores();
    await_stores_read<1>();
    if (i) shared.slab_free[storer][previous].arrive();
    previous = slab.index;
  }
  await_stores_read<0>();
  shared.slab_free[storer][previous].arrive();
  await_stores_written();
}

// The role of two warps, numbered 0 and 1. Only they ever wait for a store or a fence.
__device__ inline void store_tiles(const Stage &stage, const Gemm &gemm, Shared &shared, int storer) {
  Cursor<SLABS> slab;
  for (u32 number = TEAMS == 1 ? 0 : storer;; number += TEAMS) {
    const Mail mail = read_mail(shared, number);
    if (mail.tile == NO_TILE) return;
    if (mail.mirrors) continue;
    Signal signal(stage, mail.tile, mail.epoch);
    if (elect_one()) {
      delay_for_tests(mail.tile);
      store_slabs(gemm, shared, storer, slab, corner_of(gemm, mail.tile));
    }
    __syncwarp();
    if constexpr (TEAMS == 1) sync_warps<1, STORERS>();
    if (number % STORERS == storer) signal.send();
  }
}

}  // namespace ctaflow
