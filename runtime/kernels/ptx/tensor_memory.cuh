// Blackwell's tcgen05 instructions. They compile, and have not yet been run.
//
// Tensor memory (TMEM) has 128 lanes of 512 columns of 32 bits. An address has the lane in its upper 16 bits
// and the column in its lower 16.
//
// CTAS is PTX's `cta_group`, which must be the same throughout a kernel. It is 1 for a CTA that works alone,
// and 2 for a pair, which here is a whole cluster. Each CTA of a pair has its own tensor memory.
#pragma once
#include "mbarrier.cuh"
#include "warp.cuh"

namespace ctaflow {

// Allocates tensor memory, and writes its address to `result` in shared memory. The same whole warp calls it
// in each CTA of the group, once all of those CTAs are known to have started.
template <int CTAS>
__device__ inline void tmem_allocate(u32 *result, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;"
               ::"r"(smem_address(result)), "r"(columns), "n"(CTAS) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(CTAS) : "memory");
}

// Frees tensor memory, which the hardware doesn't do when a CTA exits. The warps that allocated it call this,
// after `cta_group_sync`.
template <int CTAS>
__device__ inline void tmem_free(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;"
               ::"r"(address), "r"(columns), "n"(CTAS) : "memory");
}

// A barrier orders tcgen05 instructions between threads only if it has one of these fences on each side.
__device__ inline void tcgen05_before_thread_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ inline void tcgen05_after_thread_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Waits for every thread of the group, and orders their accesses to tensor memory before what follows.
template <int CTAS>
__device__ inline void cta_group_sync() {
  __syncwarp();
  tcgen05_before_thread_sync();
  if constexpr (CTAS == 1) __syncthreads();
  else cluster_sync();
  tcgen05_after_thread_sync();
}

// Returns true in the lane of a whole warp that may call `umma` and `umma_arrive`. It is always the same
// lane, as a commit covers only the MMAs of its own thread.
__device__ inline bool elect_mma_issuer() { return elect_one(); }

// Starts accum (+)= a x b^T, with K = 16. One thread of the group calls it. Calls on the same accumulator run
// in order.
//
// In a pair, the descriptors and `accum` name the same place in both CTAs. Each CTA gives 128 rows of A and
// half the rows of B, and gets the product of its own rows of A with all of B.
template <int CTAS>
__device__ inline void umma(u32 accum, u64 desc_a, u64 desc_b, u32 instr_desc, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %4, 0;"
               "tcgen05.mma.cta_group::%5.kind::f16 [%0], %1, %2, %3, keep; }"
               ::"r"(accum), "l"(desc_a), "l"(desc_b), "r"(instr_desc), "r"(accumulate), "n"(CTAS)
               : "memory");
}

// Arrives once on this barrier in each CTA of the group, when all of this thread's MMAs so far have ended. It
// implies `tcgen05_before_thread_sync`.
template <int CTAS>
__device__ inline void umma_arrive(Barrier &barrier) {
  if constexpr (CTAS == 1)
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 ::"r"(barrier.address()) : "memory");
  else
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
                 " [%0], %1;" ::"r"(barrier.address()), "h"(BOTH_CTAS) : "memory");
}

// Starts to read 16 lanes by 16 columns, as two m16n8 fragments. A whole warp calls it, and may read only its
// own quarter of the lanes: those from 32 * (warp % 4).
__device__ inline void tmem_load(float *accum, u32 address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : "=f"(accum[0]), "=f"(accum[1]), "=f"(accum[2]), "=f"(accum[3]), "=f"(accum[4]),
                 "=f"(accum[5]), "=f"(accum[6]), "=f"(accum[7])
               : "r"(address) : "memory");
}

template <int SIZE>
__device__ inline void tmem_load_wait(float (&accum)[SIZE]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  // Keeps the compiler from using the values ahead of the wait.
#pragma unroll
  for (float &value : accum) asm volatile("" : "+f"(value)::"memory");
}

}  // namespace ctaflow
