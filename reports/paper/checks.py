"""Checks the paper against other people's data: published all-reduce times, and the replication on H100."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ctaflow.calibrate.measurements import SHIPPED, read_measurements
from ctaflow.calibrate.paper import CONSUMER_US, GEMM_US, paper_pipeline
from ctaflow.reports.paper import published
from ctaflow.reports.paper.bench import PAPER_SYSTEM
from ctaflow.reports.paper.experiments import AgainstTp
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.inputs.nccl_log import CollectiveTime
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import latency_us

_FURTHER_STAGE_US = 80.0
"""The latency that each further stage adds. It is one wave, as the paper's second stage adds."""
_REPLICATION_LAUNCH_US = 60.0
"""The host's time to launch one kernel of the replication's pipeline, from its shipped rows."""


@dataclass(frozen=True, kw_only=True)
class SetupChange(AgainstTp):
    """The two latencies after one more change from the paper's set-up towards the replication's."""

    change: str


@dataclass(frozen=True, kw_only=True)
class Checks:
    """The results of checking the paper against other people's figures."""

    gains_by_arithmetic: Mapping[int, float]
    """The gain over TP for each GPU count, from the paper's times and published all-reduce times alone."""
    b200_gemm_us: Mapping[str, float]
    """The predicted time of the paper's GEMM with cuBLAS on `hgx-b200`, rested and looped."""
    replication_us: Mapping[str, float]
    """The predicted latency of each strategy that the replication timed."""
    steps: tuple[SetupChange, ...]


def run_checks(band: int, engine: Engine) -> Checks:
    """Runs the checks. They always use the shipped presets, since the figures come from that hardware."""
    gemm = Case(
        Workload(dims=(published.WIDTH,) * 2), load_system("hgx-b200"), devices=1, settings=Settings("single")
    )
    steps = _steps(band, engine)
    return Checks(
        gains_by_arithmetic=_gains_by_arithmetic(),
        b200_gemm_us={
            timing.duty: latency_us(replace(gemm, timing=timing), engine)
            for timing in (Timing(), Timing(duty="looped"))
        },
        replication_us={
            "pipeline": steps[-1].pipeline_us,
            "tp": steps[-1].tp_us,
            **_microbatching_us(engine),
        },
        steps=steps,
    )


def _gains_by_arithmetic() -> dict[int, float]:
    output_bytes = 2 * published.TOKENS * published.WIDTH
    rows: list[CollectiveTime] = read_measurements([SHIPPED / "nccl.csv"]).of_kind(CollectiveTime)
    gains = {}
    for row in rows:
        if (row.gpu, row.op, row.bytes) == ("b200", "all_reduce", output_bytes):
            tp_us = GEMM_US + row.ranks // 2 * row.latency_us
            gains[row.ranks] = 1 - (CONSUMER_US + (row.ranks - 2) * _FURTHER_STAGE_US) / tp_us
    return gains


def _steps(band: int, engine: Engine) -> tuple[SetupChange, ...]:
    """Predicts the pipeline and TP as the paper's set-up is changed, step by step, into the replication's."""
    steps = []
    pipeline = Case(Workload(), load_system(PAPER_SYSTEM), settings=paper_pipeline(band))
    tp = replace(pipeline, settings=Settings("tp"))

    def record(change: str) -> None:
        steps.append(
            SetupChange(change=change, pipeline_us=latency_us(pipeline, engine), tp_us=latency_us(tp, engine))
        )

    record("The paper's set-up")
    h100 = load_system("hgx-h100")
    pipeline, tp = replace(pipeline, system=h100, settings=Settings("pipeline")), replace(tp, system=h100)
    record("H100s, with the tuned kernel at its best")
    pipeline = replace(pipeline, settings=Settings("pipeline", kernel="plain"))
    record("The plain kernel, at its best tile order")
    pipeline = replace(pipeline, io="first")
    record("The pipeline's result returned to the first GPU")
    pipeline = replace(pipeline, settings=paper_pipeline(1))
    record("Tiles walked and released a row at a time")
    pipeline, tp = (replace(case, timing=Timing(duty="looped")) for case in (pipeline, tp))
    record("Runs back to back, under the sustained power limit")
    pipeline = replace(
        pipeline, timing=Timing(duty="looped", launch="eager", launch_us=_REPLICATION_LAUNCH_US)
    )
    tp = replace(tp, timing=Timing(duty="looped", launch="eager"))
    record("The host's launches counted: the replication")
    return tuple(steps)


def _microbatching_us(engine: Engine) -> dict[str, float]:
    """Predicts the replication's eager and queued micro-batching, each at its best chunk size.

    The replication doesn't say how its eager version hands chunks over, so the paper's way is assumed.
    """
    h100 = load_system("hgx-h100")
    eager = Case(
        Workload(),
        h100,
        io="first",
        settings=Settings("microbatch", handoff="direct"),
        timing=Timing(duty="looped", launch="eager"),
    )
    queued = Case(
        Workload(),
        h100,
        settings=Settings("microbatch", handoff="copy"),
        timing=Timing(duty="looped", repeats=25),
    )
    return {"microbatch, eager": latency_us(eager, engine), "microbatch, queued": latency_us(queued, engine)}
