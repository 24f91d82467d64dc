// Thread block clusters: their barrier, and addresses in distributed shared memory.
#pragma once
#include "basics.cuh"

namespace ctaflow {

// The mask of a multicast to both CTAs of a cluster of two.
constexpr unsigned short BOTH_CTAS = 0b11;

// Maps a shared-memory address to the same place in the cluster's CTA with this rank.
__device__ inline u32 map_shared_rank(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Waits for every thread of the cluster, and orders their earlier accesses to memory before what follows.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
  cluster_wait();
}

}  // namespace ctaflow
