"""Names the terms of a latency: each is what the latency gains as one more kind of cost is counted.

So every time in this model is an array with an axis of *levels* ahead of its cases. Level 0 counts only the
first of `LEVELS`, level 1 the first two, and the last level all of them. One case has only that axis.
"""

import numpy as np

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.estimate import TERMS

LEVELS = ("compute", "lost_clock", "waiting", "link", "io", "fences", "launches")
WORK = LEVELS.index("waiting")
"""The index of the last level that counts nothing but kernels at work."""


class Levels:
    """Makes times that have a value for each level."""

    def __init__(self, itemised: bool, is_one_case: bool) -> None:
        """Unless `itemised`, there is only the last level.

        One case has no axis of cases. Each level is then a plain number, which is much faster to work with.
        """
        counted = np.tri(len(LEVELS))[0 if itemised else -1 :].T.copy()
        self._counted = dict(zip(LEVELS, counted if is_one_case else counted[..., None], strict=True))
        self.zero: Floats = 0.0 * self._counted["compute"]

    def __call__(self, **costs_us: Quantity) -> Floats:
        """Returns the sum of these costs, in which each counts from its own level on."""
        time = self.zero
        for term, time_us in costs_us.items():
            time = time + self._counted[term] * time_us
        return time

    def transfer(self, op: Operation, time_us: Quantity) -> Floats:
        """Returns a transfer's time, counted as `io` if the operation is `for_io`, and else as `link`."""
        time: Floats = self._counted["io" if op.for_io else "link"] * time_us
        return time


def ordered(time: Floats) -> Floats:
    """Returns the time with no level longer than a later one, so that no term comes out negative."""
    return np.minimum.accumulate(time[::-1])[::-1]


def named(end: Floats, steady: Floats, lead: Floats) -> dict[str, Quantity]:
    """Splits a run's `end` into terms, given its busiest stream's work (`steady`) and start (`lead`)."""
    if len(end) == 1:
        return {**dict.fromkeys(TERMS, 0.0), "compute": end[0]}
    end = ordered(end)
    steady = ordered(np.minimum(steady, end[WORK])[: WORK + 1])
    ends_us = end[WORK] - steady[WORK]
    ramp_us = np.minimum(lead[WORK], ends_us)
    terms = dict(zip(LEVELS, np.diff(end, axis=0, prepend=0), strict=True))
    terms |= zip(LEVELS[: WORK + 1], np.diff(steady, axis=0, prepend=0), strict=True)
    terms |= {"ramp": ramp_us, "drain": ends_us - ramp_us}
    return {term: np.maximum(terms[term], 0.0) for term in TERMS}
