"""What `calibrate` and `validate` return. Errors are relative: 0.03 is 3%."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ctaflow.sim.case import Case
from ctaflow.sim.hardware.parameters import Origin
from ctaflow.sim.hardware.records import Correlation
from ctaflow.sim.hardware.system import System
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.planner.intervals import Ratio
from ctaflow.sim.planner.results import Engine

Progress: TypeAlias = Callable[[str, int, int], None]
"""A callback that gets the current task, its number of finished steps, and its total number of steps."""

DEFAULT_TOLERANCE = 0.10
"""The mean error past which a group of rows fails."""


def no_progress(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckedRow:
    """A measurement beside its prediction."""

    case: Case
    """The measured case, with its settings filled in."""
    group: str
    source: str
    measured_us: float
    predicted_us: float
    held_out: bool
    """False if the row was among those that the system was fitted to."""
    part: str | None = None
    """The part that was timed, if not the whole case: `attention`, `experts`, `ag_gemm` or `gemm_rs`."""
    band: float | None = None
    """The error band that the prediction stated."""

    @property
    def error(self) -> float:
        """The prediction's relative error, which is positive if the predicted time is too long."""
        return self.predicted_us / self.measured_us - 1


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckedPair:
    """Two strategies that were measured on one held-out workload, and the second's time over the first's."""

    first: CheckedRow
    second: CheckedRow
    predicted: Ratio

    @property
    def measured(self) -> float:
        return self.second.measured_us / self.first.measured_us

    @property
    def is_inside(self) -> bool:
        """Whether the measured ratio lies inside the predicted one's interval."""
        return self.predicted.low <= self.measured <= self.predicted.high


@dataclass(frozen=True, kw_only=True)
class Errors:
    """A summary of the magnitudes of some rows' relative errors."""

    rows: int
    mean: float
    p90: float
    worst: float

    @classmethod
    def of(cls, errors: Sequence[float]) -> "Errors":
        sizes = np.abs(errors)
        p90 = float(np.quantile(sizes, 0.9))
        return cls(rows=len(sizes), mean=float(sizes.mean()), p90=p90, worst=float(sizes.max()))


@dataclass(frozen=True, kw_only=True)
class GroupReport:
    """The errors on one group of rows, with those that the fit saw kept apart."""

    name: str
    held_out: Errors | None
    fitted: Errors | None
    pick_loss: Errors | None
    """How much slower than the measured best the predicted winner ran.

    Its `rows` counts contests, which are held-out workloads that were measured under several strategies or
    settings.
    """
    target: float | None
    """The mean error that the project aims for."""
    pick_target: float | None
    tolerance: float
    judged: bool = True
    """False for kernels that the models don't describe. Such a group can't fail."""

    @property
    def passed(self) -> bool:
        means = [errors.mean for errors in (self.held_out, self.fitted) if errors]
        return not self.judged or all(mean <= self.tolerance for mean in means)


@dataclass(frozen=True, kw_only=True)
class StageTimes:
    """The times of one tiled operation in a trace."""

    first_start_us: float
    tile_us: float
    """The median time of a tile's main loop."""
    signal_us: float
    """The median time from a main loop's end until the tile is stored and counted."""
    last_signal_us: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Overlay:
    """A measured run beside the simulation of the same plan."""

    case: Case
    measured: Trace = field(repr=False)
    simulated: Trace = field(repr=False)
    """In both traces, time zero is the start of the first CTA."""
    stages: dict[str, tuple[StageTimes, StageTimes]]
    """The measured and the simulated times of each operation, by its name."""
    parts_at_us: float | None
    """The measured time at which the two traces first diverge, or None if they never do."""
    summary: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Validation:
    """Predictions beside measurements. It has `passed` if every group's mean error is within tolerance."""

    engine: Engine
    origin: str
    """Where the measurements came from, in words."""
    rows: tuple[CheckedRow, ...] = field(repr=False)
    groups: tuple[GroupReport, ...]
    pairs: tuple[CheckedPair, ...] = field(default=(), repr=False)
    overlay: Overlay | None = None
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return all(group.passed for group in self.groups)


@dataclass(frozen=True, kw_only=True)
class FittedParameter:
    """A value that the fit set, beside the one that it started from."""

    key: str
    unit: str
    before: float
    value: float
    uncertainty: float
    """One standard error, in `unit`."""
    origin: Origin
    correlation: Correlation | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration:
    """A fitted system, what the fit changed in it, and the errors that remain."""

    system: System
    parameters: tuple[FittedParameter, ...]
    undetermined: tuple[str, ...]
    """The keys of parameters that the data can't determine. They keep the base's values."""
    validation: Validation | None
    """The fitted system's errors on the measured cases, or None if there were no cases."""
    profile: Path | None = None
    raw_rows: Path | None = None
    """The folder that holds what was measured, if anything was."""
    notes: tuple[str, ...] = ()
