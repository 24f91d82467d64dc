// From a math warp's sums to the slabs that the storers send: bias, activation and rounding to BF16.
#pragma once
#include "curves.cuh"
#include "gemm.cuh"

namespace ctaflow {

__device__ inline float activate(float x, float up) {
  switch (ACTIVATION) {
    case Activation::relu: return x < 0 ? 0 : x;  // Unlike fmaxf, it keeps a NaN.
    case Activation::gelu: return gelu(x);
    case Activation::swiglu: return silu(x) * up;
    case Activation::geglu: return gelu(x) * up;
    default: return x;
  }
}

__device__ inline u32 pack_bf16(float low, float high) {
  u32 packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Sums come in the layout of the tensor cores' m16n8 fragments: four for every 8 columns, of which a lane
// holds columns 2 * (lane % 4) and the next, first in row lane / 4 and then in the row 8 below.

// Where the up projection's sums start in those of a whole tile.
constexpr int UP_SUMS = GATED ? OUTPUT_COLUMNS / 2 : 0;

// The bias of COUNT sums that start at this column, in their layout. `up` is for the up projection.
template <int COUNT>
__device__ inline void load_bias(float *values, const Gemm &gemm, int column, bool up = false) {
  const int own = column + lane_id() % 4 * 2;
  const float *bias = gemm.bias + (up ? gemm.columns : 0) + own;
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const bool inside = 2 * i < gemm.columns - own;
    const float2 pair = inside ? __ldg(reinterpret_cast<const float2 *>(bias + 2 * i)) : float2{};
    values[i] = values[i + 2] = pair.x;
    values[i + 1] = values[i + 3] = pair.y;
  }
}

// 16 x 16 values, from four words in each lane.
__device__ inline void store_square(u32 place, const u32 *words) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(place), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(place), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Fills one warp's strip of each slab in turn: 16 rows, or 16 columns if the sums are TRANSPOSED.
class SlabWriter {
 public:
  static constexpr int SUMS = SLAB_COLUMNS / 2;  // that a lane has of one slab
  static constexpr int WORDS = SUMS / 2;

  __device__ SlabWriter(const Gemm &gemm, Shared &shared, int storer, int strip)
      : gemm(gemm), shared(shared), storer(storer), strip(strip) {}

  // The slab at this place across a tile that starts at column `left`.
  // `ups` is read only if the layer is gated.
  __device__ void write(const float *sums, const float *ups, int left, int across) {
    float biased[SUMS], biased_ups[SUMS];
    add_bias(biased, sums, left + slab_column(across), false, across);
    if constexpr (GATED) add_bias(biased_ups, ups, left + slab_column(across), true, across);
    u32 words[WORDS];
    finish(words, biased, biased_ups, across);
    put(words, across);
  }

  // The whole width of a tile that starts at this column, from its TILE_N / 2 sums.
  __device__ void write_all(const float *sums, int left) {
#pragma unroll
    for (int across = 0; across < SLABS_ACROSS; across++) {
      const float *slab_sums = sums + slab_column(across) / 2;
      write(slab_sums, slab_sums + UP_SUMS, left, across);
    }
  }

  // The two halves of `write`, for sums that have their bias already.
  __device__ static void finish(u32 *words, const float *sums, const float *ups, int across) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 2)
      if (2 * i < slab_width(across))
        words[i / 2] = pack_bf16(activate(sums[i], GATED ? ups[i] : 0),
                                 activate(sums[i + 1], GATED ? ups[i + 1] : 0));
  }

  __device__ bool can_put() const { return shared.slab_free[storer][slab.index].is_over(slab.parity ^ 1); }

  __device__ void put(const u32 *words, int across) {
    shared.slab_free[storer][slab.index].wait(slab.parity ^ 1);
    const u32 start = shared_address(shared.slabs[storer][slab.index]);
#pragma unroll
    for (int i = 0; i < WORDS; i += 4)
      if (4 * i < slab_width(across)) store_square(start + place_of(i / 4, across), words + i);
    fence_shared_for_tma();
    __syncwarp();
    if (lane_id() == 0) shared.slab_full[storer][slab.index].arrive();
    slab.step();
  }

 private:
  const Gemm &gemm;
  Shared &shared;
  const int storer, strip;
  Cursor<SLABS> slab;

  __device__ void add_bias(float *biased, const float *sums, int column, bool up, int across) const {
    if constexpr (BIAS) load_bias<SUMS>(biased, gemm, column, up);
#pragma unroll
    for (int i = 0; i < SUMS; i++)
      if (2 * i < slab_width(across)) biased[i] = BIAS ? biased[i] + sums[i] : sums[i];
  }

  // Where TMA expects this lane's 16 bytes of a square, under the swizzle that is as wide as the slab.
  __device__ u32 place_of(u32 square, int across) const {
    const u32 lane = lane_id(), pieces = slab_width(across) / 8;
    const u32 row = TRANSPOSED ? square * 16 + lane / 16 * 8 + lane % 8 : strip * 16 + lane % 16;
    const u32 piece = TRANSPOSED ? 2 * strip + lane / 8 % 2 : 2 * square + lane / 16;
    return (row * pieces + (piece ^ (row * pieces / 8 % pieces))) * 16;
  }
};

}  // namespace ctaflow
