"""Walks a Plan's phases, and adds what the run as a whole costs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, takewhile

import numpy as np

from ctaflow.sim.analytic.cases import latest
from ctaflow.sim.analytic.chunks import add_chunks
from ctaflow.sim.analytic.launches import add_launches, run_launches
from ctaflow.sim.analytic.partitions import sharing
from ctaflow.sim.analytic.pipeline import add_pipeline
from ctaflow.sim.analytic.rows import row_share
from ctaflow.sim.analytic.terms import Terms
from ctaflow.sim.analytic.timeline import Stream, Timeline
from ctaflow.sim.arrays import Floats, Quantity, ceil_div, larger, smaller
from ctaflow.sim.case import Timing
from ctaflow.sim.hardware.system import System
from ctaflow.sim.operations import Copy, Tiled
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.plan import Phase, Plan

_BATCH = 2048
"""Cases that are worked out together. It bounds the memory that a long array takes."""


def estimate(plan: Plan, system: System, timing: Timing, *, tokens: Quantity | None = None) -> Estimate:
    """`tokens` replaces the workload's. It and the system's values may be arrays, which broadcast."""
    tokens = plan.workload.tokens if tokens is None else np.asarray(tokens)[()]
    varied = _arrays(system)
    shape = np.broadcast_shapes(np.shape(tokens), *(values.shape for values in varied.values()))
    if not shape:
        terms = _terms(plan, system, timing, int(tokens), ())
        return Estimate({term: float(time_us) for term, time_us in terms._asdict().items()})

    times_us = np.zeros((len(Terms._fields), math.prod(shape)))
    for start in range(0, math.prod(shape), _BATCH):
        batch = slice(start, start + _BATCH)
        values = {key: _part(each, shape, batch) for key, each in varied.items()}
        rows = times_us[:, batch]
        terms = _terms(plan, system.varied(values), timing, _part(tokens, shape, batch), rows.shape[1:])
        for row, time_us in zip(rows, terms, strict=True):
            row[:] = time_us
    return Estimate(dict(zip(Terms._fields, times_us.reshape(len(times_us), *shape), strict=True)))


def _arrays(system: System) -> dict[str, Floats]:
    """The parameters that are arrays, by key."""
    return {
        f"{section}.{name}": value
        for section, values in vars(system).items()
        for name, value in getattr(values, "__dict__", {}).items()
        if isinstance(value, np.ndarray)
    }


def _part(values: Quantity, shape: tuple[int, ...], batch: slice) -> Quantity:
    return np.broadcast_to(values, shape).flat[batch] if isinstance(values, np.ndarray) else values


def _terms(plan: Plan, system: System, timing: Timing, tokens: Quantity, shape: tuple[int, ...]) -> Terms:
    """For cases of this shape."""
    timeline = Timeline(plan, system, timing, tokens)
    early = _early_copies(plan)
    for index, phase in enumerate(plan.phases):
        if index in early:
            _run_early(timeline, index, early[index])
        _add_phase(timeline, phase)
    timeline.charge(Terms(launches=system.launch.once_us(plan)))
    energy_uj = latest([_settle(timeline, gpu, shape) for gpu in timeline.activities])
    timeline.charge(Terms(lost_clock=system.power.throttled_us(timing, timeline.terms.total_us, energy_uj)))
    # Rounding may leave a term a hair under zero.
    return Terms._make(larger(time_us, 0.0) for time_us in timeline.terms)


def _settle(timeline: Timeline, gpu: int, shape: tuple[int, ...]) -> Quantity:
    """Charges what a GPU's partitions lose to one another, and returns the GPU's energy in µJ."""
    activities = timeline.activities[gpu]
    if timeline.partitioned:
        lost_clock_us, waiting_us, cycles = sharing(timeline.system, gpu, activities, shape)
        # Slower kernels first use up the time in which they waited for the host.
        absorbed_us = smaller(timeline.host_bound_us, lost_clock_us + waiting_us)
        timeline.charge(Terms(lost_clock=lost_clock_us, waiting=waiting_us, launches=-absorbed_us))
    else:
        cycles = sum(activity.load.cycles for activity in activities)
    return timeline.system.power.energy_uj(sum(activity.load.work_nj for activity in activities), cycles)


def _add_phase(timeline: Timeline, phase: Phase) -> None:
    if phase.chunk_rows:
        add_chunks(timeline, phase.operations, phase.chunk_rows)
        return
    for tiled, run in groupby(phase.operations, lambda op: isinstance(op, Tiled)):
        if tiled:
            add_pipeline(timeline, [op for op in run if isinstance(op, Tiled)])
        else:
            add_launches(timeline, list(run))


def _run_early(timeline: Timeline, index: int, copies: Sequence[Copy]) -> None:
    """Ahead of the phase with this index. They still wait for the host to issue all that precedes them."""
    issued = timeline.issued
    ahead = ((phase, op) for phase in timeline.plan.phases[index:] for op in phase.operations)
    for phase, op in takewhile(lambda each: each[1] is not copies[0], ahead):
        chunks = ceil_div(timeline.tokens, phase.chunk_rows) if phase.chunk_rows else 1
        timeline.issued = timeline.issued + larger(chunks / row_share(op).parts, 1)
    run_launches(timeline, copies)
    timeline.issued = issued


def _early_copies(plan: Plan) -> dict[int, list[Copy]]:
    """By the phase ahead of which they are ready, those copies that the host issues in a later one."""
    early: dict[int, list[Copy]] = defaultdict(list)
    phases: dict[str, int] = {}
    stream_phases: dict[Stream, int] = {}
    for index, phase in enumerate(plan.phases):
        for op in phase.operations:
            phases[op.name] = index
            if isinstance(op, Copy):
                stream = op.device, op.stream
                awaited = [stream_phases.get(stream, -1), *(phases[name] for name in plan.after[op.name])]
                ready = max(awaited) + 1
                if ready < index and not phase.chunk_rows:
                    early[ready].append(op)
                    phases[op.name] = ready
                stream_phases[stream] = phases[op.name]
    return early
