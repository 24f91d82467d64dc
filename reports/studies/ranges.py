"""Ranges on a study's axes: `{ from = 1, to = 8, step = 1 }`, or with a `factor` in place of the step."""

import math
from collections.abc import Callable, Mapping

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs import values

_KEYS = ("from", "to", "step", "factor")
_SLACK = 1e-9
"""This margin keeps the last value of a range such as 0.1 to 0.3 by 0.1, which rounding would drop."""


def is_range(table: Mapping[str, object]) -> bool:
    return any(values.fold(key) in _KEYS for key in table)


def expand(name: str, table: Mapping[str, object], read: Callable[[str, object], float]) -> list[float]:
    """Returns the values of a range, with both of its ends. `read` parses its ends and its step.

    If that gives integers, all values are rounded to integers.
    """
    given = values.known_keys("key of a range", table, _KEYS)
    if given.keys() not in ({"from", "to", "step"}, {"from", "to", "factor"}):
        raise InputError(f"the range of {name} needs from, to, and either step or factor")
    first, last = (read(f"{key} of {name}", given[key]) for key in ("from", "to"))
    if last < first:
        raise InputError(f"the range of {name} runs backwards, from {first:g} to {last:g}")
    if "step" in given:
        if (step := read(f"step of {name}", given["step"])) <= 0:
            raise InputError(f"step of {name} must be positive, not {step:g}")
        items = [first + index * step for index in _indices(name, (last - first) / step)]
    else:
        if (factor := values.number(f"factor of {name}", given["factor"])) <= 1 or first <= 0:
            raise InputError(f"the range of {name} needs a factor above 1 and a positive start")
        items = [first * factor**index for index in _indices(name, math.log(last / first, factor))]
    return list(
        dict.fromkeys(round(item) if isinstance(first, int) else float(f"{item:.12g}") for item in items)
    )


def _indices(name: str, steps: float) -> range:
    if steps >= limits.MAX_SWEEP_POINTS:
        raise LimitError(
            f"the range of {name} has more values than the limit of "
            f"{limits.MAX_SWEEP_POINTS:,} points. Take longer steps"
        )
    return range(math.floor(steps + _SLACK) + 1)
