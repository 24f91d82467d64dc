// Puts a deadline on every spin for a word that another kernel writes, so that no run can hang.
#pragma once
#include "stage.cuh"

namespace ctaflow {

class SpinDeadline {
 public:
  __device__ explicit SpinDeadline(const Stage &stage) : stage(stage) {}

  // Returns false once the deadline has passed or another stage has aborted the run. It then sets the abort
  // flag, and tells the host which word of the inbox this stage waited for.
  __device__ bool keep_waiting(u32 word) {
    const u64 waited_ns = now_ns() - began;
    if (waited_ns > EAGER_NS) __nanosleep(min(waited_ns / EAGER_NS * NAP_STEP_NS, LONGEST_NAP_NS));
    if (waited_ns <= stage.deadline_ns) {
      if (waited_ns < abort_poll_ns) return true;
      abort_poll_ns = 2 * waited_ns;
      if (!load_relaxed(stage.abort)) return true;
    }
    store_relaxed(&stage.stall->word, word);
    store_relaxed(&stage.stall->tokens, stage.tokens);
    store_relaxed(stage.abort, 1);
    return false;
  }

 private:
  // A long wait polls less and less often, as a partition's polls slow the others on its GPU. That holds most
  // for the abort flag, which is across PCIe.
  static constexpr u64 EAGER_NS = 1 << 16, NAP_STEP_NS = 256, LONGEST_NAP_NS = 2048;
  static constexpr u64 FIRST_ABORT_POLL_NS = 8'000'000;

  const Stage &stage;
  const u64 began = now_ns();
  u64 abort_poll_ns = FIRST_ABORT_POLL_NS;
};

}  // namespace ctaflow
