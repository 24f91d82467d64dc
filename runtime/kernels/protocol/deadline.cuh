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
    const u64 now = now_ns();
    if (now - checked < ABORT_POLL_NS) return true;
    checked = now;
    if (now - began <= stage.deadline_ns && !load_relaxed(stage.abort)) return true;
    store_relaxed(&stage.stall->word, word);
    store_relaxed(&stage.stall->tokens, stage.tokens);
    store_relaxed(stage.abort, 1);
    return false;
  }

 private:
  static constexpr u64 ABORT_POLL_NS = 200'000;  // The flag is across PCIe, so short waits never read it.

  const Stage &stage;
  const u64 began = now_ns();
  u64 checked = began;
};

}  // namespace ctaflow
