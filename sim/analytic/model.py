"""Estimates a Plan for one case, or for arrays of cases."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache, reduce

import numpy as np

from ctaflow.sim.analytic.costs import Costs
from ctaflow.sim.analytic.period import repeated_totals
from ctaflow.sim.analytic.ring import ring_totals
from ctaflow.sim.analytic.schedule import Schedule
from ctaflow.sim.analytic.sharing import crowding
from ctaflow.sim.analytic.terms import Levels, named
from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.plan.estimate import ABOUT_AS_SLOW, TERMS, Estimate
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.plan.ring import Ring

_CASES_AT_ONCE = 2048
"""The number of cases that are worked out together, which bounds the memory that a long array takes."""
_levels = cache(Levels)


def estimate(
    plan: Plan | Ring,
    system: System,
    timing: Timing,
    *,
    tokens: Quantity | None = None,
    cached: Quantity | None = None,
    itemised: bool = True,
) -> Estimate:
    """Returns the latency by its terms. `tokens` and `cached` replace those of the workload's requests.

    Both may be arrays, as may the system's values, and all of them broadcast.

    Unless `itemised`, the whole latency counts as `compute`, and long arrays are several times as fast.
    """
    tokens = plan.samples[0].workload.tokens if tokens is None else np.asarray(tokens)[()]
    cached = plan.samples[0].workload.cached if cached is None else cached
    varied = system.arrays()
    shape = np.broadcast_shapes(*map(np.shape, (tokens, cached, *varied.values())))
    table = np.zeros((len(TERMS) + 1, math.prod(shape)))
    for start in range(0, math.prod(shape), _CASES_AT_ONCE):
        cases = slice(start, start + _CASES_AT_ONCE)
        values = {key: _part(each, shape, cases) for key, each in varied.items()}
        own = system.varied(values) if values else system
        lengths = _part(tokens, shape, cases), _part(cached, shape, cases)
        results = _terms_and_energy(plan, own, timing, *lengths, itemised, is_one_case=not shape)
        for row, result in zip(table, results, strict=True):
            row[cases] = result
    *terms_us, energy_uj = table.reshape(len(table), *shape)
    rested = Estimate(dict(zip(TERMS, terms_us, strict=True)), energy_uj)
    return rested.under(
        system, timing, plan, plan.samples[0].workload.batch._replace(tokens=tokens, cached=cached)
    )


def _part(values: Quantity, shape: tuple[int, ...], cases: slice) -> Quantity:
    """Returns the values for a slice of the flattened cases. A plain number holds for all cases."""
    return np.broadcast_to(values, shape).flat[cases] if isinstance(values, np.ndarray) else values


def _terms_and_energy(
    plan: Plan | Ring,
    system: System,
    timing: Timing,
    tokens: Quantity,
    cached: Quantity,
    itemised: bool,
    *,
    is_one_case: bool,
) -> list[Quantity]:
    """Schedules the Plan, and returns each of `TERMS` in order and then the busiest GPU's energy."""
    batch = plan.samples[0].workload.batch._replace(tokens=tokens, cached=cached)
    levels = _levels(itemised, is_one_case)

    if isinstance(plan, Ring):
        schedule = _remembered if is_one_case else _scheduled
        totals = ring_totals(
            plan, [schedule(sample, system, timing, batch, levels) for sample in plan.samples]
        )
    else:
        totals = repeated_totals(_scheduled(plan, system, timing, batch, levels))
        # How often transfers meet on a port follows from a first schedule, in which they never do.
        left_out = plan.period.repeats * plan.period.layers if plan.period else 0
        span_us = totals.end[-1] / (1 + left_out / plan.workload.blocks)
        if factors := crowding(plan, system, batch.rows, span_us):
            totals = repeated_totals(_scheduled(plan, system, timing, batch, levels, factors))

    # However launches overlap, all their traffic has to pass through their GPU's HBM.
    hbm_bytes = reduce(np.maximum, (each.hbm_bytes for each in totals.energy.values()))
    end = np.maximum(totals.end, levels(waiting=hbm_bytes / system.gpu.hbm_bytes_per_us))

    steady: Floats = levels.zero
    lead: Floats = levels.zero
    for stream, work in totals.work.items():
        # The last of the streams that are about equally busy wins, which keeps ramp and drain stable.
        busier = work[-1] >= ABOUT_AS_SLOW * steady[-1]
        start = totals.first_start.get(stream, levels.zero)
        steady, lead = np.where(busier, work, steady), np.where(busier, start, lead)
    once_us = system.launch.once_us(len(plan.samples[0].devices), timing, batch.all_tokens)
    terms = named(*np.broadcast_arrays(end + levels(launches=once_us), steady, lead))
    energies_uj = (each.within(system.power, end[-1]) for each in totals.energy.values())
    return [*terms.values(), reduce(np.maximum, energies_uj)]


def _scheduled(
    plan: Plan,
    system: System,
    timing: Timing,
    batch: Batch,
    levels: Levels,
    crowded: Mapping[str, Quantity] | None = None,
) -> Schedule:
    schedule = Schedule(Costs(plan, system, levels, batch, crowded or {}), system.launch.issue_us(timing))
    for phase in plan.phases:
        schedule.add(phase)
    return schedule


_remembered = lru_cache(maxsize=64)(_scheduled)
"""Rings that differ only in how they deal out their layers have the same samples, and so share schedules."""
