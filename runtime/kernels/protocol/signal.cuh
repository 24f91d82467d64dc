// The producer's side of the protocol: counts a stored tile, and publishes the tiles that it makes ready.
#pragma once
#include "stage.cuh"

namespace ctaflow {

// Signals one tile. A whole warp calls every method, and each lane handles one of the tile's edges at a time.
class Signal {
 public:
  // Reads the dependency array, so construct it while the tile is still being computed.
  __device__ Signal(const Stage &stage, int tile, u32 epoch) : stage(stage), tile(tile), epoch(epoch) {
    if (!stage.edge_offsets) return;
    next = stage.edge_offsets[tile] + lane_id();
    end = stage.edge_offsets[tile + 1];
    read_edge();
  }

  // Counts the tile towards each group that reads it, and publishes the groups that become ready. The tile's
  // stores must be complete. If other warps made them, a barrier must order them before this warp.
  __device__ void send() {
    __syncwarp();
    while (__any_sync(ALL_LANES, next < end)) {
      const bool ready = next < end && completes_group();
      __syncwarp();  // The lanes that help to publish must release what the last arriver has acquired.
      if (ready && !edge.size) set_flag();
      for (u32 lanes = __ballot_sync(ALL_LANES, ready && edge.size); lanes; lanes &= lanes - 1)
        publish(__ffs(lanes) - 1);
      next += WARP;
      read_edge();
    }
    if (stage.times && lane_id() == 0) stage.times[tile].signalled_ns = now_ns();
  }

 private:
  const Stage &stage;
  const int tile;
  const u32 epoch;
  u32 next = 0, end = 0;
  Edge edge = {};

  __device__ void read_edge() {
    if (next < end) edge = stage.edges[next];
  }

  // Counts the tile, and returns whether it was the last that its group needed. That last tile acquires the
  // other tiles' stores through the counter, and clears the counter for the next run.
  __device__ bool completes_group() const {
    if (edge.needed == 1) return true;
    u32 *const counter = stage.scoreboard + edge.counter;
    if (atomic_increment_acq_rel(counter, stage.scope) + 1 != edge.needed) return false;
    store_relaxed(counter, 0);
    return true;
  }

  __device__ void set_flag() const {
    fence(stage.scope);  // Releases the stores of all tiles that the group waited for.
    store_relaxed(edge.inbox + edge.flag, stamp(epoch, edge.range_end));
    if (edge.flag == 0) store_relaxed(edge.doorbell, 1);
  }

  // All lanes append the group of lane `owner` to the consumer's queue.
  __device__ void publish(u32 owner) const {
    const bool owns = lane_id() == owner;
    const u32 tail = owns ? atomicAdd(stage.scoreboard + edge.tail, edge.size) : 0;
    fence(stage.scope);  // Releases the group's stores, in every lane that writes an entry.
    const auto from_owner = [owner](auto value) { return __shfl_sync(ALL_LANES, value, owner); };
    u64 *const slots = reinterpret_cast<u64 *>(from_owner(reinterpret_cast<u64>(edge.inbox + tail)));
    const u32 first = from_owner(edge.first);
    // Only an aborted run can leave a tail that overflows.
    const u32 size = from_owner(tail + edge.size <= edge.capacity ? edge.size : 0);
#pragma unroll 1
    for (u32 i = lane_id(); i < size; i += WARP) store_relaxed(slots + i, stamp(epoch, first + i));
    if (owns && tail == 0) store_relaxed(edge.doorbell, 1);
    if (owns && tail + size == edge.capacity) store_relaxed(stage.scoreboard + edge.tail, 0);
  }
};

}  // namespace ctaflow
