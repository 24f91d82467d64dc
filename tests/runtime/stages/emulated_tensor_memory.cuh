// Stands in for tensor_memory.cuh on Hopper, so that all the rest of blackwell.cu can be run there.
//
// It does, slowly, what the PTX manual says of each instruction, and traps on a use that the manual forbids.
// It can't show that the manual was read rightly, nor anything of the instructions' ordering.
#include "mbarrier.cuh"

namespace ctaflow {

constexpr u32 MOST_SMS = 160, LANES = 128, COLUMNS = 512;

__device__ float tensor_memory[MOST_SMS][LANES][COLUMNS];
__device__ u32 columns_held[MOST_SMS];

__device__ inline void require(bool condition) {
  if (!condition) __trap();
}

__device__ inline u32 bits(u64 word, int first, int count) { return word >> first & (1ull << count) - 1; }

// Hands out the last columns, so that an address that is taken for 0 shows.
__device__ inline void tmem_allocate(u32 *result, u32 columns) {
  require(columns >= 32 && columns <= COLUMNS && __popc(columns) == 1);
  if (lane_id() == 0) {
    require(atomicExch(&columns_held[sm_id()], columns) == 0);  // Else an earlier CTA left without freeing.
    *result = COLUMNS - columns;
  }
}

__device__ inline void tmem_free(u32 address, u32 columns) {
  if (lane_id() == 0)
    require(address == COLUMNS - columns && atomicExch(&columns_held[sm_id()], 0) == columns);
}

__device__ inline void tcgen05_before_thread_sync() { __threadfence(); }
__device__ inline void tcgen05_after_thread_sync() { __threadfence(); }

__device__ inline float *cell(u32 address, u32 lane, u32 column) {
  return &tensor_memory[sm_id()][bits(address, 16, 16) + lane][bits(address, 0, 16) + column];
}

__device__ inline void require_held(u32 address, u32 columns) {
  const u32 first = bits(address, 0, 16);
  require(first >= COLUMNS - __ldcg(&columns_held[sm_id()]) && first + columns <= COLUMNS);
}

// The 16 values of one row of a K-major operand. The swizzle acts on the bits of the address.
__device__ inline void read_row(float (&values)[16], u64 descriptor, u32 row) {
  const u32 start = bits(descriptor, 0, 14) * 16 + row / 8 * bits(descriptor, 32, 14) * 16 + row % 8 * 128;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const u32 address = start + 16 * half;
    const u32 swizzled = address ^ bits(address, 7, 3) << 4;
    const uint4 piece = *static_cast<const uint4 *>(__cvta_shared_to_generic(swizzled));
    const u32 pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 8; i++)
      values[8 * half + i] = __uint_as_float(bits(pairs[i / 2], i % 2 * 16, 16) << 16);
  }
}

__device__ __noinline__ void umma(u32 accum, u64 desc_a, u64 desc_b, u32 instr_desc, int accumulate) {
  const u32 rows = bits(instr_desc, 24, 5) * 16, columns = bits(instr_desc, 17, 6) * 8;
  require(rows == LANES && bits(accum, 16, 16) == 0 && bits(instr_desc, 0, 17) == 0x490);
  require(desc_a >> 46 == (1 | 2 << 15) && desc_b >> 46 == desc_a >> 46);  // The version and the swizzle.
  require_held(accum, columns);
  for (u32 row = 0; row < rows; row++) {
    float left[16], right[16];
    read_row(left, desc_a, row);
    float *const lane = cell(accum, row, 0);
#pragma unroll 8
    for (u32 column = 0; column < columns; column++) {
      read_row(right, desc_b, column);
      float sum = 0;
#pragma unroll
      for (int k = 0; k < 16; k++) sum += left[k] * right[k];
      if (accumulate) atomicAdd(lane + column, sum);  // Spares the wait for a load.
      else __stcg(lane + column, sum);
    }
  }
}

__device__ inline void umma_arrive(Barrier &barrier) {
  __threadfence();
  barrier.arrive();
}

__device__ inline void tmem_load(float *accum, u32 address) {
  const u32 first_lane = bits(address, 16, 16);
  require(first_lane % 16 == 0 && first_lane / 32 == threadIdx.x / WARP % 4);
  require_held(address, 16);
#pragma unroll
  for (int i = 0; i < 8; i++)
    accum[i] = __ldcg(cell(address, lane_id() / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane_id() % 4 * 2 + i % 2));
}

template <int COUNT>
__device__ inline void tmem_load_wait(float (&)[COUNT]) {}

}  // namespace ctaflow
