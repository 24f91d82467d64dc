// Hopper's wgmma in attention's shapes, and what surrounds it. The GEMM's build spells out its own shape.
#pragma once
#include "basics.cuh"

namespace ctaflow {

constexpr int WARPGROUP_WARPS = 4;

// Describes an operand under the 128-byte swizzle, whose groups of 8 rows lie 1024 bytes apart.
// Only an N-major one needs `box_bytes`: the distance from its first 64 columns to the next.
__device__ inline u64 make_gmma_desc(u32 smem, u32 box_bytes = 16) {
  return (smem & 0x3ffff) >> 4 | u64(box_bytes >> 4) << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

// Inline PTX can't take an array, so these macros spell out an operand for each register.
#define CTAFLOW_4(a) "+f"((a)[0]), "+f"((a)[1]), "+f"((a)[2]), "+f"((a)[3])
#define CTAFLOW_16(a) CTAFLOW_4(a), CTAFLOW_4(a + 4), CTAFLOW_4(a + 8), CTAFLOW_4(a + 12)
#define CTAFLOW_32(a) CTAFLOW_16(a), CTAFLOW_16(a + 16)
#define CTAFLOW_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
                         "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define CTAFLOW_FIRST_64 CTAFLOW_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, " \
    "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// accum = a x b^T, plus what it held if `accumulate`. Both operands are K-major.
__device__ inline void wgmma_n128(float (&accum)[64], u64 a, u64 b, int accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %66, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" CTAFLOW_FIRST_64 "}, %64, %65,"
               "keep, 1, 1, 0, 0; }"
               : CTAFLOW_32(accum), CTAFLOW_32(accum + 32) : "l"(a), "l"(b), "r"(accumulate));
}

// accum += a x b, where a is four words in an accumulator's order, and b is N-major.
__device__ inline void wgmma_from_registers(float (&accum)[64], const u32 *a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" CTAFLOW_FIRST_64 "},"
               "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
               : CTAFLOW_32(accum), CTAFLOW_32(accum + 32)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ inline void wgmma_from_registers(float (&accum)[32], const u32 *a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" CTAFLOW_FIRST_32 "},"
               "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : CTAFLOW_32(accum) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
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
template <int SIZE>
__device__ inline void warpgroup_fence_operand(float (&accum)[SIZE]) {
#pragma unroll
  for (float &value : accum) asm volatile("" : "+f"(value)::"memory");
}

template <int MMAS, int SIZE>
__device__ inline void warpgroup_fence_operand(float (&accum)[MMAS][SIZE]) {
#pragma unroll
  for (auto &each : accum) warpgroup_fence_operand(each);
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
