"""Splits the lead of CTA-pipelining over the deployed baseline into kernels, interleaving and tiles.

Our GEMM and its fused epilogues would speed up any layout, and so would interleaving the layers. So the lead
is taken in three steps, each of which changes one thing, and only the last is the method's own.
"""

from dataclasses import replace

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.ops.attention import BLOCK
from ctaflow.sim.planner.results import Engine, Lead, Prediction
from ctaflow.sim.planner.search import best_trial

_MOST_SIMULATED = 1_500_000
"""CTAs. A contiguous pipeline on our kernels may cost far more to simulate than the comparison itself."""


def split_lead(baseline: Prediction, tiled: Prediction, engine: Engine) -> Lead:
    on_our_kernels_us = _on_our_kernels_us(baseline, engine)
    # A pipeline of TP groups already hands over whole launches, since each of its layers ends with a sum.
    has_sums = tiled.layout.within == "tensor"
    chunked_us = (
        tiled.latency_us if has_sums else best_trial(_in_chunks(tiled.case), "analytic").latency_us(engine)
    )
    return Lead(
        kernels_us=baseline.latency_us - on_our_kernels_us,
        interleaving_us=on_our_kernels_us - chunked_us,
        tiles_us=chunked_us - tiled.latency_us,
    )


def _on_our_kernels_us(baseline: Prediction, engine: Engine) -> float:
    """Returns the time of the baseline's layout on our kernels, with the chunks that suit those."""
    case, settings = baseline.case, baseline.case.settings
    chunk_rows = settings.chunk_rows if settings.strategy == "tp" else None
    chunk_rows = chunk_rows and chunk_rows + -chunk_rows % BLOCK
    trial = best_trial(
        replace(case, settings=replace(settings, kernel="tuned", chunk_rows=chunk_rows)), "analytic"
    )
    if engine == "analytic" or trial.probe_cost <= _MOST_SIMULATED:
        return trial.latency_us(engine)
    return (
        baseline.latency_us
        * trial.latency_us("analytic")
        / best_trial(case, "analytic").latency_us("analytic")
    )


def _in_chunks(case: Case) -> Case:
    """Returns the same layout on the same kernels, handing over whole chunks of whatever size suits it."""
    chunked = Settings("microbatch", split=case.settings.split, groups=case.devices, kernel="tuned")
    return replace(case, settings=chunked)
