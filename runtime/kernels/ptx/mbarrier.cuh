// Synchronisation through shared memory: mbarriers, the state of a pipeline built on them, and a counter.
#pragma once
#include "cluster.cuh"

namespace ctaflow {

struct Barrier {
  // A waiting warp is suspended for up to this long at a time. Spinning would draw power and lower the clock.
  static constexpr u32 SUSPEND_NS = 10'000'000;

  u64 state;

  __device__ u32 address() const { return smem_address(this); }

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives on this barrier's counterpart in the CTA with this rank.
  __device__ void arrive_remote(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                 ::"r"(map_shared_rank(address(), rank)) : "memory");
  }

  // Arrives, and keeps the phase from completing until TMA has also written this many bytes.
  __device__ void arrive_and_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(address()), "r"(bytes) : "memory");
  }

  // Whether `wait` would return at once.
  __device__ bool test_wait(u32 phase) const {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(address()), "r"(phase) : "memory");
    return done;
  }

  // Waits until the phase with this parity has completed. On a new barrier, phase 1 passes at once.
  // It needs no deadline: it waits within a cluster, for warps whose own waits have one.
  __device__ void wait(u32 phase) const {
    asm volatile("{ .reg .pred done; AGAIN:"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, %2;"
                 "@!done bra AGAIN; }" ::"r"(address()), "r"(phase), "r"(SUSPEND_NS) : "memory");
  }

  // Waits at cluster scope, so that this thread also sees what another CTA acquired before it arrived.
  __device__ void wait_acquire_cluster(u32 phase) const {
    asm volatile("{ .reg .pred done; AGAIN:"
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1, %2;"
                 "@!done bra AGAIN; }" ::"r"(address()), "r"(phase), "r"(SUSPEND_NS) : "memory");
  }
};

// Makes new barriers visible to TMA and to the rest of the cluster.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Writes 16 bytes to a CTA of the cluster. Its barrier, which counts one arrival, completes when they land.
__device__ inline void store_shared_remote(u32 rank, const void *target, Barrier &barrier, int4 words) {
  const u32 remote = map_shared_rank(barrier.address(), rank);
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 16;" ::"r"(remote) : "memory");
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
               " [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(map_shared_rank(smem_address(target), rank)), "r"(remote),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
}

// A position in a circular buffer whose stages each have a full and an empty barrier. The reader waits on
// `phase`. The writer waits on `phase ^ 1`, which passes at once in the first round.
template <u32 STAGES>
struct PipelineState {
  u32 index = 0, phase = 0;

  __device__ void advance() {
    if (++index == STAGES) index = 0, phase ^= 1;
  }

  __device__ void advance(u32 count) {
    phase ^= (index + count) / STAGES & 1;
    index = (index + count) % STAGES;
  }
};

// A count that one thread raises and another polls.
struct SharedCounter {
  u32 count;

  // Clears the count. It needs a fence because the cluster barrier that follows is relaxed, and releases
  // nothing.
  __device__ void init() {
    count = 0;
    asm volatile("fence.acq_rel.cta;" ::: "memory");
  }

  __device__ void store_release(u32 value) {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(smem_address(this)), "r"(value) : "memory");
  }

  __device__ u32 load_acquire() const {
    u32 value;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(smem_address(this)) : "memory");
    return value;
  }
};

}  // namespace ctaflow
