// CTA-pipelining: a kernel takes its tiles from a work queue, and signals each once it is stored.
//
// This header knows nothing of what a tile holds. A plain kernel needs only `Cta`, at the end of the file:
//
//   ctaflow::Cta cta(stage);
//   for (int tile; (tile = cta.prologue()) != ctaflow::NO_TILE; cta.epilogue()) { ... }
//
// A warp-specialised kernel gives `Taker` to one warp and `Signal` to another. A GEMM may also take its tiles
// before their input exists, and follow the flags of their K ranges with a `Watch`.
//
// The host never resets anything. What crosses between kernels is stamped with the run's epoch, which each
// stage counts for itself, and every counter is cleared by its last user. Counters stay with the producer, so
// only plain stores cross a link. A run must not start before the last one has ended.
//
// For tests: CTAFLOW_DELAY_NS holds each tile back by a random time up to that, and CTAFLOW_NO_WAITS lets
// consumers run ahead of their producers.
#pragma once
#include "ordering.cuh"

namespace ctaflow {

constexpr int NO_TILE = -1;

#ifdef CTAFLOW_NO_WAITS
constexpr bool WAITS = false;
#else
constexpr bool WAITS = true;
#endif

// The structs down to `Stage` are filled by runtime/launchers/stages/structs.py.

// A stage's own counters.
struct Counters {
  u32 epoch;
  u32 tickets;   // drawn in this run
  u32 doorbell;  // set by a producer with its first entry, for a stream to wait on
};

// An entry of the dependency array: a tile of this stage counts towards one group of a consumer's tiles.
struct Edge {
  u64 *inbox;     // the consumer's
  u32 *doorbell;  // likewise
  u32 counter;    // the group's word of the scoreboard
  u32 needed;     // the count at which the group is ready
  u32 tail;       // the word of the scoreboard that counts the entries in the consumer's queue
  u32 capacity;   // the consumer's tiles; for a flag, its value: the column at which its K range ends, or 0
  u32 first;      // where the group starts in the consumer's order; for a flag, its place in the inbox
  u32 size;       // the group's tiles; 0 if it raises a flag and fills no queue
};

// What a stage that gave up leaves for the host.
struct Stall {
  u32 word;    // of the inbox, which never came
  u32 tokens;  // of the call, whose tables tell what that word stands for
};

struct TileTimes {
  u64 taken_ns, start_ns, end_ns, signalled_ns, cycles, sm;
};

struct Stage {
  Counters *counters;
  u64 *inbox;                // the work queue, then the flags; each word is an epoch above a place in `order`
  const int *order;          // the tiles in their planned order: the queue itself, if `prefilled`
  const u32 *join_offsets;   // with several producers, tile t also waits for these flags:
  const u32 *joins;          //   joins[join_offsets[t]] up to joins[join_offsets[t + 1]]
  const u32 *edge_offsets;   // the dependency array, or null if nothing follows this stage
  const Edge *edges;
  u32 *scoreboard;
  u32 *abort;                // in pinned host memory, shared by all stages
  Stall *stall;              // there too
  TileTimes *times;          // or null
  u64 deadline_ns;
  u32 tokens;
  u32 tile_count;
  u32 inbox_words;
  u32 prefilled;
  u32 dealt_rounds;          // how many tickets each taker has without a draw: 1 or more
  u32 ranges;                // of K. If not 0, the inbox is only a flag for each range of each row of tiles
  u32 range_flags;           // in this run
  Scope scope;
};

__device__ inline u64 stamp(u32 epoch, u32 place = 0) { return u64(epoch) << 32 | place; }
__device__ inline u32 epoch_of(u64 word) { return word >> 32; }

// Call it before a tile's stores.
__device__ inline void delay_for_tests(int tile) {
#ifdef CTAFLOW_DELAY_NS
  u32 noise = (tile + u32(now_ns())) * 0x9e3779b1u;
  for (u64 end = now_ns() + (noise >> 8) % CTAFLOW_DELAY_NS; now_ns() < end;) {}
#endif
}

// For the trace: the moment from which the tile could be started.
__device__ inline void trace_taken(const Stage &stage, int tile) {
  if (stage.times) stage.times[tile].taken_ns = now_ns();
}

// Bounds a spin.
class Patience {
 public:
  __device__ explicit Patience(const Stage &stage) : stage(stage) {}

  // False once the deadline has passed or another stage has given up. Then the run is aborted, for want of
  // this word of the inbox.
  __device__ bool lasts(u32 word) {
    const u64 now = now_ns();
    if (now - checked < ABORT_POLL_NS) return true;
    checked = now;
    if (now - began <= stage.deadline_ns && !load_relaxed(stage.abort)) return true;
    store_relaxed(&stage.stall->word, word);
    store_relaxed(&stage.stall->tokens, stage.tokens);
    store_relaxed(stage.abort, 1);
    return false;
  }

 private:
  static constexpr u64 ABORT_POLL_NS = 200'000;  // The flag is across PCIe, so short waits never read it.

  const Stage &stage;
  const u64 began = now_ns();
  u64 checked = began;
};

// Takes tiles from the queue, BATCH neighbouring entries at a time. A whole warp calls every method.
//
// A ticket is a batch's place in the queue. The first rounds are dealt out by the takers' indices, which
// saves atomics at the start, and makes a grid of one CTA for each tile the classical integration.
template <u32 BATCH = 1>
class Taker {
 public:
  const u32 epoch;

  __device__ Taker(const Stage &stage, u32 index, u32 takers)
      : epoch(load_relaxed(&stage.counters->epoch)), stage(stage), takers(takers), ticket(index) {}

  // Waits until the ticket's tiles may be read, and gives lane i the i-th, or NO_TILE past the end.
  // If the run is aborted, every lane gets NO_TILE.
  __device__ int take() const {
    const u32 slot = ticket * BATCH + lane_id();
    const bool mine = lane_id() < BATCH && slot < stage.tile_count;
    const int tile = mine ? await_tile(slot) : NO_TILE;
    __syncwarp();  // A vote alone would not pass what one lane acquired on to the others.
    if (__any_sync(ALL_LANES, mine && tile == NO_TILE)) return NO_TILE;
    if (mine && !stage.ranges) trace_taken(stage, tile);
    return tile;
  }

  // Gets the next ticket. Call it once after each `take` that gave a tile.
  __device__ void advance() {
    const u32 batches = (stage.tile_count - 1) / BATCH + 1, dealt = min(stage.dealt_rounds * takers, batches);
    if (ticket + takers < dealt) {
      ticket += takers;
      return;
    }
    if (lane_id() == 0) {
      // Whoever closes the run must not move the epoch before every taker has read it.
      if (ticket < dealt) fence(Scope::gpu);
      const u32 drawn = atomicAdd(&stage.counters->tickets, 1);
      if (drawn == batches - dealt + min(takers, batches) - 1) close_run();
      ticket = dealt + drawn;
    }
    ticket = __shfl_sync(ALL_LANES, ticket, 0);
  }

 private:
  static constexpr u32 NEVER = ~0u;

  const Stage &stage;
  const u32 takers;
  u32 ticket;

  __device__ int await_tile(u32 slot) const {
    // Groups mostly arrive in the planned order, so this load ahead of the wait saves one after it.
    const int planned = stage.order[slot];
    if (stage.prefilled || !WAITS) return planned;
    const u32 place = await(slot);
    if (place == NEVER) return NO_TILE;
    const int tile = place == slot ? planned : stage.order[place];
    if (stage.joins)
      for (u32 join = stage.join_offsets[tile]; join < stage.join_offsets[tile + 1]; join++)
        if (await(stage.joins[join]) == NEVER) return NO_TILE;
    return tile;
  }

  // Spins until a word of the inbox bears this run's epoch.
  __device__ u32 await(u32 index) const {
    Patience patience(stage);
    do {
      const u64 word = load_acquire(stage.inbox + index);
      // An aborted run keeps its epoch, and may have left places that a shorter run behind it doesn't have.
      if (epoch_of(word) == epoch && u32(word) < stage.tile_count) return u32(word);
    } while (patience.lasts(index));
    return NEVER;
  }

  // Every taker draws after its last take, so by the last draw, each has read all that it will of the queue.
  __device__ void close_run() const {
    fence(Scope::gpu);
    *stage.counters = {.epoch = epoch + 1, .tickets = 0, .doorbell = 0};
    // Runs with few tokens leave old stamps behind, which would pass for new once the epoch has wrapped.
    // Refreshing one word in each run keeps them all young. This run's range flags may still be watched.
    const u32 word = epoch % stage.inbox_words;
    if (word >= stage.range_flags) store_relaxed(stage.inbox + word, stamp(epoch));
  }
};

// Follows the K ranges of one row of tiles from left to right. A whole warp calls every method.
class Watch {
 public:
  static constexpr u32 WHOLE_ROW = ~0u;

  __device__ Watch(const Stage &stage, u32 row, u32 epoch)
      : stage(stage), epoch(epoch), next(row * stage.ranges), end(next + stage.ranges) {}

  // Waits for one more range at least, and returns how many of the row's first columns may be read.
  // If the run is aborted, it sets `aborted` and returns WHOLE_ROW.
  __device__ u32 await_more(bool &aborted) {
    Patience patience(stage);
    while (WAITS && !aborted) {
      const u32 flag = next + lane_id();
      const u64 word = flag < end ? load_acquire(stage.inbox + flag) : stamp(~epoch);
      __syncwarp();  // A vote alone would not pass what one lane acquired on to the others.
      const u32 raised = __clz(__brev(__ballot_sync(ALL_LANES, epoch_of(word) != epoch)));
      next += raised;
      if (raised) return next == end ? WHOLE_ROW : __shfl_sync(ALL_LANES, u32(word), raised - 1);
      aborted = __any_sync(ALL_LANES, !patience.lasts(next));
    }
    return WHOLE_ROW;
  }

 private:
  const Stage &stage;
  const u32 epoch;
  u32 next;
  const u32 end;
};

// Signals one tile. A whole warp calls every method, with its lanes side by side on the tile's edges.
class Signal {
 public:
  // Reads the dependency array, so make it while the tile is still being computed.
  __device__ Signal(const Stage &stage, int tile, u32 epoch) : stage(stage), tile(tile), epoch(epoch) {
    if (!stage.edge_offsets) return;
    next = stage.edge_offsets[tile] + lane_id();
    end = stage.edge_offsets[tile + 1];
    read_edge();
  }

  // The tile's stores must be complete, and ordered before this warp by a barrier if others made them.
  __device__ void send() {
    __syncwarp();
    while (__any_sync(ALL_LANES, next < end)) {
      const bool ready = next < end && completes_group();
      __syncwarp();  // Passes what the last arriver inherited on to the lanes that help it publish.
      if (ready && !edge.size) raise_flag();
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

  // A group that waits for this tile alone needs no count.
  __device__ bool completes_group() const {
    if (edge.needed == 1) return true;
    u32 *const counter = stage.scoreboard + edge.counter;
    if (count_in(counter, stage.scope) + 1 != edge.needed) return false;
    store_relaxed(counter, 0);
    return true;
  }

  __device__ void raise_flag() const {
    fence(stage.scope);
    store_relaxed(edge.inbox + edge.first, stamp(epoch, edge.capacity));
    if (edge.first == 0) store_relaxed(edge.doorbell, 1);
  }

  // Puts the group of one lane's edge into the consumer's queue.
  __device__ void publish(u32 owner) const {
    const bool owns = lane_id() == owner;
    const u32 tail = owns ? atomicAdd(stage.scoreboard + edge.tail, edge.size) : 0;
    fence(stage.scope);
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

// For the trace. One thread calls both, around the work on a tile.
__device__ inline void trace_start(const Stage &stage, int tile) {
  if (!stage.times) return;
  stage.times[tile].start_ns = now_ns();
  stage.times[tile].cycles = clock64();
}

__device__ inline void trace_end(const Stage &stage, int tile) {
  if (!stage.times) return;
  const u64 cycles = clock64();
  stage.times[tile].end_ns = now_ns();
  stage.times[tile].sm = sm_id();
  atomicAdd(&stage.times[tile].cycles, -cycles);  // Leaves minus the duration, without waiting for a load.
}

// The whole protocol for a kernel whose threads work on one tile together, with ordinary loads and stores.
// Blocks and grid are one-dimensional, with at least one whole warp. Every thread calls every method.
class Cta {
 public:
  __device__ explicit Cta(const Stage &stage) : stage(stage), taker(stage, blockIdx.x, gridDim.x) {}

  // The next tile, once all that it reads exists, or NO_TILE when the kernel should return.
  __device__ int prologue() {
    __shared__ int shared_tile;
    if (threadIdx.x < WARP) {
      const int taken = taker.take();
      if (threadIdx.x == 0) shared_tile = taken;
    }
    __syncthreads();
    tile = shared_tile;
    if (tile == NO_TILE) return NO_TILE;
    delay_for_tests(tile);
    if (threadIdx.x == 0) trace_start(stage, tile);
    return tile;
  }

  // Call it once after each tile's stores.
  __device__ void epilogue() {
    __syncthreads();
    if (threadIdx.x >= WARP) return;
    if (threadIdx.x == 0) trace_end(stage, tile);
    Signal(stage, tile, taker.epoch).send();
    taker.advance();
  }

 private:
  const Stage &stage;
  Taker<> taker;
  int tile = NO_TILE;
};

}  // namespace ctaflow
