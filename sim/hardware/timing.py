"""How a run is timed."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, check_choice, store_count

Duty = Literal["rested", "looped"]
LaunchMode = Literal["queued", "eager", "served"]


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How the time is taken, which decides the clock and whether the host's launches count."""

    duty: Duty = "rested"
    repeats: int | None = None
    """For `looped`: the median of this many runs in a row, or None for the settled time."""
    launch: LaunchMode = "queued"
    launch_us: float | None = None
    """For `eager`: the host's time for each launch, or None for the system's."""

    def __post_init__(self) -> None:
        check_choice("duty", self.duty, get_args(Duty))
        check_choice("launch", self.launch, get_args(LaunchMode))
        if self.repeats is not None:
            store_count(self, "repeats", limits.MAX_REPEATS)
        if self.launch_us is not None and not (math.isfinite(self.launch_us) and self.launch_us >= 0):
            raise InputError(f"launch_us must be a time of zero or more, not {self.launch_us!r}")
