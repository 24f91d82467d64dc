// The instructions for shared-memory barriers, clusters and TMA. Shared memory goes by 32-bit address.
#pragma once
#include "ordering.cuh"

namespace ctaflow {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ inline u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// True in one lane of a converged warp, always the same.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Tells the compiler that a value is the same in every lane, so that it may use the uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Clusters

__device__ inline u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of another CTA of the cluster.
__device__ inline u32 in_cta(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ inline void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Barriers

struct Barrier {
  // A waiting warp sleeps until the phase ends, for up to this long at a time. Spinning would cost clock.
  static constexpr u32 SUSPEND_NS = 10'000'000;

  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_in(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_cta(address(), rank)) : "memory");
  }

  // Arrives, and keeps the phase open until that many bytes have landed.
  __device__ void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(address()), "r"(bytes) : "memory");
  }

  __device__ bool is_over(u32 parity) const {
    u32 over;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }" : "=r"(over) : "r"(address()), "r"(parity) : "memory");
    return over;
  }

  // Until the phase with this parity is over. On a new barrier, parity 1 passes at once.
  // It needs no deadline: it waits within a cluster, for warps whose own waits have one.
  __device__ void wait(u32 parity) const {
    asm volatile("{ .reg .pred over; AGAIN:"
                 "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1, %2;"
                 "@!over bra AGAIN; }" ::"r"(address()), "r"(parity), "r"(SUSPEND_NS) : "memory");
  }

  // The same, for a phase that passes on what another CTA of the cluster has acquired.
  __device__ void wait_for_cluster(u32 parity) const {
    asm volatile("{ .reg .pred over; AGAIN:"
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 over, [%0], %1, %2;"
                 "@!over bra AGAIN; }" ::"r"(address()), "r"(parity), "r"(SUSPEND_NS) : "memory");
  }
};

// Makes new barriers visible to TMA and to the rest of the cluster.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Writes 16 bytes to a CTA of the cluster, and ends a phase of its one-arrival barrier when they are there.
__device__ inline void send_to_cta(u32 rank, const void *place, Barrier &barrier, int4 words) {
  const u32 remote = in_cta(barrier.address(), rank);
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 16;" ::"r"(remote) : "memory");
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
               " [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(in_cta(shared_address(place), rank)), "r"(remote),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
}

// A count in shared memory that one thread raises and another reads.
struct Progress {
  u32 count;

  // A cluster's set-up barrier releases nothing by itself.
  __device__ void init() {
    count = 0;
    asm volatile("fence.acq_rel.cta;" ::: "memory");
  }

  __device__ void release(u32 value) {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(this)), "r"(value) : "memory");
  }

  __device__ u32 acquire() const {
    u32 value;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(this)) : "memory");
    return value;
  }
};

// A barrier among some warps of the CTA. Number 0 belongs to __syncthreads.
template <u32 NUMBER, u32 WARPS>
__device__ inline void sync_warps() {
  asm volatile("bar.sync %0, %1;" ::"n"(NUMBER), "n"(WARPS * WARP) : "memory");
}

// The same, and true if the vote is true in all their threads.
template <u32 WARPS>
__device__ inline bool all_warps(u32 number, bool vote) {
  u32 all;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; bar.red.and.pred p, %1, %3, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(all) : "r"(number), "r"(u32(vote)), "n"(WARPS * WARP) : "memory");
  return all;
}

// A place in a ring of SIZE buffers, and the parity of the lap.
template <u32 SIZE>
struct Cursor {
  u32 index = 0, parity = 0;

  __device__ void step() {
    if (++index == SIZE) index = 0, parity ^= 1;
  }

  __device__ void skip(u32 steps) {
    parity ^= (index + steps) / SIZE & 1;
    index = (index + steps) % SIZE;
  }
};

// TMA

__device__ inline void prefetch_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The policy that makes what a load brings the first to leave L2.
__device__ inline u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// A box of a matrix on its way to shared memory, where its bytes count on a barrier.
struct BoxLoad {
  u32 place;
  const TensorMap &map;
  Barrier &landed;
  int row, column;

#define CTAFLOW_LOAD(SUFFIX, MORE, ...)                                                                     \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" SUFFIX         \
               " [%0], [%1, {%3, %4}], [%2]" MORE ";"                                                       \
               ::"r"(place), "l"(&map), "r"(landed.address()), "r"(column), "r"(row), ##__VA_ARGS__    \
               : "memory")

  __device__ void alone() const { CTAFLOW_LOAD("", ""); }
  __device__ void alone(u64 policy) const { CTAFLOW_LOAD(".L2::cache_hint", ", %5", "l"(policy)); }

  // Into the same place of both CTAs of a pair, counting on the same barrier of each.
  static constexpr unsigned short BOTH = 0b11;
  __device__ void for_both() const { CTAFLOW_LOAD(".multicast::cluster", ", %5", "h"(BOTH)); }
  __device__ void for_both(u64 policy) const {
    CTAFLOW_LOAD(".multicast::cluster.L2::cache_hint", ", %5, %6", "h"(BOTH), "l"(policy));
  }

#undef CTAFLOW_LOAD
};

__device__ inline void store_box(const TensorMap &map, u32 place, int row, int column) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(&map), "r"(place), "r"(column), "r"(row) : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the last PENDING commits have read their shared memory. They may not have written yet.
template <u32 PENDING>
__device__ inline void await_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Until this thread's stores are complete, as a signal needs them to be.
__device__ inline void await_stores_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// TMA has a path to memory of its own. These order what ordinary accesses wrote or acquired before it.
__device__ inline void fence_global_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
__device__ inline void fence_shared_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace ctaflow
