// All that a user's kernel includes to become a stage of a pipeline:
//
//   extern "C" __global__ void name(const __grid_constant__ ctaflow::Stage stage,
//                                   const __grid_constant__ ctaflow::Tensors tensors, ...) {
//     ctaflow::Cta cta(stage);
//     for (int tile; (tile = cta.prologue()) != ctaflow::NO_TILE; cta.epilogue()) { ... }
//   }
#pragma once
#include "protocol.cuh"
#include "vectors.cuh"

namespace ctaflow {

// The rows and columns that one tile writes. `bottom` and `right` are exclusive, and columns are multiples of
// VECTOR.
struct Box {
  int top, bottom, left, right;
};

// The stage's input and output, which have one shape. Filled by runtime/launchers/stages/user.py.
struct Tensors {
  Rows source;
  Rows targets[CTAFLOW_TARGETS];  // One for each device that reads the output. All get the same values.
  int rows, columns;
  int tile_rows, tile_columns;

  __device__ Box box(int tile) const {
    const int across = (columns + tile_columns - 1) / tile_columns;
    const int top = tile / across * tile_rows, left = tile % across * tile_columns;
    return {top, min(top + tile_rows, rows), left, min(left + tile_columns, columns)};
  }

  // Loads eight values. The producer is still writing, so the read-only path (`__ldg`) could give stale data.
  __device__ Floats load(int row, int column) const { return widen(source.at(row, column / VECTOR)); }

  // Rounds to BF16 and stores to every target.
  __device__ void store(int row, int column, const Floats &values) const {
    const Vector vector = narrow(values);
#pragma unroll
    for (const Rows &target : targets) target.at(row, column / VECTOR) = vector;
  }
};

}  // namespace ctaflow
