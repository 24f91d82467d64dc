"""What a sweep's rows show: the winner at each place, and where one strategy takes over from another."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ctaflow.reports.studies.outcome import Outcome
from ctaflow.reports.studies.study import Level, Point, Study, StudyAxis
from ctaflow.sim.planner.intervals import Ratio
from ctaflow.sim.strategies import STRATEGIES

_SIZES = {"tokens", "dims", "model", "scope", "blocks"}
"""These columns change the amount of work, so latencies at their different levels are not compared."""
_MOST_EFFECTS = 5


@dataclass(frozen=True)
class Contest:
    """The ranking of the strategies at one place, which is a level of every axis but the strategy."""

    outcomes: Mapping[str, Outcome]
    """The outcome of each strategy that gave a result and fits in memory, fastest first."""

    @property
    def winner(self) -> str:
        return next(iter(self.outcomes))

    @property
    def runner_up(self) -> str | None:
        return next(iter(list(self.outcomes)[1:]), None)

    @property
    def best(self) -> Outcome:
        return self.outcomes[self.winner]

    @property
    def best_tiled(self) -> str | None:
        """The fastest strategy that pipelines CTAs."""
        return next((name for name in self.outcomes if STRATEGIES[name].pipelines_tiles), None)

    @property
    def lead(self) -> float | None:
        """The share of the runner-up's latency that the winner saves."""
        if self.runner_up is None:
            return None
        return 1 - self.best.latency_us / self.outcomes[self.runner_up].latency_us

    @cached_property
    def over_best(self) -> Mapping[str, Ratio]:
        """Each rival's latency over the winner's, with its interval."""
        best, *rivals = self.outcomes.values()
        ratios = (
            Ratio(each.latency_us / best.latency_us, each.uncertainty.half_width(best.uncertainty))
            for each in rivals
        )
        return dict(zip(list(self.outcomes)[1:], ratios, strict=True))

    @property
    def doubt(self) -> str:
        """The word that marks the contest in a table: "tie", "undecided", or nothing for a sure win."""
        return next((ratio.doubt for ratio in self.over_best.values() if ratio.doubt), "")


@dataclass(frozen=True, kw_only=True)
class Crossover:
    """A change of the fastest strategy between two levels of a numeric axis."""

    axis: StudyAxis
    where: Mapping[str, str]
    """The level of each other axis, by the axis's name."""
    before: str
    after: str
    """`before` is the winner at the lower level, and `after` is the winner at the higher one."""
    between: tuple[Level, Level]
    at: float | None
    """The interpolated value at which the two are equal, or None if either lacks a result at a level."""
    within_band: bool
    """Whether the winner is in doubt at both levels, so that the crossover may lie outside them."""


@dataclass(frozen=True)
class Effect:
    """How the best latency changes when an axis goes from `base` to `level`.

    `least` and `most` are the extremes of the relative change over all places on the other axes.
    """

    axis: StudyAxis
    base: Level
    level: Level
    least: float
    most: float
    own: Mapping[str, tuple[float, float]]
    """The least and the most relative change of each strategy's own latency."""

    @property
    def is_inert(self) -> bool:
        """Whether every strategy's latency stays exactly the same, at every place."""
        return not any(map(any, ((self.least, self.most), *self.own.values())))


def contests(outcomes: Mapping[Point, Outcome]) -> dict[Point, Contest]:
    """Ranks the strategies at each place. A place where no strategy ran or fitted in memory is left out."""
    places: dict[Point, dict[str, Outcome]] = defaultdict(dict)
    for point, outcome in outcomes.items():
        if outcome.status == "ok" and outcome.fits:
            places[point[:-1]][point[-1].label] = outcome
    return {
        place: Contest(dict(sorted(entrants.items(), key=lambda item: item[1].latency_us)))
        for place, entrants in places.items()
    }


def effects(study: Study, results: Mapping[Point, Contest]) -> Iterator[Effect]:
    """Yields the effects of the axes that leave the amount of work the same, such as a link's rate."""
    for axis in study.conditions:
        if any(_SIZES & level.cells.keys() for level in axis.levels):
            continue
        base, others = contrasted(axis)
        for level in others:
            lines = (places for _, places in study.lines(axis))
            pairs = [
                (results[p[base]], results[p[level]])
                for p in lines
                if p[base] in results and p[level] in results
            ]
            own: dict[str, list[float]] = defaultdict(list)
            for before, after in pairs:
                for name in before.outcomes.keys() & after.outcomes.keys():
                    own[name].append(after.outcomes[name].latency_us / before.outcomes[name].latency_us - 1)
            if best := [after.best.latency_us / before.best.latency_us - 1 for before, after in pairs]:
                spans = {name: (min(own[name]), max(own[name])) for name in study.strategies if name in own}
                yield Effect(axis, base, level, min(best), max(best), spans)


def contrasted(axis: StudyAxis) -> tuple[Level, list[Level]]:
    """Returns an axis's base level, and the levels to compare with it.

    The base is `1x`, or else the first level. A numeric or long axis is compared only at its ends.
    """
    base = next((level for level in axis.levels if level.label == "1x"), axis.levels[0])
    few = not axis.is_numeric and len(axis.levels) <= _MOST_EFFECTS
    levels = axis.levels if few else (axis.levels[0], axis.levels[-1])
    return base, [level for level in levels if level is not base]


def crossovers(study: Study, results: Mapping[Point, Contest]) -> list[Crossover]:
    """Returns the crossovers along every numeric axis, starting with the longest axis."""
    axes = (axis for axis in study.longest_first if axis.is_numeric)
    return [crossover for axis in axes for crossover in _along(axis, study, results)]


def _along(axis: StudyAxis, study: Study, results: Mapping[Point, Contest]) -> Iterator[Crossover]:
    for where, places in study.lines(axis):
        line = [(level, results[place]) for level, place in places.items() if place in results]
        for (low, below), (high, above) in pairwise(line):
            if below.winner != above.winner:
                yield Crossover(
                    axis=axis,
                    where={other.name: level.label for other, level in where.items()},
                    before=below.winner,
                    after=above.winner,
                    between=(low, high),
                    at=_meeting(low.number or 0.0, high.number or 0.0, below, above),
                    within_band=bool(below.doubt and above.doubt),
                )


def _meeting(low: float, high: float, below: Contest, above: Contest) -> float | None:
    """Interpolates the value between `low` and `high` at which the two contests' winners are equal.

    The logarithm of their latencies' ratio is taken to be linear in the logarithm of the value, or in the
    value itself if `low` is not positive.
    """
    if above.winner not in below.outcomes or below.winner not in above.outcomes:
        return None
    behind = math.log(below.outcomes[above.winner].latency_us / below.best.latency_us)
    ahead = math.log(above.outcomes[below.winner].latency_us / above.best.latency_us)
    share = behind / (behind + ahead) if behind else 0.0
    return low * math.pow(high / low, share) if low > 0 else low + (high - low) * share
