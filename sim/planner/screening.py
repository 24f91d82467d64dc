"""Searches a strategy's settings with the analytical model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import inf, log, prod
from typing import Any

from ctaflow.sim.case import Case
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.ops.attention import BLOCK
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import Layout, open_options, with_values

_ENUMERATE_UP_TO = 400
"""An MLP tries all settings if their number times a Plan's operations is at most this."""
_MANY_DEVICES = 16
"""On more devices than this, an MLP gets one plain descent."""
_LEADING = ("split", "first_tile")
"""These settings change what suits all others, so each of their values gets a descent of its own."""
_SIZES = {"chunk_rows": 1, "band": BLOCK}
"""These settings have many values in a natural order, each of which counts units of this many rows.

The search walks along them from its best so far.
"""
_SHORT_LINE = 5
"""If a setting has at most this many sizes, a walk tries them all.

The step is then so short that its last band is much of it, which makes the time jump from size to size.
"""
_BANDS_PER_STAGE = 1.1
"""An interleaved ring is fastest with about this many bands for each stage, which just keep it full."""
_PATIENCE = 3
"""Whole waves make the time jagged along a size, so a walk goes on past this many values that don't gain."""
_FAR_WORSE = 1.15
"""A walk also ends once the time has risen to this many times the best that it has seen."""
_OUT_OF_REACH = 1.05
"""For a decoder it also ends at this many times the best of any walk, among layouts that could replace it."""
_VALUES_PER_RUNNER_UP = 3
"""An MLP's descent also combines the best values of all settings, with one runner-up for this many tried.

A tile and its band go together, so varying one at a time can miss the best pair.
"""

Values = tuple[Any, ...]


@collection_paused()  # Plans form no cycles, and walking them takes an eighth of the time.
def screen(case: Case, progress: Callable[[int, int], None]) -> list[Trial]:
    """Returns a Trial for each layout that was tried, fastest first by the analytical model."""
    search = _Search(case, progress)
    axes, order = search.axes, range(len(search.axes))
    if search.size == 1:
        return [search.trial(_first(axes))]
    if case.workload.decoder:
        # A decoder's groups decide whether it fits in memory, so each number of them must be tried.
        for part in search.parts(axes, (*_LEADING, "groups")):
            search.descend_with_each_tile(part)
    elif search.size * len(search.trial(_first(axes)).plans[0].operations) <= _ENUMERATE_UP_TO:
        for values in product(*axes):
            search.trial(values)
    elif search.is_wide_mlp:
        search.descend(axes, order, _first(axes), crossing=False)
    else:
        # A tile that suits a poor band can trap the descent, so an MLP also tries the reverse order.
        for part, own_order in product(search.parts(axes, _LEADING), (order, order[::-1])):
            search.descend(part, own_order, _first(part), crossing=True)
    return search.ranked()


def _first(axes: Sequence[Values]) -> Values:
    return tuple(axis[0] for axis in axes)


class _Search:
    """The settings of one strategy that have been tried, and the ways to try more."""

    def __init__(self, case: Case, progress: Callable[[int, int], None]) -> None:
        options = open_options(case)
        self._case, self._progress, self.names = case, progress, list(options)
        self.axes = [tuple(values) for values in options.values()]
        self.size = prod(map(len, self.axes))
        self.is_wide_mlp = case.devices > _MANY_DEVICES and not case.workload.decoder
        self._by_values: dict[Values, Trial] = {}
        self._by_layout: dict[Layout, Trial] = {}
        self._times_us: dict[Trial, float] = {}
        self._best_us = {False: inf, True: inf}
        """The least time so far of a decoder's trials that fit: of all, and under True of deployed ones."""

    def trial(self, values: Values) -> Trial:
        """Returns the Trial of these values. Values that give the same Layout share the first one's."""
        if values not in self._by_values:
            self._progress(len(self._by_layout), self.size)
            own = self._untried(values)
            self._by_values[values] = self._by_layout.setdefault(own.layout, own)
        return self._by_values[values]

    def _untried(self, values: Values) -> Trial:
        return Trial(with_values(self._case, dict(zip(self.names, values, strict=True))))

    def time_us(self, values: Values) -> float:
        return self._time_us(self.trial(values))

    def ranked(self) -> list[Trial]:
        return sorted(self._by_layout.values(), key=self._time_us)

    def parts(self, axes: Sequence[Values], leading: Sequence[str]) -> Iterator[tuple[Values, ...]]:
        """Yields the axes once for each combination of the `leading` settings, with those held fixed."""
        named = zip(self.names, axes, strict=True)
        return product(*([(v,) for v in axis] if name in leading else [axis] for name, axis in named))

    def descend_with_each_tile(self, axes: Sequence[Values]) -> None:
        """Runs a descent for each of a decoder's tiles, as a smaller tile may pay only in narrower bands.

        Each starts from the best of the one before, and is left out if both tiles are out of reach there.
        """
        best, order = self._guess(axes), range(len(axes))
        for own in self.parts(axes, ("tile",)):
            start = tuple(value if value in axis else axis[0] for value, axis in zip(best, own, strict=True))
            if start == best or not (self._is_out_of_reach(start) and self._is_out_of_reach(best)):
                best = self.descend(own, order, start, crossing=False)

    def _guess(self, axes: Sequence[Values]) -> Values:
        """Returns each setting's first value, but for an interleaved ring the size that just fills it."""
        values, layout = list(_first(axes)), self._untried(_first(axes)).layout
        if layout.is_interleaved:
            name = next(name for name in _SIZES if name in self.names)
            size = self._case.workload.rows / (_BANDS_PER_STAGE * layout.stages * _SIZES[name])
            index = self.names.index(name)
            values[index] = min(axes[index], key=lambda each: abs(log(each / size)))
        return tuple(values)

    def _is_out_of_reach(self, values: Values) -> bool:
        return self.time_us(values) > _OUT_OF_REACH * self._best_us[self.trial(values).layout.is_deployed]

    def descend(self, axes: Sequence[Values], order: range, best: Values, *, crossing: bool) -> Values:
        """Runs a coordinate descent: it varies one setting at a time, in `order`, until no change helps.

        With `crossing`, each round also tries every combination of the settings' best few values.
        """
        rank, previous = self.time_us, None
        while best != previous:
            previous, shortlists = best, list(axes)
            for index in order:
                is_size = self.names[index] in _SIZES and len(axes[index]) > 1
                line = [
                    (*best[:index], v, *best[index + 1 :])
                    for v in (sorted(axes[index]) if is_size else axes[index])
                ]
                line = sorted(self._walk(line, line.index(best)) if is_size else line, key=rank)
                best = min(best, line[0], key=rank)
                shortlists[index] = tuple(
                    each[index] for each in line[: 1 + len(line) // _VALUES_PER_RUNNER_UP]
                )
            best = min(best, *product(*shortlists), key=rank) if crossing else best
        return best

    def _walk(self, line: Sequence[Values], start: int) -> Iterator[Values]:
        """Yields the points of a line from `start` outwards. It never stops while the time still falls."""
        yield line[start]
        least = self.time_us(line[start])
        for onward in (line[start + 1 :], line[:start][::-1]):
            misses, previous = 0, self.time_us(line[start])
            for values in onward:
                yield values
                if (time := self.time_us(values)) == previous:  # Both sizes give one layout.
                    continue
                misses = 0 if time < least else misses + 1
                is_hopeless = time > _FAR_WORSE * least or self._is_out_of_reach(values)
                if time > previous and (misses >= _PATIENCE or is_hopeless) and len(line) > _SHORT_LINE:
                    break
                least, previous = min(least, time), time

    def _time_us(self, trial: Trial) -> float:
        if trial not in self._times_us:
            # A wide MLP's plans are slow to make, as each shard sends to all. One block ranks for the rest.
            own, workload = trial, self._case.workload
            if self.is_wide_mlp and workload.blocks > 1:
                own = Trial(replace(trial.case, workload=replace(workload, blocks=1)))
            time_us = self._times_us[trial] = own.latency_us("analytic")
            for kind in {False, trial.layout.is_deployed} if workload.decoder else ():
                if time_us < self._best_us[kind] and trial.fits:
                    self._best_us[kind] = time_us
        return self._times_us[trial]
