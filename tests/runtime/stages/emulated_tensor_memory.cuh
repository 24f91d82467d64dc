// Stands in for tensor_memory.cuh on Hopper, so that all the rest of blackwell.cu can be run there.
//
// It does, slowly, what the PTX manual says of each instruction, and traps on a use that the manual forbids.
// It can't show that the manual was read rightly, nor anything of the instructions' ordering.
//
// It also traps if the kernel takes too long, so that a wrong barrier fails a test and doesn't hang the GPU.
#include "gemm.cuh"
#include "mma.cuh"

namespace ctaflow {

constexpr u32 MOST_SMS = 160, LANES = 128, COLUMNS = 512;
constexpr u64 KERNEL_DEADLINE_NS = 10'000'000'000;

__device__ float tensor_memory[MOST_SMS][LANES][COLUMNS];
__device__ u32 columns_held[MOST_SMS];

// What the emulation keeps at the end of each CTA's shared memory.
struct Emulation {
  Barrier warps_ended;
  u32 sm;
};

static_assert(sizeof(SharedStorage) + sizeof(Emulation) <= GEMM_SHARED_BYTES);

// A whole warp calls this.
__device__ inline Emulation &emulation() {
  return reinterpret_cast<Emulation *>(reinterpret_cast<char *>(&shared_storage()) + GEMM_SHARED_BYTES)[-1];
}

__device__ inline void require(bool condition) {
  if (!condition) __trap();
}

__device__ inline u32 bits(u64 word, int first, int count) { return word >> first & (1ull << count) - 1; }

// Reads a word of the shared memory of the group's CTA with this rank.
template <int CTAS>
__device__ inline u32 read_word(u32 address, u32 rank) {
  u32 word;
  if constexpr (CTAS == 1) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  else
    asm volatile("ld.shared::cluster.u32 %0, [%1];"
                 : "=r"(word) : "r"(map_shared_rank(address, rank)) : "memory");
  return word;
}

// Starts the emulation ahead of the kernel's own set-up barrier.
__device__ inline void emulated_setup_arrive() {
  Emulation &own = emulation();
  if (threadIdx.x == 0) {
    own.warps_ended.init(blockDim.x / WARP);
    own.sm = sm_id();
    fence_barrier_init();
    __threadfence();
  }
  __syncwarp();
  setup_arrive();
}

#define setup_arrive emulated_setup_arrive

// Hands out the last columns, so that an address that is taken for 0 shows.
template <int CTAS>
__device__ inline void tmem_allocate(u32 *result, u32 columns) {
  require(columns >= 32 && columns <= COLUMNS && __popc(columns) == 1);
  if (lane_id() == 0) {
    require(atomicExch(&columns_held[sm_id()], columns) == 0);  // Else an earlier CTA left without freeing.
    *result = COLUMNS - columns;
  }
}

template <int CTAS>
__device__ inline void tmem_free(u32 address, u32 columns) {
  if (lane_id() == 0)
    require(address == COLUMNS - columns && atomicExch(&columns_held[sm_id()], 0) == columns);
}

__device__ inline void tcgen05_before_thread_sync() { __threadfence(); }
__device__ inline void tcgen05_after_thread_sync() { __threadfence(); }

// The kernel's idle warps get here at once, so their deadline covers whatever the others wait for.
template <int CTAS>
__device__ inline void cta_group_sync() {
  __syncwarp();
  Barrier &ended = emulation().warps_ended;
  if (lane_id() == 0) ended.arrive();
  for (const u64 began = now_ns(); !ended.test_wait(0); __nanosleep(2000))
    require(now_ns() - began < KERNEL_DEADLINE_NS);
  __syncwarp();
  if constexpr (CTAS == 1) __syncthreads();
  else cluster_sync();
}

// Returns where this lane's value number `i` lies, of the m16n8 fragments that start at `address`.
__device__ inline float *cell(u32 sm, u32 address, int i) {
  const u32 lane = lane_id() / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
  return &tensor_memory[sm][bits(address, 16, 16) + lane][bits(address, 0, 16) + column];
}

__device__ inline void require_held(u32 sm, u32 address, u32 columns) {
  const u32 first = bits(address, 0, 16);
  require(first >= COLUMNS - __ldcg(&columns_held[sm]) && first + columns <= COLUMNS);
}

// Reads this lane's two values of a K-major operand for an mma.sync fragment, from the 8 rows at `top` and
// one half of K. The swizzle acts on the bits of the address.
template <int CTAS>
__device__ inline u32 read_fragment(u64 descriptor, u32 rank, u32 top, u32 half) {
  const u32 rows = bits(descriptor, 0, 14) * 16 + top / 8 * bits(descriptor, 32, 14) * 16;
  const u32 address = rows + lane_id() / 4 * 128 + half * 16 + lane_id() % 4 * 4;
  return read_word<CTAS>(address ^ bits(address, 7, 3) << 4, rank);
}

// The whole warp plays the issuing thread, so that it can multiply with mma.sync.
__device__ inline bool elect_mma_issuer() {
  __syncwarp();
  return true;
}

template <int CTAS>
__device__ inline void umma(u32 accum, u64 desc_a, u64 desc_b, u32 instr_desc, int accumulate) {
  const u32 rows = bits(instr_desc, 24, 5) * 16, columns = bits(instr_desc, 17, 6) * 8;
  require(rows == CTAS * LANES && bits(accum, 16, 16) == 0 && bits(instr_desc, 0, 17) == 0x490);
  require(desc_a >> 46 == (1 | 2 << 15) && desc_b >> 46 == desc_a >> 46);  // The version and the swizzle.
#pragma unroll 1
  for (u32 row = 0; row < rows; row += 16) {
    const u32 rank = row / LANES, top = row % LANES;
    const u32 sm = read_word<CTAS>(smem_address(&emulation().sm), rank);
    require_held(sm, accum, columns);
    u32 a[4];
    for (int i = 0; i < 4; i++) a[i] = read_fragment<CTAS>(desc_a, rank, top + i % 2 * 8, i / 2);
#pragma unroll 1
    for (u32 column = 0; column < columns; column += 8) {
      const u32 b_rows = columns / CTAS;  // Each CTA holds an equal part of B, in the order of their ranks.
      u32 b[2];
      for (int i = 0; i < 2; i++) b[i] = read_fragment<CTAS>(desc_b, column / b_rows, column % b_rows, i);
      float sums[4] = {};
      __syncwarp();
      mma_m16n8k16(sums, a, b);
      for (int i = 0; i < 4; i++) {
        float *const sum = cell(sm, accum + (top << 16) + column, i);
        if (accumulate) atomicAdd(sum, sums[i]);  // This spares the wait for a load.
        else __stcg(sum, sums[i]);
      }
    }
  }
}

template <int CTAS>
__device__ inline void umma_arrive(Barrier &barrier) {
  __threadfence();
  __syncwarp();
  if (CTAS == 1 && lane_id() == 0) barrier.arrive();
  if (CTAS == 2 && lane_id() < CTAS) barrier.arrive_remote(lane_id());
}

__device__ inline void tmem_load(float *accum, u32 address) {
  const u32 first_lane = bits(address, 16, 16), sm = sm_id();
  require(first_lane % 16 == 0 && first_lane / 32 == threadIdx.x / WARP % 4);
  require_held(sm, address, 16);
#pragma unroll
  for (int i = 0; i < 8; i++) accum[i] = __ldcg(cell(sm, address, i));
}

// Keeps the compiler from moving the loads past the release of the accumulator.
template <int SIZE>
__device__ inline void tmem_load_wait(float (&accum)[SIZE]) {
#pragma unroll
  for (float &value : accum) asm volatile("" : "+f"(value)::"memory");
}

}  // namespace ctaflow
