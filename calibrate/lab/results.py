"""What a lab has measured, as read back from its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ctaflow.calibrate.bench.steps import Stage
from ctaflow.calibrate.node.report import Verdict
from ctaflow.calibrate.results import Calibration
from ctaflow.sim.case import Case
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.hardware.system import System

Outcome = Literal["done", "wrong", "left out", "failed", "hung", "out of time"]
"""How an attempt ended. A step is `left out` if it can't run here, or if no fit may use its time."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One try at one step."""

    stage: Stage
    subject: str
    outcome: Outcome
    seconds: float
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class HealthCheck:
    """One check of the acceptance test, which knows the GPUs only by their numbers."""

    group: str
    subject: str
    outcome: Verdict
    detail: str


@dataclass(frozen=True, kw_only=True)
class StrategyCheck:
    """A small case's result beside the reference."""

    case: Case
    outcome: Outcome | None
    """None if the check has not been tried."""


@dataclass(frozen=True, kw_only=True)
class TimedCase:
    """A case's measured time, beside what the preset predicted before any of this machine's rows existed."""

    case: Case
    """The case as it was asked, with the settings that the planner chose left open."""
    stage: Stage
    measured_us: float
    spread: float
    predicted_us: float | None
    """None for a row that `calibrate` measured into the same folder."""


@dataclass(frozen=True, kw_only=True)
class StageTally:
    """How far a stage got, over all runs of the lab in one folder."""

    steps: int
    done: int
    seconds: float


@dataclass(frozen=True, kw_only=True, eq=False)
class LabResults:
    """Everything that a lab's report shows. It holds nothing that identifies the machine."""

    machine: Machine
    system: System = field(repr=False)
    """The preset that planned and predicted the cases, and from which the fit started."""
    gpus: int
    """How many GPUs could reach one another. If it is 1, partitions stood in for GPUs."""
    health: tuple[HealthCheck, ...] = field(repr=False)
    checks: tuple[StrategyCheck, ...] = field(repr=False)
    times: tuple[TimedCase, ...] = field(repr=False)
    stages: Mapping[Stage, StageTally] = field(repr=False)
    setbacks: tuple[Attempt, ...] = field(repr=False)
    """Every attempt that gave no rows, except those that the lab's own end cut short."""
    calibration: Calibration | None = field(repr=False)
    """None if no fit ended in time."""
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether no part of the node is at fault, no result was wrong, and some parameter was fitted."""
        is_faulty = any(check.outcome == "fail" for check in self.health)
        was_wrong = any(attempt.outcome == "wrong" for attempt in self.setbacks)
        return bool(self.calibration and self.calibration.parameters) and not (is_faulty or was_wrong)
