"""Checks on the paper from outside it: arithmetic on other people's data, and the replication on H100."""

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
"""About one wave: what the paper's second stage adds to its first."""
_REPLICATION_LAUNCH_US = 60.0
"""The host's time for a launch of the replication's pipeline, as its rows in the shipped data have it."""


@dataclass(frozen=True, kw_only=True)
class SetupChange(AgainstTp):
    """One change on the way from the paper's set-up to the replication's, with all those before it."""

    change: str


@dataclass(frozen=True, kw_only=True)
class Checks:
    """What other people's figures say of the paper's."""

    gains_by_arithmetic: Mapping[int, float]
    """On TP, by GPUs: from the paper's three times and published all-reduce times, with no model."""
    b200_gemm_us: Mapping[str, float]
    """The paper's GEMM by cuBLAS on `hgx-b200`, by duty."""
    replication_us: Mapping[str, float]
    """Predictions of the replication's figures."""
    steps: tuple[SetupChange, ...]


def run_checks(band: int, engine: Engine) -> Checks:
    """Always on the shipped presets, since the figures are of that hardware."""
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
    """Both at their best chunk. The eager one's hand-off isn't known, so it is taken to be the paper's."""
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
