"""The results of reproducing the paper."""

from dataclasses import dataclass, field

from ctaflow.reports.paper.checks import Checks
from ctaflow.reports.paper.experiments import Experiments
from ctaflow.sim.hardware.system import System
from ctaflow.sim.planner.results import Engine


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalRun:
    """The experiments as measured on this machine, and as predicted for its nearest preset."""

    system: System
    partitions: bool
    measured: Experiments = field(repr=False)
    predicted: Experiments = field(repr=False)
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class PaperResults:
    """The paper's experiments as predicted on `system` and, in `local`, as measured here."""

    system: System
    engine: Engine
    band: int
    predicted: Experiments = field(repr=False)
    checks: Checks = field(repr=False)
    local: LocalRun | None
