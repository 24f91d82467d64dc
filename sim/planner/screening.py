"""Searches a strategy's settings with the analytical model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod
from typing import Any

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import open_options, with_values

_ENUMERATE_UP_TO = 400
"""All settings are tried if their number times a Plan's operations is at most this. Else a descent runs."""
_MANY_DEVICES = 16
"""On more devices than this, an MLP gets one plain descent."""
_LEADING = ("split", "first_tile")
"""These settings change what suits all others, so each of their values gets a descent of its own."""
_SIZES = ("band", "chunk_rows")
"""These settings have many values, in a natural order. The search walks along them from its best so far."""
_PATIENCE = 3
"""Whole waves make the time jagged along a size, so a walk goes on past this many values that don't gain."""
_FAR_WORSE = 1.15
"""A walk also ends once the time has risen to this many times the best that it has seen."""
_VALUES_PER_RUNNER_UP = 3
"""An MLP's descent also combines the best values of all settings, with one runner-up for this many tried.

A tile and its band go together, so varying one at a time can miss the best pair.
"""

Values = tuple[Any, ...]
Rank = Callable[[Values], float]


@collection_paused()  # Plans form no cycles, and walking them takes an eighth of the time.
def screen(case: Case, progress: Callable[[int, int], None]) -> list[Trial]:
    """Returns a Trial for each setting that was tried, fastest first by the analytical model."""
    options = open_options(case)
    names, axes = list(options), [tuple(values) for values in options.values()]
    size = prod(map(len, axes))
    trials: dict[Settings, Trial] = {}

    @cache
    def trial(values: Values) -> Trial:
        own = with_values(case, dict(zip(names, values, strict=True)))
        if own.settings not in trials:
            progress(len(trials), size)
            trials[own.settings] = Trial(own)
        return trials[own.settings]

    guess = trial(tuple(axis[0] for axis in axes))
    if size == 1:
        return [guess]
    is_wide_mlp = case.devices > _MANY_DEVICES and not case.workload.decoder

    @cache
    def time_us(own: Trial) -> float:
        # A wide MLP's plans are slow to make, as every shard sends to every other. One block ranks for all.
        if is_wide_mlp and case.workload.blocks > 1:
            own = Trial(replace(own.case, workload=replace(case.workload, blocks=1)))
        return own.latency_us("analytic")

    def rank(values: Values) -> float:
        return time_us(trial(values))

    if size * len(guess.plans[0].operations) <= _ENUMERATE_UP_TO:
        for values in product(*axes):
            trial(values)
    elif is_wide_mlp:
        _descend(names, axes, range(len(axes)), rank, crossing=False)
    else:
        # A decoder's groups decide whether it fits in memory, so each number of them must be tried.
        # It has few tiles, and a smaller one may pay only in narrower bands.
        leading = (*_LEADING, "groups", "tile") if case.workload.decoder else _LEADING
        for part in product(
            *([(v,) for v in axis] if n in leading else [axis] for n, axis in zip(names, axes, strict=True))
        ):
            _descend(names, part, range(len(axes)), rank, crossing=not case.workload.decoder)
            # A tile that suits a poor band can trap the descent, so an MLP also tries the reverse order.
            if not case.workload.decoder:
                _descend(names, part, range(len(axes))[::-1], rank, crossing=True)
    return sorted(trials.values(), key=time_us)


def _descend(
    names: Sequence[str], axes: Sequence[Values], order: range, rank: Rank, *, crossing: bool
) -> None:
    """Runs a coordinate descent: it varies one setting at a time, in `order`, until no change helps.

    With `crossing`, each round also tries every combination of the settings' best few values.
    """
    best, previous = tuple(axis[0] for axis in axes), None
    while best != previous:
        previous, shortlists = best, list(axes)
        for index in order:
            is_size = names[index] in _SIZES and len(axes[index]) > 1
            line = [
                (*best[:index], v, *best[index + 1 :])
                for v in (sorted(axes[index]) if is_size else axes[index])
            ]
            line = sorted(_walk(line, line.index(best), rank) if is_size else line, key=rank)
            best = min(best, line[0], key=rank)
            shortlists[index] = tuple(each[index] for each in line[: 1 + len(line) // _VALUES_PER_RUNNER_UP])
        best = min(best, *product(*shortlists), key=rank) if crossing else best


def _walk(line: Sequence[Values], start: int, rank: Rank) -> Iterator[Values]:
    """Yields the points of a line from `start` outwards. It never stops while the time still falls."""
    yield line[start]
    least = rank(line[start])
    for onward in (line[start + 1 :], line[:start][::-1]):
        misses, previous = 0, rank(line[start])
        for values in onward:
            yield values
            time = rank(values)
            misses = 0 if time < least else misses + 1
            if time >= previous and (misses >= _PATIENCE or time > _FAR_WORSE * least):
                break
            least, previous = min(least, time), time
