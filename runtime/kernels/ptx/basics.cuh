// Integer types, special registers and shared-memory addresses.
#pragma once

namespace ctaflow {

using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float MINUS_INFINITY = __builtin_bit_cast(float, 0xff800000);

__device__ inline u32 lane_id() {
  u32 lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

__device__ inline u32 sm_id() {
  u32 sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  return sm;
}

__device__ inline u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// PTX addresses shared memory with 32 bits.
__device__ inline u32 smem_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

}  // namespace ctaflow
