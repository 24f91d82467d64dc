"""Times our GEMM kernel alone beside cuBLAS, so that nobody blames the method for a slow kernel."""

import statistics
from dataclasses import replace

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.execution.loading import planned
from ctaflow.runtime.measurement.trial import TimingTrial, start_trial
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.linear import Bias
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.ops.gemm import TiledGemm

_SAMPLES = 5


def speed_vs_cublas(driver: Driver, case: Case, gemm: TiledGemm) -> float:
    """Returns cuBLAS's time for the bare GEMM over ours with its epilogue and protocol, on one device."""
    tokens, alone = case.workload.rows, replace(case, devices=1, io="native")
    bare = Workload(tokens, (gemm.k, gemm.n), dtype=case.workload.dtype)
    fused = replace(bare, dims=(gemm.k, gemm.columns.size), activation=gemm.activation)
    ours = replace(
        alone,
        workload=replace(fused, bias=bool(gemm.node(Bias))),
        settings=Settings(
            "pipeline", kernel=gemm.kernel, tile=gemm.tile, band=gemm.band, release=gemm.release
        ),
    )
    theirs = replace(alone, workload=bare, settings=Settings("single"))
    trials = [start_trial(planned(driver, each), Timing()) for each in (ours, theirs)]
    ours_us, theirs_us = zip(
        *([trial.call(TimingTrial.rested_us) for trial in trials] for _ in range(_SAMPLES)), strict=True
    )
    return float(statistics.median(theirs_us) / statistics.median(ours_us))
