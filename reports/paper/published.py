"""What others measured. Nothing is fitted to these; `calibrate.paper` has the times that set a preset."""

WIDTH = 8192
ARXIV = "arXiv 2607.07862"
TOKENS = 16384

HANDOVER_US = {"plain": 6 + 5 + 1.5 + 0.5, "classical": 6 + 120 + 1.5}
"""Epilogue, visibility and prologue: of the persistent kernel on B200, and of the classical one on H200."""

GAINS = {
    "direct": {2: 0.318, 4: 0.300, 8: 0.234},
    "tp": {2: 0.290, 4: 0.462, 8: 0.590},
}
"""How much less latency the pipeline had than direct micro-batching and than TP, by GPUs and layers."""
TARGET_POINTS = 4.0
"""How close the project aims to come to those six, in percentage points."""

PEAK_GAIN_ON_TP = 0.296
FADES_AT_TOKENS = 1024

SUSTAINED_GEMM_US = (1445, 1590)
"""The same GEMM on B200 under sustained load, in other people's measurements."""

# The replication, on 2 x H100: github.com/garv901/cta-pipelining and github.com/mstar-project/mstar.
REPLICATION_US = {
    "pipeline": 3826.0,
    "tp": 3761.0,
    "microbatch, eager": 4110.0,
    "microbatch, queued": 3153.0,
}
