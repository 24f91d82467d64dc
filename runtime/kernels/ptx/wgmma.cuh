// What surrounds Hopper's wgmma. The instruction itself is spelled out for its shape by the kernel.
#pragma once
#include "basics.cuh"

namespace ctaflow {

constexpr int WARPGROUP_WARPS = 4;

// Describes a K-major operand under the 128-byte swizzle, whose groups of 8 rows lie 1024 bytes apart.
__device__ inline u64 make_gmma_desc(u32 smem) {
  return (smem & 0x3ffff) >> 4 | 1ull << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

// Orders earlier accesses to the accumulator's registers before the wgmmas that follow.
__device__ inline void warpgroup_arrive() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void warpgroup_commit_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ inline void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving accesses to the accumulator across this point, such as ahead of a wait.
template <int MMAS, int SIZE>
__device__ inline void warpgroup_fence_operand(float (&accum)[MMAS][SIZE]) {
#pragma unroll
  for (int i = 0; i < MMAS * SIZE; i++) asm volatile("" : "+f"(accum[i / SIZE][i % SIZE])::"memory");
}

// A warpgroup gives up registers, or takes those that another has given up.
template <int REGISTERS>
__device__ inline void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

}  // namespace ctaflow
