"""Published figures, which no preset is fitted to. `calibrate.paper` has the times that do set a preset."""

WIDTH = 8192
ARXIV = "arXiv 2607.07862"
TOKENS = 16384

HANDOVER_US = {"plain": 6 + 5 + 1.5 + 0.5, "classical": 6 + 120 + 1.5}
"""The paper's epilogue, visibility and prologue times, summed: on B200 for `plain`, else on H200."""

GAINS = {
    "direct": {2: 0.318, 4: 0.300, 8: 0.234},
    "tp": {2: 0.290, 4: 0.462, 8: 0.590},
}
"""The share of latency that the pipeline saved on direct micro-batching and on TP, by GPU count."""
TARGET_POINTS = 4.0
"""How close the project aims to come to each of `GAINS`, in percentage points."""

PEAK_GAIN_ON_TP = 0.296
FADES_AT_TOKENS = 1024

SUSTAINED_GEMM_US = (1445, 1590)
"""The range of times that others measured for the paper's GEMM on B200 under sustained load."""

# The replication, on 2 x H100: github.com/garv901/cta-pipelining and github.com/mstar-project/mstar.
REPLICATION_US = {
    "pipeline": 3826.0,
    "tp": 3761.0,
    "microbatch, eager": 4110.0,
    "microbatch, queued": 3153.0,
}
