"""The chain of causes that ends with a run's last event, and the named terms that it adds up to."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple, TypeAlias

from ctaflow.sim.plan.estimate import ABOUT_AS_SLOW, TERMS, WORK_TERMS
from ctaflow.sim.plan.plan import Plan

Busy: TypeAlias = tuple[str, float, float]
"""An operation's name, and how long some of its work takes at the top clock and at the actual clock."""
Milestone: TypeAlias = "tuple[float, str | Busy, Milestone | None]"
"""An event: its time, what the time since its cause was spent on, and the milestone of that cause.

Milestones are plain tuples, because several are made for each CTA. One that causes nothing is freed as the
run goes on.
"""

START: Milestone = (0.0, "launches", None)


def later(first: Milestone, second: Milestone) -> Milestone:
    return second if second[0] > first[0] else first


class Occupancy(NamedTuple):
    """When an operation began to work, and the total time for which its busiest SM worked."""

    first_us: float
    busy_us: float


class _Stretch(NamedTuple):
    """A piece of work on the critical path, with its time in each of `WORK_TERMS`."""

    start_us: float
    terms_us: tuple[float, float, float]


def terms_us(plan: Plan, last: Milestone, occupancy: Mapping[str, Occupancy]) -> dict[str, float]:
    """Splits the critical path that ends at `last` into named terms, which add up to the time of `last`."""
    terms = dict.fromkeys(TERMS, 0.0)
    pipelines = _pipelines(plan)
    stretches: dict[str, list[_Stretch]] = defaultdict(list)
    end_us, what, cause = last
    while cause is not None:
        start_us = cause[0]
        if isinstance(what, str):
            terms[what] += end_us - start_us
        else:
            clocked_us = min(what[2], end_us - start_us)
            compute_us = min(what[1], clocked_us)
            parts = compute_us, clocked_us - compute_us, end_us - start_us - clocked_us
            stretches[pipelines[what[0]]].append(_Stretch(start_us, parts))
        end_us, what, cause = cause

    slowest = _slowest_stages(plan, pipelines, occupancy)
    for pipeline, path in stretches.items():
        for term, time_us in _divided(path, slowest[pipeline]).items():
            terms[term] += time_us
    return {term: max(time_us, 0.0) for term, time_us in terms.items()}


def _divided(path: list[_Stretch], slowest: Occupancy) -> dict[str, float]:
    """Splits a pipeline's work on the critical path into ramp, steady state and drain.

    `path` comes latest first. It wanders between stages of similar speed, so the length of the steady state
    is taken from the slowest stage's busy time.
    """
    total_us = sum(sum(stretch.terms_us) for stretch in path)
    steady_us = min(slowest.busy_us, total_us)
    early_us = sum(min(sum(each.terms_us), max(slowest.first_us - each.start_us, 0.0)) for each in path)
    ramp_us = min(early_us, total_us - steady_us)
    terms = {**dict.fromkeys(WORK_TERMS, 0.0), "ramp": ramp_us, "drain": total_us - steady_us - ramp_us}
    position_us = 0.0
    for stretch in reversed(path):
        length_us = sum(stretch.terms_us)
        inside_us = min(position_us + length_us, ramp_us + steady_us) - max(position_us, ramp_us)
        position_us += length_us
        if inside_us > 0:
            for term, time_us in zip(WORK_TERMS, stretch.terms_us, strict=True):
                terms[term] += time_us * inside_us / length_us
    return terms


def _pipelines(plan: Plan) -> dict[str, str]:
    """Returns the name of each operation's pipeline. Operations that overlap by tiles or chunks share one."""
    names: dict[str, str] = {}
    for chunked, phases in groupby(plan.phases, lambda phase: bool(phase.chunk_rows)):
        run = list(phases)
        for phase in run:
            for op in phase.operations:
                first = run[0] if chunked else phase
                names[op.name] = first.operations[0].name if chunked or op.name in plan.tiled else op.name
    return names


def _slowest_stages(
    plan: Plan, pipelines: Mapping[str, str], occupancy: Mapping[str, Occupancy]
) -> dict[str, Occupancy]:
    """Returns the slowest stage of each pipeline. A stage is all that a pipeline runs on one stream."""
    stages: dict[tuple[str, int, str], Occupancy] = {}
    for name, (first_us, busy_us) in occupancy.items():
        op = plan.operations[name]
        key = pipelines[name], op.device, op.stream
        known = stages.get(key, Occupancy(first_us, 0.0))
        stages[key] = Occupancy(min(first_us, known.first_us), busy_us + known.busy_us)
    by_pipeline: dict[str, list[Occupancy]] = defaultdict(list)
    for (pipeline, _, _), stage in stages.items():
        by_pipeline[pipeline].append(stage)
    return {pipeline: _slowest(members) for pipeline, members in by_pipeline.items()}


def _slowest(stages: list[Occupancy]) -> Occupancy:
    """Returns the slowest stage. In a near tie it is the last to start, which keeps ramp and drain stable."""
    longest_us = max(stage.busy_us for stage in stages)
    return max(stage for stage in stages if stage.busy_us >= ABOUT_AS_SLOW * longest_us)
