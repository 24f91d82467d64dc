// Times for the trace, and switches for tests. CTAFLOW_DELAY_NS holds each tile back by a random time up to
// that. CTAFLOW_NO_WAITS lets consumers run ahead of their producers, and CTAFLOW_NO_ATTENTION_WAITS only
// attention.
#pragma once
#include "stage.cuh"

namespace ctaflow {

#ifdef CTAFLOW_NO_WAITS
constexpr bool WAITS = false;
#else
constexpr bool WAITS = true;
#endif

#ifdef CTAFLOW_NO_ATTENTION_WAITS
constexpr bool ATTENTION_WAITS = false;
#else
constexpr bool ATTENTION_WAITS = WAITS;
#endif

// Delays a tile by a random time if CTAFLOW_DELAY_NS is set. Call it before the tile's stores.
__device__ inline void delay_for_tests(int tile) {
#ifdef CTAFLOW_DELAY_NS
  u32 noise = (tile + u32(now_ns())) * 0x9e3779b1u;
  for (u64 end = now_ns() + (noise >> 8) % CTAFLOW_DELAY_NS; now_ns() < end;) {}
#endif
}

// Records the moment from which the tile could be started.
__device__ inline void trace_taken(const Stage &stage, int tile) {
  if (stage.times) stage.times[tile].taken_ns = now_ns();
}

// `trace_start` and `trace_end` record a tile's times. One thread calls them, around the work on the tile.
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
  atomicAdd(&stage.times[tile].cycles, -cycles);  // This leaves the duration negated, and needs no load.
}

}  // namespace ctaflow
