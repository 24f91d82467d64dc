// What the warps of the attention stage share. A tile is 128 queries of one head, on all the keys they see.
//
//   scheduler warp --tiles--> producer warp --blocks--> consumer warpgroups --output--> store warp
//   attention_scheduler.cuh   hopper_attention.cu       attention_mainloop.cuh          hopper_attention.cu
//
// A block is 128 rows of one head's queries, keys or values. It lies in shared memory as boxes of 64
// columns, each with the 128-byte swizzle. runtime/launchers/stages/attention.py sets the macros.
#pragma once
#include "fp8.cuh"
#include "protocol.cuh"
#include "tma.cuh"
#include "warp.cuh"

namespace ctaflow {

enum class Window { none, sliding, chunked };

constexpr int SCHEDULER_WARP = 0, PRODUCER_WARP = 1, STORE_WARP = 2;  // The consumers start at warp 4.
constexpr int CONSUMER_WARPS = 8;

constexpr int HEAD_DIM = ATTENTION_HEAD_DIM;
constexpr Window WINDOW = Window::ATTENTION_WINDOW;
constexpr Dtype OUTPUT_DTYPE = Dtype::ATTENTION_OUTPUT_DTYPE;  // In FP8, a head is one box.
constexpr int BLOCK = 128, BOX_COLUMNS = 64, BOXES = HEAD_DIM / BOX_COLUMNS;
constexpr int ROW_BYTES = BOX_COLUMNS * 2, BOX_BYTES = BLOCK * ROW_BYTES, BLOCK_BYTES = BOXES * BOX_BYTES;
constexpr int KV_STAGES = HEAD_DIM == 128 ? 5 : 8;  // how many key or value blocks shared memory holds
// The scheduler's pipeline needs no empty barriers, because the other pipelines keep the scheduler within
// four tiles of the store warp.
constexpr int SCHEDULER_STAGES = 8;

// The flags that a tile waits for in one source: those of the producer's tile rows from `top` to `bottom`,
// and in each row the column ranges from `left` to `right`.
struct alignas(16) FlagBox {
  u32 top, bottom, left, right;
};

struct AttentionParams {
  TensorMap queries, keys, values, output;  // boxes of BLOCK rows
  const FlagBox (*waits)[3];                // for each tile and source, or null if nothing is upstream
  FloatRows scales;                         // the FP8 output's block scales, one for each head
  int rows, heads, kv_heads;
  int window;
  float scale_log2;  // the softmax scale, times log2(e)
  float inverse_output_scale;  // used only if the FP8 output has a fixed scale
};

struct QueryTileInfo {
  int tile;  // or NO_TILE at the end
  u32 epoch;
};

struct AttentionSmem {
  unsigned char queries[BLOCK_BYTES], output[BLOCK_BYTES];
  unsigned char blocks[KV_STAGES][BLOCK_BYTES];  // in the order K0, K1, V0, K2, V1 and so on
  QueryTileInfo work_tiles[SCHEDULER_STAGES];
  Barrier work_full_barriers[SCHEDULER_STAGES];
  Barrier full_barriers[KV_STAGES], empty_barriers[KV_STAGES];
  Barrier queries_full, queries_empty, output_full, output_empty;
  Barrier work_request_barrier;  // on which the producer warp asks the scheduler for the next tile
};
static_assert(sizeof(AttentionSmem) <= ATTENTION_SHARED_BYTES, "the launch gives too little shared memory");

__device__ inline int first_key(const AttentionParams &params, int row) {
  if constexpr (WINDOW == Window::sliding) return max(row - params.window + 1, 0);
  return WINDOW == Window::chunked ? row / params.window * params.window : 0;
}

// A tile's head and its blocks of keys, which are visited from `diagonal` down to `first_block`. Every query
// sees a key in the diagonal block, so its running maximum is finite from the first step.
struct Tile {
  int head, diagonal, first_block;

  __device__ Tile(const AttentionParams &params, u32 id)
      : head(id % params.heads), diagonal(id / params.heads),
        first_block(first_key(params, diagonal * BLOCK) / BLOCK) {}
};

__device__ inline QueryTileInfo fetch_work(const AttentionSmem &smem, u32 work_index) {
  smem.work_full_barriers[work_index % SCHEDULER_STAGES].wait(work_index / SCHEDULER_STAGES & 1);
  return smem.work_tiles[work_index % SCHEDULER_STAGES];
}

}  // namespace ctaflow
