// Blackwell's tcgen05 instructions, for one CTA. They compile, and have not yet been run.
//
// Tensor memory (TMEM) has 128 lanes of 512 columns of 32 bits. An address has the lane in its upper 16 bits
// and the column in its lower 16.
#pragma once
#include "mbarrier.cuh"

namespace ctaflow {

// Allocates tensor memory, and writes its address to `result` in shared memory. A whole warp calls it.
__device__ inline void tmem_allocate(u32 *result, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
               ::"r"(smem_address(result)), "r"(columns) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

// Frees tensor memory, which the hardware doesn't do when a CTA exits. The warp that allocated it calls this.
__device__ inline void tmem_free(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;"
               ::"r"(address), "r"(columns) : "memory");
}

// A barrier orders tcgen05 instructions between threads only if it has one of these fences on each side.
__device__ inline void tcgen05_before_thread_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ inline void tcgen05_after_thread_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Starts accum (+)= a x b^T, with K = 16. One thread calls it. Calls on the same accumulator run in order.
__device__ inline void umma(u32 accum, u64 desc_a, u64 desc_b, u32 instr_desc, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %4, 0;"
               "tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, keep; }"
               ::"r"(accum), "l"(desc_a), "l"(desc_b), "r"(instr_desc), "r"(accumulate) : "memory");
}

// Arrives once, when all of this thread's MMAs so far have ended. It implies `tcgen05_before_thread_sync`.
__device__ inline void umma_arrive(Barrier &barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               ::"r"(barrier.address()) : "memory");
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
