"""The hardware that a study varies: its variants, and how far a parameter can worsen before it costs time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ctaflow.reports.studies.findings import Contest, contrasted
from ctaflow.reports.studies.study import Level, Point, Study, StudyAxis
from ctaflow.sim.case import Case
from ctaflow.sim.inputs import typed
from ctaflow.sim.inputs.cells import case_from_cells

TOLERATED = 0.05
_FEWEST_LEVELS = 4
"""An axis needs this many levels to show where a parameter starts to cost time."""


@dataclass(frozen=True)
class Tolerance:
    """How far one hardware parameter can worsen, with the other axes fixed at the levels `where`."""

    axis: StudyAxis
    where: Mapping[StudyAxis, Level]
    poorest: Mapping[str, float]
    """Each strategy's worst value at which it is within `TOLERATED` of its time at the best value."""
    to_the_end: frozenset[str]
    """The strategies that tolerate the worst value studied, and so may tolerate a worse one too."""


def hardware_axes(study: Study) -> list[StudyAxis]:
    def is_hardware(axis: StudyAxis) -> bool:
        return any(name == "system" or "." in name for level in axis.levels for name in level.cells)

    return [axis for axis in study.conditions if is_hardware(axis)]


def planned_case(study: Study, place: Point, contest: Contest, strategy: str) -> Case:
    """Returns a strategy's case at one place, with the settings that the sweep chose for it."""
    settings = contest.outcomes[strategy].settings
    return case_from_cells(study.cells_at(place) | {"strategy": strategy, **settings})


def variants(study: Study, contests: Mapping[Point, Contest]) -> dict[tuple[Level, ...], Point]:
    """Maps each variant of the hardware to the last place that uses it.

    A numeric axis gives variants only for its base level and its two ends.
    """
    axes = hardware_axes(study)
    shown = {level for axis in axes for base, others in [contrasted(axis)] for level in (base, *others)}
    shown.update(level for axis in axes if not axis.is_numeric for level in axis.levels)
    positions = [study.conditions.index(axis) for axis in axes]
    return {
        tuple(place[position] for position in positions): place
        for place in contests
        if all(place[position] in shown for position in positions)
    }


def tolerances(study: Study, contests: Mapping[Point, Contest]) -> Iterator[Tolerance]:
    """Yields the tolerances along the longest axis, if it varies a parameter that has a better direction."""
    axis = next(iter(study.longest_first), None)
    if axis is None or not axis.is_numeric or len(axis.levels) < _FEWEST_LEVELS:
        return
    if axis.name not in typed.parameters() or not (better := typed.parameters()[axis.name].spec.better):
        return
    for where, line in study.lines(axis):
        places = [place for place in line.values() if place in contests][:: -1 if better == "higher" else 1]
        if not places:
            continue
        limits = {name: _last_tolerated(name, places, contests) for name in contests[places[0]].outcomes}
        poorest = {
            name: planned_case(study, at, contests[at], name).system[axis.name] for name, at in limits.items()
        }
        yield Tolerance(axis, where, poorest, frozenset(n for n, at in limits.items() if at is places[-1]))


def _last_tolerated(strategy: str, places: list[Point], contests: Mapping[Point, Contest]) -> Point:
    """Returns the last of `places` before the strategy becomes `TOLERATED` slower than at the first."""
    last, *others = places
    limit_us = (1 + TOLERATED) * contests[last].outcomes[strategy].latency_us
    for place in others:
        outcome = contests[place].outcomes.get(strategy)
        if outcome is None or outcome.latency_us > limit_us:
            break
        last = place
    return last
