// One owner's part of TP's sum, as a stage. It adds the ranks' partial results in their order, then any bias
// and residual, takes an RMS norm, and stores each row to all its readers. sim/ops/tiled_sum.py says which
// rows a tile has, and runtime/launchers/stages/tiled_sum.py sets the macros and fills `SumParams`.
//
// Worker warps sum one tile at a time into shared memory. A few steward warps take turns to hand them tiles.
// Each waits for its tile's flags beforehand. Afterwards it stores the tile by TMA and signals it, while the
// workers load the other stewards' tiles.
#include "mbarrier.cuh"
#include "output.cuh"
#include "protocol.cuh"
#include "tma.cuh"
#include "warp.cuh"

namespace ctaflow {

constexpr int RANKS = SUM_RANKS, COLUMNS = SUM_COLUMNS, VECTORS = COLUMNS / VECTOR;
constexpr int PERIOD = SUM_STRIPE_PERIOD, STRIPE_M = SUM_STRIPE_M, TILE_M = SUM_TILE_M;
constexpr bool HAS_BIAS = SUM_HAS_BIAS, HAS_RESIDUAL = SUM_HAS_RESIDUAL, HAS_NORM = SUM_HAS_NORM;
constexpr int READERS = SUM_READERS;  // how many targets get the result
constexpr int KEEPERS = SUM_KEEPERS;  // how many get the sum ahead of its norm, as the next residual
constexpr int ROW_BYTES = SUM_ROW_BYTES, ROW_SCALES = SUM_ROW_SCALES;  // of the result, which may be FP8
constexpr int RECEIVED_BYTES = (RANKS - 1) * TILE_M * COLUMNS * 2;  // of the other ranks' parts of a tile

constexpr int WORKER_WARPS = SUM_WORKER_WARPS, STEWARDS = SUM_STEWARDS;
constexpr int ROW_WARPS = WORKER_WARPS / TILE_M, ROW_THREADS = ROW_WARPS * WARP;
constexpr int HELD = (VECTORS + ROW_THREADS - 1) / ROW_THREADS;  // vectors that a thread keeps in registers

static_assert(WORKER_WARPS % TILE_M == 0 && STRIPE_M % TILE_M == 0, "a row has whole warps");

// A dense matrix that gets some of the rows, with its block scales if it has any.
struct SumTarget {
  unsigned char *values;
  float *scales;
  int first_row, past_row;
};

// The sources are dense too. Those of the partial results hold only this owner's stripe.
struct SumParams {
  const Vector *partials[RANKS];
  const Vector *residual;
  const Floats *bias, *gains;
  SumTarget targets[READERS + KEEPERS];
  int rows;
  int stripe_top;  // the stripe's first row in each period
  u32 result_bytes;  // what a mean tile stores with all its readers together
  float epsilon, inverse_scale;
};

// Where a steward hands its tile to the workers, and gets the result back.
struct Desk {
  alignas(128) unsigned char values[TILE_M * ROW_BYTES];
  float scales[ROW_SCALES ? TILE_M * ROW_SCALES : 1];
  float warp_sums[WORKER_WARPS];
  Barrier ready, summed;
  int tile;
};

struct SumStorage {
  Desk desks[STEWARDS];
  float4 gains[2][HAS_NORM ? VECTORS : 1];  // each vector's first four and last four, without bank conflicts
};

static_assert(sizeof(SumStorage) <= SUM_SHARED_BYTES, "the launch gives too little shared memory");

// Returns a tile's first row in the step.
__device__ inline int top_of(const SumParams &params, u32 tile) {
  return tile * TILE_M / STRIPE_M * PERIOD + params.stripe_top + tile * TILE_M % STRIPE_M;
}

// Loads past L1, which may still hold what an earlier layer left at this address.
__device__ inline Floats load_fresh(const Vector *vector) {
  const uint4 words = __ldcg(reinterpret_cast<const uint4 *>(vector));
  return widen({words.x, words.y, words.z, words.w});
}

// Returns the sum over the threads of one row.
__device__ inline float row_sum(float sum, float *warp_sums) {
  for (int distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (lane_id() == 0) warp_sums[threadIdx.x / WARP] = sum;
  named_barrier_sync<WORKER_WARPS>(1);
  sum = 0;
#pragma unroll
  for (int i = 0; i < ROW_WARPS; i++) sum += warp_sums[threadIdx.x / ROW_THREADS * ROW_WARPS + i];
  return sum;
}

__device__ inline Output output_on(Desk &desk, const SumParams &params) {
#ifdef OUTPUT_DTYPE
  return {reinterpret_cast<uint2 *>(desk.values), VECTORS, params.inverse_scale, desk.scales, nullptr, ROW_SCALES};
#else
  return {{reinterpret_cast<Vector *>(desk.values), VECTORS}};
#endif
}

// Sums one tile onto its desk, and stores any residual. All workers call it.
__device__ inline void sum_tile(const SumParams &params, const SumStorage &smem, Desk &desk, u32 tile) {
  const int own_row = threadIdx.x / ROW_THREADS, row = top_of(params, tile) + own_row;
  // Past the last column or row a thread rereads the last: a branch would keep the loads from overlapping.
  const auto own = [](int i) { return int(threadIdx.x % ROW_THREADS) + i * ROW_THREADS; };
  const auto column = [&](int i) { return VECTORS % ROW_THREADS ? min(own(i), VECTORS - 1) : own(i); };
  const auto inside = [&](int i) { return VECTORS % ROW_THREADS == 0 || own(i) < VECTORS; };

  Floats sums[HELD] = {};
#pragma unroll 8
  for (int rank = 0; rank < RANKS; rank++)
#pragma unroll
    for (int i = 0; i < HELD; i++)
      add(sums[i], load_fresh(params.partials[rank] + u64(tile * TILE_M + own_row) * VECTORS + column(i)));
  float squares = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    if constexpr (HAS_BIAS) add(sums[i], params.bias[column(i)]);
    if constexpr (HAS_RESIDUAL)
      add(sums[i], load_fresh(params.residual + u64(min(row, params.rows - 1)) * VECTORS + column(i)));
    for (float x : sums[i].at) squares += inside(i) ? x * x : 0;
  }

#pragma unroll
  for (int keeper = READERS; keeper < READERS + KEEPERS; keeper++) {
    const SumTarget &target = params.targets[keeper];
    const Rows kept = {reinterpret_cast<Vector *>(target.values), VECTORS};
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (target.first_row <= row && row < target.past_row && inside(i)) kept.at(row, column(i)) = narrow(sums[i]);
  }

  if constexpr (HAS_NORM) {
    const float factor = rsqrtf(row_sum(squares, desk.warp_sums) / COLUMNS + params.epsilon);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const float4 low = smem.gains[0][column(i)], high = smem.gains[1][column(i)];
      const float gains[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      for (int j = 0; j < VECTOR; j++) sums[i].at[j] *= factor * gains[j];
    }
  }
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (inside(i)) output_on(desk, params).store(own_row, column(i), sums[i]);
}

// Takes the stewards' tiles in turn, until none of them has any left.
__device__ inline void run_worker(const Stage &stage, const SumParams &params, SumStorage &smem) {
  if constexpr (HAS_NORM) {  // The barrier in `row_sum` orders these stores before their first use.
    const float4 *halves = reinterpret_cast<const float4 *>(params.gains);
#pragma unroll 4
    for (int i = threadIdx.x; i < 2 * VECTORS; i += WORKER_WARPS * WARP) smem.gains[i % 2][i / 2] = halves[i];
  }
  u32 open = (1 << STEWARDS) - 1;
  for (PipelineState<STEWARDS> turn; open; turn.advance()) {
    if (!(open >> turn.index & 1)) continue;
    Desk &desk = smem.desks[turn.index];
    desk.ready.wait(turn.phase);
    const int tile = desk.tile;
    if (tile == NO_TILE) {
      open ^= 1 << turn.index;
      continue;
    }
    if (threadIdx.x == 0) trace_start(stage, tile);
    sum_tile(params, smem, desk, tile);
    if (threadIdx.x == 0) trace_end(stage, tile);
    fence_proxy_async_shared();  // TMA will read what every lane has written.
    __syncwarp();
    if (lane_id() == 0) desk.summed.arrive();
  }
}

// Stores the tile on a desk to its readers, and returns once the stores are complete. A whole warp calls it.
// Each owner starts with another reader, so that they don't all meet at one port.
__device__ inline void store_tile(const SumParams &params, const Desk &desk, u32 tile) {
  const int top = top_of(params, tile);
#pragma unroll 1
  for (int turn = 1; turn <= READERS; turn++) {
    const SumTarget &target = params.targets[(params.stripe_top / STRIPE_M + turn) % READERS];
    const int first = max(top, target.first_row), rows = min(top + TILE_M, target.past_row) - first;
    if (rows > 0 && lane_id() == 0)
      tma_store_bytes(target.values + u64(first) * ROW_BYTES,
                      smem_address(desk.values + (first - top) * ROW_BYTES), rows * ROW_BYTES);
    for (int i = lane_id(); i < rows * ROW_SCALES; i += WARP)
      target.scales[u64(first) * ROW_SCALES + i] = desk.scales[(first - top) * ROW_SCALES + i];
  }
  tma_store_commit();
  tma_store_wait_complete();
}

// Returns the bytes whose time on the host's link must pass between two tiles. Those are all that a tile
// stores, unless its loads would then take under three sevenths of the link, which never blocks it.
__device__ inline u32 paced_bytes(const SumParams &params) {
  return min(RECEIVED_BYTES + params.result_bytes, u32(RECEIVED_BYTES * 7 / 3));
}

// Takes tiles, and follows the protocol for each. An aborted run goes on without waiting.
__device__ inline void run_steward(const Stage &stage, const SumParams &params, Desk &desk, u32 steward) {
  Taker<> taker(stage, steward * gridDim.x + blockIdx.x, STEWARDS * gridDim.x);
  bool aborted = false;
  for (int phase = 0, arrived = -1;; phase ^= 1) {
    const int tile = warp_uniform(taker.take()), period = tile / (STRIPE_M / TILE_M);
    if (tile != NO_TILE && stage.ranges) {
      KRangePoller poller(stage, period, taker.epoch);
      while (period != arrived && poller.await_more(aborted) != KRangePoller::WHOLE_ROW) {}
      arrived = period;
      if (lane_id() == 0) stage.sum_pace.await_turn(paced_bytes(params));
      if (lane_id() == 0) trace_taken(stage, tile);
    }
    if (lane_id() == 0) desk.tile = tile, desk.ready.arrive();
    if (tile == NO_TILE) return;
    Signal signal(stage, tile, taker.epoch);
    desk.summed.wait(phase);
    delay_for_tests(tile);
    if (lane_id() == 0) stage.store_pace.await_turn(params.result_bytes);
    __syncwarp();
    store_tile(params, desk, tile);
    signal.send();
    taker.advance();
  }
}

extern "C" __global__ void __launch_bounds__((WORKER_WARPS + STEWARDS) * WARP, 1)
tiled_sum(const __grid_constant__ Stage stage, const __grid_constant__ SumParams params) {
  SumStorage &smem = dynamic_shared<SumStorage>();
  if (threadIdx.x < STEWARDS) {
    smem.desks[threadIdx.x].ready.init(1);
    smem.desks[threadIdx.x].summed.init(WORKER_WARPS);
  }
  launch_dependents();
  __syncthreads();
  const int warp = warp_uniform(threadIdx.x / WARP), steward = warp - WORKER_WARPS;
  if (warp < WORKER_WARPS) run_worker(stage, params, smem);
  else run_steward(stage, params, smem.desks[steward], steward);
}

}  // namespace ctaflow
