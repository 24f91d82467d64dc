// A collective between partitions of one GPU, which all reach the same memory. Each byte moves once.
#include "vectors.cuh"

using namespace ctaflow;

constexpr int UNROLL = 2;  // vectors that a thread has in flight

// Says which ranks' buffers are read, or written, for one share of the rows. Rank i owns share i.
enum class Who : u32 { everyone, root, owner };

struct RankRange {
  u32 first, past;

  __device__ RankRange(Who who, u32 owner, u32 ranks)
      : first(who == Who::owner ? owner : 0), past(who == Who::everyone ? ranks : first + 1) {}
};

struct Buffers {
  Vector *of[MAX_RANKS];
};

// Sums the sources in FP32 and writes the sum to the targets. With one source that is a copy.
extern "C" __global__ void combine(const __grid_constant__ Buffers buffers, u32 ranks, Who from, Who to,
                                   u64 share_vectors, u64 all_vectors) {
  u32 owner = blockIdx.x % ranks;
  u64 first = owner * share_vectors + u64(blockIdx.x / ranks) * blockDim.x * UNROLL + threadIdx.x;
  u64 past = min((owner + 1) * share_vectors, all_vectors);
  if (first >= past) return;
  RankRange sources(from, owner, ranks), targets(to, owner, ranks);
  Floats sums[UNROLL] = {};
#pragma unroll 2
  for (u32 rank = sources.first; rank < sources.past; rank++) {
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      // Past the end a thread rereads its first vector: a branch here would keep the loads from overlapping.
      u64 index = first + i * blockDim.x;
      add(sums[i], widen(buffers.of[rank][index < past ? index : first]));
    }
  }
#pragma unroll
  for (int i = 0; i < UNROLL; i++) {
    u64 index = first + i * blockDim.x;
    if (index >= past) return;
    Vector sum = narrow(sums[i]);
    for (u32 rank = targets.first; rank < targets.past; rank++)
      if (from == Who::everyone || rank != sources.first) buffers.of[rank][index] = sum;
  }
}
