"""The hardware that a study varies: its variants, what binds each, and how poor a parameter may be."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ctaflow.reports.studies.findings import Contest, contrasted
from ctaflow.reports.studies.study import Axis, Level, Point, Study
from ctaflow.sim.case import Case
from ctaflow.sim.inputs import typed
from ctaflow.sim.inputs.cells import case_from_cells

TOLERATED = 0.05
_FEWEST_LEVELS = 4
"""For an axis to show where a parameter starts to hurt."""


@dataclass(frozen=True)
class Tolerance:
    """Along one parameter's axis, at one place on the others."""

    axis: Axis
    where: Mapping[Axis, Level]
    poorest: Mapping[str, float]
    """For each strategy: the poorest value at which it is within `TOLERATED` of its time at the best."""
    to_the_end: frozenset[str]
    """The strategies for which that is the axis's last value, so that a poorer one might do too."""


def hardware_axes(study: Study) -> list[Axis]:
    def is_hardware(axis: Axis) -> bool:
        return any(name == "system" or "." in name for level in axis.levels for name in level.cells)

    return [axis for axis in study.conditions if is_hardware(axis)]


def planned_case(study: Study, place: Point, contest: Contest, strategy: str) -> Case:
    """With the settings that the sweep found."""
    settings = contest.outcomes[strategy].settings
    return case_from_cells(study.cells_at(place) | {"strategy": strategy, **settings})


def variants(study: Study, contests: Mapping[Point, Contest]) -> dict[tuple[Level, ...], Point]:
    """Each variant of the hardware, with its last place. Of a numeric axis, only the base and the ends."""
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
    """Along the longest axis, if that is a parameter which can be better or worse."""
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
    last, *others = places
    limit_us = (1 + TOLERATED) * contests[last].outcomes[strategy].latency_us
    for place in others:
        outcome = contests[place].outcomes.get(strategy)
        if outcome is None or outcome.latency_us > limit_us:
            break
        last = place
    return last
