// The scheduler of a GEMM stage: one warp that takes tiles, mails them to the other roles of its cluster, and
// watches their input arrive.
#pragma once
#include "gemm.cuh"

namespace ctaflow {

// Lane i has the tile for CTA i of the cluster.
__device__ inline void post_mail(Shared &shared, u32 number, int tile, u32 epoch) {
  const u32 lane = lane_id(), box = number % MAILBOXES;
  const int partner = __shfl_xor_sync(ALL_LANES, tile, CLUSTER - 1);
  const bool mirrors = tile == NO_TILE;
  const Mail mail = {mirrors ? partner : tile, partner == NO_TILE ? tile : partner, epoch, mirrors};
  if (lane >= CLUSTER) return;
  if constexpr (CLUSTER == 1) {
    shared.mail[box] = mail;
    shared.mailed[box].arrive();
  } else {
    send_to_cta(lane, &shared.mail[box], shared.mailed[box], {mail.tile, mail.partner, int(epoch), mirrors});
  }
}

// Tells the loader how far along K the source of this CTA's tile exists, until all of it does. An aborted run
// goes on without waiting: the steps in flight must be filled, and the host discards its output.
__device__ inline void watch_source(const Stage &stage, const Gemm &gemm, Shared &shared, u32 number,
                                    const Mail &mail, bool &aborted) {
  Watch watch(stage, u32(mail.tile) / gemm.grid_columns, mail.epoch);
  for (u32 columns = 0; columns != Watch::WHOLE_ROW;) {
    const bool first = !columns;
    columns = watch.await_more(aborted);
    if (lane_id()) continue;
    if (first && !mail.mirrors) trace_taken(stage, mail.tile);
    shared.steps_ready.release(number * gemm.k_steps + min(columns / TILE_K, gemm.k_steps));
  }
}

// A warp's role. It calls `end_set_up` itself. The first CTA of a cluster takes the tiles for both.
__device__ inline void schedule_tiles(const Stage &stage, const Gemm &gemm, Shared &shared) {
  const bool watches = FED && stage.ranges;
  bool aborted = false;
  u32 number = 0;
  if (blockIdx.x % CLUSTER) {
    end_set_up();
    for (Mail mail; watches && (mail = read_mail(shared, number)).tile != NO_TILE; number++)
      watch_source(stage, gemm, shared, number, mail, aborted);
    return;
  }
  Taker<CLUSTER> taker(stage, blockIdx.x / CLUSTER, gridDim.x / CLUSTER);
  int tile = taker.take();
  end_set_up();
  for (; uniform(tile) != NO_TILE; number++) {
    post_mail(shared, number, tile, taker.epoch);
    __syncwarp();
    if (watches) watch_source(stage, gemm, shared, number, {uniform(tile), 0, taker.epoch}, aborted);
    shared.tile_wanted.wait(number & 1);
    taker.advance();
    tile = taker.take();
  }
  for (int team = 0; team < TEAMS; team++) post_mail(shared, number + team, NO_TILE, 0);
}

}  // namespace ctaflow
