// Cooperation within a warp, and named barriers between some warps of a CTA.
#pragma once
#include "basics.cuh"

namespace ctaflow {

// Returns true in exactly one lane of a converged warp, and always in the same one.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Returns lane 0's value. The compiler then knows that all lanes agree, and may use the uniform registers.
__device__ inline int warp_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// A CTA's dynamic shared memory.
template <class Storage>
__device__ inline Storage &dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  // The compiler would otherwise derive the address at every use, from a slow special register.
  return *static_cast<Storage *>(__cvta_shared_to_generic(warp_uniform(smem_address(bytes))));
}

// Arrives on a named barrier. ID 0 belongs to __syncthreads. WARPS counts all warps that wait or arrive.
template <u32 WARPS>
__device__ inline void named_barrier_arrive(u32 id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(WARPS * WARP) : "memory");
}

template <u32 WARPS>
__device__ inline void named_barrier_sync(u32 id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(WARPS * WARP) : "memory");
}

// Waits on a named barrier, and returns whether `vote` is true in all threads of its WARPS warps.
template <u32 WARPS>
__device__ inline bool named_barrier_and(u32 id, bool vote) {
  u32 all;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; bar.red.and.pred p, %1, %3, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(all) : "r"(id), "r"(u32(vote)), "n"(WARPS * WARP) : "memory");
  return all;
}

}  // namespace ctaflow
