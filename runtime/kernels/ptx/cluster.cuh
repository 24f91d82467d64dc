// Thread block clusters: their barrier, and addresses in distributed shared memory.
#pragma once
#include "basics.cuh"

namespace ctaflow {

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

}  // namespace ctaflow
