"""Times our GEMM kernel alone beside cuBLAS, so that nobody blames the method for a slow kernel."""

import statistics
from dataclasses import replace

from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.measurement.trial import Trial
from ctaflow.runtime.weights.parameters import make_parameters
from ctaflow.sim.case import Timing
from ctaflow.sim.geometry import Buffer, Span
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.operations import CublasGemm, Gemm, TiledGemm
from ctaflow.sim.plan.plan import Phase, Plan

_SAMPLES = 5


def largest_gemm(plan: Plan) -> Gemm:
    return max((op for op in plan.operations.values() if isinstance(op, Gemm)), key=lambda op: op.n * op.k)


def speed_vs_cublas(executor: Executor, gemm: TiledGemm) -> float:
    """cuBLAS's time for the bare product over ours with epilogue and protocol, on one whole device."""
    plan, driver = executor.plan, executor.driver
    columns, sms = Span(0, gemm.columns.size), plan.devices[0].sms
    workload = Workload(plan.workload.tokens, (gemm.k, columns.size), gemm.activation, bias=gemm.bias)
    sources = (Buffer("input", 0, Span(0, gemm.k)).region(),)
    ours = replace(gemm, device=0, stream="main", layer=0, columns=columns, sms=sms, sources=sources)
    theirs = CublasGemm(
        name="cuBLAS", device=0, layer=0, columns=columns, gated=gemm.gated, sources=sources, targets=()
    )
    trials = []
    for op, width in ((ours, columns.size), (theirs, gemm.n)):
        targets, unrelated = (Buffer("output", 0, Span(0, width)).region(),), {op.name: ()}
        phases = (Phase((replace(op, targets=targets),)),)
        alone = Plan(workload, plan.devices[:1], phases, sources, targets, unrelated, unrelated)
        trials.append(
            Trial(Executor(driver, alone, make_parameters(driver, workload, None), StageOptions()), Timing())
        )
    ours_us, theirs_us = zip(*([trial.rested_us() for trial in trials] for _ in range(_SAMPLES)), strict=True)
    return float(statistics.median(theirs_us) / statistics.median(ours_us))
