// What the roles of a warp-specialised GEMM stage share: targets = activation(source x weights^T + bias).
//
//   scheduler warp --mail--> loader warp --steps--> math warps --slabs--> two storer warps --> signal
//
// A step is 64 columns of both operands in shared memory, K-major with the 128-byte swizzle. A slab is
// 64 rows of finished output there. runtime/launchers/stages/gemm.py sets the macros and fills `Gemm`.
// Each architecture adds its math warps to scheduler.cuh, loader.cuh and storer.cuh.
#pragma once
#include "async.cuh"
#include "protocol.cuh"

namespace ctaflow {

enum class Activation { none, relu, gelu, swiglu, geglu };

constexpr int TILE_M = GEMM_TILE_M, TILE_N = GEMM_TILE_N, TILE_K = 64;
constexpr int CLUSTER = GEMM_CLUSTER;  // 1, or 2 CTAs that multicast the operand they have in common
constexpr int TEAMS = GEMM_TEAMS;      // 1 if all math warps share each tile, 2 if their halves take turns
constexpr int STEPS = GEMM_STEPS;      // in shared memory at once
constexpr int SLABS = GEMM_SLABS;      // likewise, for each storer
constexpr int SLAB_ROWS = 64, SLAB_COLUMNS = GEMM_SLAB_COLUMNS;
constexpr int LAST_COLUMNS = GEMM_LAST_COLUMNS;  // of the last slab across a tile, which may be narrower
constexpr int TARGETS = GEMM_TARGETS;
constexpr int FIRST_WAVE = GEMM_FIRST_WAVE;  // the most CTAs that can get a head start
constexpr bool BIAS = GEMM_BIAS;
constexpr Activation ACTIVATION = Activation::GEMM_ACTIVATION;

// Whether producers write its source while it runs. If not, it needs no fence and may have a head start.
#ifdef GEMM_UNFED
constexpr bool FED = false;
#else
constexpr bool FED = true;
#endif

// A gated tile holds the gate's columns in its left half, and the same of the up projection in its right.
constexpr bool GATED = ACTIVATION == Activation::swiglu || ACTIVATION == Activation::geglu;
constexpr int OUTPUT_COLUMNS = GATED ? TILE_N / 2 : TILE_N;

// The storers take tiles in turns, or else share each: by rows, or if it is TRANSPOSED by columns of slabs.
constexpr bool TRANSPOSED = GEMM_TRANSPOSED;
constexpr int STORERS = 2, STORER_ROWS = TRANSPOSED ? TILE_M : TILE_M * TEAMS / STORERS;
constexpr int STRIP_ROWS = 16;  // of a slab, from one warp
constexpr int ROW_BYTES = TILE_K * 2, SOURCE_BYTES = TILE_M * ROW_BYTES, WEIGHT_BYTES = TILE_N * ROW_BYTES;
constexpr int STEP_BYTES = SOURCE_BYTES + WEIGHT_BYTES;
constexpr int SLAB_BYTES = SLAB_ROWS * SLAB_COLUMNS * 2;
constexpr int SLABS_ACROSS = (OUTPUT_COLUMNS + SLAB_COLUMNS - 1) / SLAB_COLUMNS;
constexpr int SLABS_DOWN = STORER_ROWS / SLAB_ROWS;
constexpr int STORER_SLABS = SLABS_DOWN * SLABS_ACROSS / (TRANSPOSED ? STORERS : 1);  // of a tile

__device__ constexpr int slab_width(int across) {
  return across < SLABS_ACROSS - 1 ? SLAB_COLUMNS : LAST_COLUMNS;
}

// Widths are powers of two, so the last slab may overlap its neighbour and write some values again.
__device__ constexpr int slab_column(int across) {
  return across < SLABS_ACROSS - 1 ? across * SLAB_COLUMNS : OUTPUT_COLUMNS - LAST_COLUMNS;
}

// Nobody waits for a free mailbox: the steps and slabs in flight bound how far a reader can lag.
constexpr int MAILBOXES = 32;

static_assert(CLUSTER == 1 || CLUSTER == 2, "a cluster is one CTA or a pair");
static_assert(STORER_ROWS % SLAB_ROWS == 0, "each storer needs a multiple of 64 rows");
static_assert(TILE_N % 16 == 0, "each half of the weights must hold whole groups of 8 rows");
static_assert(OUTPUT_COLUMNS >= SLAB_COLUMNS, "a slab is wider than the tile");
static_assert(!TRANSPOSED || (TILE_N == 256 && TEAMS == 1), "each storer has every other 64 columns");
static_assert(SLABS >= 2, "a storer frees a slab only once it has the next");
static_assert(STEPS + TEAMS * (SLABS + 3) < MAILBOXES, "unread mail could be overwritten");

struct Target {
  TensorMap map, last_map;  // for a slab, and for the last across
  int first_row, past_row;  // It gets every tile that touches these rows.
};

struct Gemm {
  TensorMap source;   // boxes of TILE_M / CLUSTER rows
  TensorMap weights;  // boxes of TILE_N / 2 rows. Each step's columns are a block of rows of their own
  Target targets[TARGETS];
  const float *bias;
  int columns;  // of the output
  int grid_columns;
  int k_steps;
  int block_rows;                  // of the weights
  int kept_steps;                  // whose weights may stay in L2; those of later steps only pass through
  int last_readers;                // from this column on, a tile's source only passes through too
  int head_steps;                  // that a CTA loads before it has any mail; 0 for no such head start
  uchar2 first_tiles[FIRST_WAVE];  // for the head start: each CTA's row and column in the grid
};

// A CTA's next tile. If the queue ends on half a pair, the spare CTA mirrors its partner and stores nothing.
struct alignas(16) Mail {
  int tile;  // or NO_TILE at the end
  int partner;
  u32 epoch;
  int mirrors;
};

struct Shared {
  unsigned char steps[STEPS][STEP_BYTES];
  unsigned char slabs[STORERS][SLABS][SLAB_BYTES];
  Mail mail[MAILBOXES];
  Barrier mailed[MAILBOXES];
  Barrier step_full[STEPS], step_free[STEPS];
  Barrier slab_full[STORERS][SLABS], slab_free[STORERS][SLABS];
  Barrier tile_wanted;
  Progress steps_ready;  // whose source exists, over all tiles so far
  u64 spare[8];  // for the main loop
};

static_assert(sizeof(Shared) <= GEMM_SHARED_BYTES, "the launch gives too little shared memory");

__device__ inline Shared &shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  // The compiler would otherwise derive the address in every step, from a slow special register.
  return *static_cast<Shared *>(__cvta_shared_to_generic(uniform(shared_address(bytes))));
}

struct Corner {
  int row, column;
};

__device__ inline Corner corner_of(const Gemm &gemm, u32 tile) {
  const u32 row = tile / gemm.grid_columns;
  return {int(row * TILE_M), int((tile - row * gemm.grid_columns) * OUTPUT_COLUMNS)};
}

// Set-up

// WARPS warps, numbered by `part`, call it ahead of `begin_set_up`: a warp makes only one barrier at a time.
// A step is free after `step_arrivals` arrivals.
template <int WARPS = 1>
__device__ inline void init_barriers(Shared &shared, u32 step_arrivals, u32 part = 0) {
  static_assert(MAILBOXES % WARPS == 0);
  if (!elect_one()) return;
  // Loops of a known length keep the code short, and a kernel starts with none of it in its caches.
#pragma unroll
  for (int i = 0; i < MAILBOXES; i += WARPS) shared.mailed[i + part].init(1);
#pragma unroll
  for (int i = 0; i < STEPS; i += WARPS)
    if (i + part < STEPS) shared.step_free[i + part].init(step_arrivals);
#pragma unroll
  for (int i = 0; i < STORERS * SLABS; i += WARPS) {
    if (i + part >= STORERS * SLABS) break;
    shared.slab_full[(i + part) % STORERS][(i + part) / STORERS].init(SLAB_ROWS / STRIP_ROWS);
    shared.slab_free[(i + part) % STORERS][(i + part) / STORERS].init(1);
  }
  if (part == 0) shared.tile_wanted.init(1), shared.steps_ready.init();
  fence_barrier_init();
}

// Every warp calls both halves of this barrier. Between them, the first tile is taken and its loads begin.
__device__ inline void begin_set_up() {
  if constexpr (CLUSTER > 1) cluster_arrive();
  else asm volatile("barrier.sync 0;" ::: "memory");
}

__device__ inline void end_set_up() {
  if constexpr (CLUSTER > 1) cluster_wait();
}

// Mail

__device__ inline Mail read_mail(const Shared &shared, u32 number) {
  const Barrier &mailed = shared.mailed[number % MAILBOXES];
  if constexpr (CLUSTER == 1) mailed.wait(number / MAILBOXES & 1);
  else mailed.wait_for_cluster(number / MAILBOXES & 1);
  return shared.mail[number % MAILBOXES];
}

// For the loader and the math warps, which under a head start don't wait for the first mail. It has no epoch.
__device__ inline Mail next_tile(const Stage &stage, const Gemm &gemm, const Shared &shared, u32 number) {
  if (FED || number || !gemm.head_steps) return read_mail(shared, number);
  const uchar2 own = gemm.first_tiles[blockIdx.x], other = gemm.first_tiles[blockIdx.x ^ CLUSTER - 1];
  const int across = gemm.grid_columns;
  return {own.x * across + own.y, other.x * across + other.y, 0, blockIdx.x >= stage.tile_count};
}

}  // namespace ctaflow
