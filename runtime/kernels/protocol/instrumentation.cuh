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

// Call it before a tile's stores.
__device__ inline void delay_for_tests(int tile) {
#ifdef CTAFLOW_DELAY_NS
  u32 noise = (tile + u32(now_ns())) * 0x9e3779b1u;
  for (u64 end = now_ns() + (noise >> 8) % CTAFLOW_DELAY_NS; now_ns() < end;) {}
#endif
}

// The moment from which the tile could be started.
__device__ inline void trace_taken(const Stage &stage, int tile) {
  if (stage.times) stage.times[tile].taken_ns = now_ns();
}

// One thread calls these two, around the work on a tile.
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

}  // namespace ctaflow
