// CTA-pipelining: a kernel takes its tiles from a work queue, and signals each once it is stored.
//
// The protocol knows nothing of what a tile holds. A plain kernel needs only `Cta`:
//
//   ctaflow::Cta cta(stage);
//   for (int tile; (tile = cta.prologue()) != ctaflow::NO_TILE; cta.epilogue()) { ... }
//
// A warp-specialised kernel gives `Taker` to one warp and `Signal` to another. A GEMM may also take its tiles
// before their input exists, and wait for it with a `KRangePoller`.
//
// The host never resets anything. What crosses between kernels is stamped with the run's epoch, which each
// stage counts for itself, and every counter is cleared by its last user. Counters stay with the producer, so
// only plain stores cross a link. A run must not start before the last one has ended.
//
// A decoder's stage is launched once for each band of rows, and each launch may start before the previous one
// on its stream has ended. The previous one has all its SMs by then, so a waiting CTA never holds an SM that
// its producer needs.
#pragma once
#include "k_ranges.cuh"
#include "signal.cuh"
#include "taker.cuh"

namespace ctaflow {

// The whole protocol for a kernel whose threads work on one tile together, with ordinary loads and stores.
// Blocks and grid are one-dimensional, with at least one whole warp. Every thread calls every method.
class Cta {
 public:
  __device__ explicit Cta(const Stage &stage) : stage(stage), taker(stage, blockIdx.x, gridDim.x) {}

  // Waits until all that the next tile reads exists, and returns it. NO_TILE means that the kernel should
  // return.
  __device__ int prologue() {
    __shared__ int shared_tile;
    if (threadIdx.x < WARP) {
      const int taken = taker.take();
      if (threadIdx.x == 0) shared_tile = taken;
    }
    __syncthreads();  // Also lets every thread see the input that the first warp has acquired.
    tile = shared_tile;
    if (tile == NO_TILE) return NO_TILE;
    delay_for_tests(tile);
    if (threadIdx.x == 0) trace_start(stage, tile);
    return tile;
  }

  // Signals the tile to its consumers. Call it once after each tile's stores.
  __device__ void epilogue() {
    __syncthreads();  // Orders every thread's stores before the first warp's signal.
    if (threadIdx.x >= WARP) return;
    if (threadIdx.x == 0) trace_end(stage, tile);
    Signal(stage, tile, taker.epoch).send();
    taker.advance();
  }

 private:
  const Stage &stage;
  Taker<> taker;
  int tile = NO_TILE;
};

}  // namespace ctaflow
