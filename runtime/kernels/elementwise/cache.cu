// Moves the KV cache: between a caller's arrays and the plan's buffers, and into the order that cuDNN needs.
#include "step.cuh"
#include "vectors.cuh"
using namespace ctaflow;

constexpr int UNROLL = 4;  // vectors that a thread has in flight

struct Piece {
  Rows target, source;  // A null source stands for zeros.
  u64 rows, columns;
};

// Copies each piece of a table, with `ctas` CTAs for each.
extern "C" __global__ void copy_pieces(const Piece *pieces, u32 ctas) {
  const Piece piece = pieces[blockIdx.x / ctas];
  const u32 columns = piece.columns, count = piece.rows * columns, step = ctas * blockDim.x;
  for (u32 first = blockIdx.x % ctas * blockDim.x + threadIdx.x; first < count; first += UNROLL * step) {
    Vector held[UNROLL] = {};
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      const u32 at = min(first + i * step, count - 1);
      if (piece.source.first) held[i] = piece.source.at(at / columns, at % columns);
    }
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
      if (const u32 at = first + i * step; at < count) piece.target.at(at / columns, at % columns) = held[i];
  }
}

// The tables of cuDNN's ragged attention. Offsets count elements, and each table of them has one more entry.
struct Ragged {
  int *query_counts, *key_counts;
  long long *offsets[4];  // of the queries, keys, values and output
  long long pitches[4];
};

struct Chunk {
  int first_row, past_row;  // the queries' rows
  int first_new_row;        // The rows from here on are not yet behind their pasts.
  int past_rows;            // the room ahead of row 0, where the views of the keys and values start
  int slots;                // the length of cuDNN's tables, or 0 if it needs none
  int key_vectors, value_vectors;
};

// Prepares one launch of cuDNN: copies new keys and values behind their pasts, and fills the ragged tables.
extern "C" __global__ void order_keys(const StepHeader *header, const StepRequest *requests, const StepRow *rows,
                                      Rows keys, Rows values, const Chunk chunk, const Ragged ragged) {
  for (int slot = threadIdx.x; blockIdx.x == 0 && chunk.slots && slot <= chunk.slots; slot += blockDim.x) {
    const StepRequest own = requests[min(slot, header->requests - 1)];
    const int end = own.last_row + 1, begin = slot < header->requests ? own.first_row : end;
    const int top = min(max(begin, chunk.first_row), chunk.past_row);
    const int bottom = min(max(end, chunk.first_row), chunk.past_row);
    const int key_top = own.key_start + (begin < end ? 0 : own.cached + end - own.first_row);
    for (int i = 0; i < 4; i++)
      ragged.offsets[i][slot] = ragged.pitches[i] * (i % 3 ? key_top + chunk.past_rows : top - chunk.first_row);
    if (slot == chunk.slots) break;
    ragged.query_counts[slot] = bottom - top;
    ragged.key_counts[slot] = bottom > top ? own.cached + bottom - own.first_row : 0;
  }
  if (!header->has_gaps) return;
  int slot = 0;
  for (int row = chunk.first_new_row + blockIdx.x; row < chunk.past_row; row += gridDim.x) {
    while (slot < header->requests && requests[slot].last_row < row) slot++;
    if (slot == header->requests || row < requests[slot].first_row) continue;  // Padding has no place there.
    const u32 from = chunk.past_rows + row, to = chunk.past_rows + requests[slot].key_start + rows[row].position;
    for (int i = threadIdx.x; i < chunk.key_vectors; i += blockDim.x) keys.at(to, i) = keys.at(from, i);
    for (int i = threadIdx.x; i < chunk.value_vectors; i += blockDim.x) values.at(to, i) = values.at(from, i);
  }
}
