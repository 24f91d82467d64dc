// Splits each row of the QKV projection into keys, values and queries. It adds their bias, and applies any QK
// norm and RoPE to each head of the keys and queries. A CTA handles one row. Each head gets `lanes` threads,
// a power of two, and each of those holds one vector of it.
#include "rotation.cuh"
#include "step.cuh"
#include "vectors.cuh"
using namespace ctaflow;

struct Heads {
  const Floats *bias, *scales;  // Either may be null. `scales` has the keys' norm, then the queries'.
  const u32 *frequencies;
  u32 kv_heads, heads, vectors, lanes;
  u32 turned;  // RoPE pairs vector i of a head with vector i + turned, for each i below `turned`.
  float epsilon, magnitude;
};

constexpr int UNROLL = 4;  // heads that a thread has in flight

extern "C" __global__ void rotary_rows(Rows keys, Rows values, Rows queries, Rows source, const Heads shape,
                                       const StepRow *rows) {
  const u32 row = blockIdx.x, lane = threadIdx.x % shape.lanes, side_by_side = blockDim.x / shape.lanes;
  const u32 own = min(lane, shape.vectors - 1), all = 2 * shape.kv_heads + shape.heads;
  const bool low = lane < shape.turned, turns = lane < 2 * shape.turned;
  const u32 partner = low ? lane + shape.turned : turns ? lane - shape.turned : lane;
  Floats cosines, sines;
#pragma unroll
  for (int i = 0; turns && i < VECTOR; i++) {
    const u32 frequency = shape.frequencies[min(lane, partner) * VECTOR + i];
    const Rotation by(rows[row].position, frequency, shape.magnitude);
    cosines.at[i] = by.cosine, sines.at[i] = low ? -by.sine : by.sine;
  }

  for (u32 first = 0; first < all; first += UNROLL * side_by_side) {
    const auto head_at = [&](int turn) { return first + turn * side_by_side + threadIdx.x / shape.lanes; };
    Vector loaded[UNROLL];
#pragma unroll
    for (int turn = 0; turn < UNROLL; turn++)
      loaded[turn] = source.at(row, min(head_at(turn), all - 1) * shape.vectors + own);
#pragma unroll
    for (int turn = 0; turn < UNROLL; turn++) {
      const u32 head = head_at(turn), part = min(head / shape.kv_heads, 2);
      if (__all_sync(ALL_LANES, head >= all)) return;
      const bool of_values = part == 1, inside = head < all && lane == own;
      Floats x = widen(loaded[turn]);
      if (shape.bias && inside) add(x, shape.bias[head * shape.vectors + own]);
      if (shape.scales) {
        float squares = 0;
        for (float value : x.at) squares += inside ? value * value : 0;
        for (u32 step = 1; step < shape.lanes; step *= 2)
          squares += __shfl_xor_sync(ALL_LANES, squares, step);
        const float factor = rsqrtf(squares / (shape.vectors * VECTOR) + shape.epsilon);
        const Floats scale = shape.scales[part / 2 * shape.vectors + own];
        for (int i = 0; i < VECTOR; i++) x.at[i] *= of_values ? 1 : factor * scale.at[i];
      }
#pragma unroll
      for (int i = 0; i < VECTOR; i++) {
        const float other = __shfl_sync(ALL_LANES, x.at[i], partner, shape.lanes);
        if (turns && !of_values) x.at[i] = x.at[i] * cosines.at[i] + other * sines.at[i];
      }
      const Rows target = part == 0 ? keys : of_values ? values : queries;
      if (inside) target.at(row, (head - part * shape.kv_heads) * shape.vectors + own) = narrow(x);
    }
  }
}
