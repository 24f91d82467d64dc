"""Builds the paper's cases for a system, and times them with a model or on GPUs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ctaflow import runtime
from ctaflow.calibrate.bench.cases import partition_sms
from ctaflow.calibrate.paper import BANDS, CONSUMER_US, PRODUCER_US, paper_pipeline, stage_ends_us
from ctaflow.reports.keeping import KeptMeasurements
from ctaflow.reports.measuring import objection
from ctaflow.reports.paper import published
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import KernelKind
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import best_trial

PAPER_SYSTEM = "paper-b200"
_DEVICE_COUNTS = (2, 4, 8)


class Timed(NamedTuple):
    """A case's latency, which is NaN if the case could not be measured, and its trace if one was wanted."""

    latency_us: float
    trace: Trace | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class PaperBench:
    """Some devices of a system, and the way in which cases are timed on them."""

    system: System
    band: int
    timer: Callable[[Case, bool], Timed]
    """Returns the time of a case. Its second argument says whether a trace is wanted too."""
    gpus: int
    """How many GPUs there are. If there is only one, its SM partitions stand in for GPUs."""
    _times_us: dict[Case, float] = field(default_factory=dict, init=False, repr=False)

    @property
    def device_counts(self) -> list[int]:
        return [count for count in _DEVICE_COUNTS if self.gpus == 1 or count <= self.gpus]

    def case(
        self, settings: Settings, devices: int, *, layers: int = 2, tokens: int = published.TOKENS
    ) -> Case:
        sms = partition_sms(self.system, devices) if self.gpus == 1 else None
        workload = Workload(tokens, (published.WIDTH,) * (layers + 1))
        return Case(workload, self.system, devices=devices, sms=sms, settings=settings)

    def time_us(self, case: Case) -> float:
        """Returns a case's latency. A case that several experiments share is timed only once."""
        if case not in self._times_us:
            self._times_us[case] = self.timer(case, False).latency_us
        return self._times_us[case]

    def pipelined(self, kernel: KernelKind = "plain", **changes: Any) -> Settings:
        """Returns the settings of the paper's pipeline, with another kernel or other changes if given."""
        return replace(paper_pipeline(self.band), kernel=kernel, **changes)


def fitted_band() -> int:
    """Returns the band height at which the two stages are predicted to end nearest to the paper's times."""
    system = load_system(PAPER_SYSTEM)
    return min(BANDS, key=lambda band: math.dist(stage_ends_us(system, band), (PRODUCER_US, CONSUMER_US)))


def predict_time(case: Case, trace: bool, *, engine: Engine) -> Timed:
    """Predicts a case with `engine`, or with the simulator if a trace is wanted, as only it makes one."""
    trial = best_trial(case, engine)
    recorded = trial.trace() if trace else None
    return Timed(trial.latency_us("des" if trace else engine), recorded)


def measure_time(case: Case, trace: bool, *, notes: list[str], kept: KeptMeasurements | None = None) -> Timed:
    """Measures and checks a case, unless `kept` has it already.

    A case that can't run here, or whose time says nothing about its strategy, gives NaN and a note.
    """
    measure = partial(runtime.measure, case, against_cublas=False, trace=trace)
    try:
        run = kept.get(case, measure, trace=trace) if kept else measure()
    except HardwareError as error:
        notes.append(f"{case.settings.strategy} on {case.devices} devices was not measured: {error}")
        return Timed(math.nan)
    if reason := objection(run):
        notes.append(f"A time of {run.strategy} on {case.devices} devices is left out: {reason}.")
        return Timed(math.nan)
    if run.unfit_reason:
        notes.append(f"A time of {run.strategy} on {case.devices} devices is shown, but {run.unfit_reason}.")
    notes.append(f"Measured on {run.hardware}: {run.method}.")
    return Timed(run.latency_us, run.trace)
