// Writes and checks bit patterns for the acceptance test. Sizes count vectors of 16 bytes.
using u32 = unsigned;
using u64 = unsigned long long;

// Every word depends on its place and on the pass, so a lost, stale or misplaced store shows too.
__device__ inline uint4 pattern(u64 index, u32 pass) {
  u64 bits = (index + 1) * 0x9E3779B97F4A7C15ull + pass * 0xD1B54A32D192ED03ull;
  bits ^= bits >> 29;
  const u32 low = bits, high = bits >> 32;
  return make_uint4(low, ~low, high, ~high);  // Tests every bit as both 0 and 1.
}

__device__ inline u32 words_that_differ(uint4 a, uint4 b) {
  return (a.x != b.x) + (a.y != b.y) + (a.z != b.z) + (a.w != b.w);
}

__device__ inline u64 first_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline u64 stride() { return u64(gridDim.x) * blockDim.x; }

extern "C" __global__ void write_pattern(uint4 *target, u64 size, u32 pass) {
  for (u64 i = first_index(); i < size; i += stride()) target[i] = pattern(i, pass);
}

extern "C" __global__ void check_pattern(const uint4 *__restrict__ found, u64 size, u32 pass, u64 *wrong) {
  u64 count = 0;
#pragma unroll 4
  for (u64 i = first_index(); i < size; i += stride()) count += words_that_differ(found[i], pattern(i, pass));
  if (count) atomicAdd(wrong, count);
}

extern "C" __global__ void check_equal(const uint4 *__restrict__ found, const uint4 *__restrict__ expected,
                                       u64 size, u64 *wrong) {
  u64 count = 0;
#pragma unroll 4
  for (u64 i = first_index(); i < size; i += stride()) count += words_that_differ(found[i], expected[i]);
  if (count) atomicAdd(wrong, count);
}
