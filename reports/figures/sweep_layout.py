"""How a sweep's axes are laid over a figure's panels, and how their levels are labelled."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from math import prod

from ctaflow.reports.studies.findings import Contest
from ctaflow.reports.studies.study import VARIANT, Level, Point, Study, StudyAxis
from ctaflow.reports.words import shortened
from ctaflow.sim.arrays import ceil_div

MOST_PANELS = 12
_MOST_TICKS = 8
_FAR_BEHIND = 1.8
"""A strategy that always takes this many times the winner's latency is left out of the curves."""


@dataclass(frozen=True)
class Facets:
    """How a study's conditions map to a figure.

    `along` is each panel's x axis. `across`, if any, gives a panel its rows or curves. Each combination of
    the other conditions' levels gets a panel.
    """

    study: Study
    results: Mapping[Point, Contest]
    along: StudyAxis
    across: StudyAxis | None

    @property
    def outer(self) -> list[StudyAxis]:
        return [axis for axis in self.study.conditions if axis not in (self.along, self.across)]

    @property
    def panel_count(self) -> int:
        return prod(len(axis.levels) for axis in self.outer)

    @cached_property
    def contenders(self) -> list[str]:
        """The strategies that the study names or, if it names none, those that are ever near the winner."""
        near = {
            strategy
            for contest in self.results.values()
            for strategy, outcome in contest.outcomes.items()
            if self.study.names_strategies or outcome.latency_us < _FAR_BEHIND * contest.best.latency_us
        }
        return [strategy for strategy in self.study.strategies if strategy in near]

    def panels(self) -> list[dict[StudyAxis, Level]]:
        places = islice(product(*(axis.levels for axis in self.outer)), MOST_PANELS)
        return [dict(zip(self.outer, place, strict=True)) for place in places]

    def line(self, levels: Mapping[StudyAxis, Level]) -> list[Contest | None]:
        """Returns the contest at each level of the x axis, given the levels of all other conditions."""
        places = ({**levels, self.along: level} for level in self.along.levels)
        return [self.results.get(tuple(place[axis] for axis in self.study.conditions)) for place in places]


def lay_out(study: Study, results: Mapping[Point, Contest], *, crossed: bool) -> Facets:
    """Makes the longest numeric axis the x axis. If `crossed`, a second axis also goes in each panel."""
    along, *others = study.longest_first
    others.sort(key=lambda axis: (axis.name != VARIANT, -len(axis.levels)))
    return Facets(study, results, along, others[0] if crossed and others else None)


def panel_columns(panels: Sequence[object]) -> int:
    return 2 if len(panels) == 4 else 3


def ticked(count: int) -> range:
    """Returns the indices of the levels that get a tick, out of `count` levels."""
    return range(0, count, ceil_div(count, _MOST_TICKS))


def tick_label(axis: StudyAxis, index: int) -> str:
    """Returns a short label for a level, without the name of its axis."""
    level = axis.levels[index]
    if level.label.isdigit() and int(level.label) and int(level.label) % 1024 == 0:
        return f"{int(level.label) // 1024}k"
    if level.number is not None and not level.label.isdigit() and not level.label.endswith("x"):
        return f"{level.number:.4g}"
    return textwrap.fill(shortened(level.label, 36), 18)


def level_label(axis: StudyAxis, level: Level) -> str:
    """Returns a level's label with its axis's name, which a variant, a system or a model doesn't need."""
    return shortened(
        level.label if axis.name in (VARIANT, "system", "model") else f"{axis.name} = {level.label}", 48
    )


def panel_title(panel: Mapping[StudyAxis, Level]) -> str:
    return textwrap.fill(", ".join(level_label(axis, level) for axis, level in panel.items()), 40)
