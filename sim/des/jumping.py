"""Jumps over the layers that a Plan or a Ring leaves out, and says how far off that may be.

The doubt is the spread among the steps that were simulated, times the number of steps that were not. The
planner simulates more layers until it is small.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf
from operator import add
from typing import NamedTuple

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.des.layer_ends import LayerEnds
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.plan import Period, Plan
from ctaflow.sim.plan.ring import Ring, Turn, last_end

_UNSEEN_HOPS = 0.06
"""Bands that enter a ring together hinder one another, so later hops differ from the first by this share."""


class SimulatedRun(NamedTuple):
    plan: Plan
    rested: Estimate
    layers: LayerEnds


def over_periods(run: SimulatedRun, period: Period) -> Estimate:
    """Continues at the pace of the run's later periods.

    Its last layer hands nothing on, and doesn't count.
    """
    ends, step, last = run.layers, period.layers, run.plan.workload.blocks - 2
    seen = (last - period.lead) // step
    counted = max(seen // 2, 1)
    pace = (ends.until(last) - ends.until(last - counted * step)) * (1 / counted)

    recent = range(max(period.lead + step, last + 1 - max(counted * step, 2)), last + 1)
    steps_us = [ends.time_us(layer) - ends.time_us(layer - step) for layer in recent]
    if period.ring_layers is None and seen <= len(ends.by_device[last]):
        # A device that runs ahead changes the pace of one more device in each period.
        now, before = ends.by_device[last], ends.by_device[last - step]
        steps_us += (now[device] - before[device] for device in now)
    doubt_us = period.repeats * (max(steps_us) - min(steps_us))

    if period.ring_layers is None:
        return replace(run.rested.extended(pace * period.repeats), doubt_us=doubt_us)
    # The last band travels on at this pace, while the first device works through its further layers.
    simulated = run.plan.workload.blocks
    layers = simulated + step * period.repeats
    laps = ceil_div(layers, period.ring_layers) - ceil_div(simulated, period.ring_layers)
    firsts = [ends.until(layer).steady_state() for layer in range(period.lead, period.lead + step)]
    lap = reduce(add, firsts) * (1 / step)
    if layers > period.ring_layers and max(
        each.rested_us for each in firsts
    ) * step > period.ring_layers * pace.rested_us * (1 - _UNSEEN_HOPS):
        doubt_us = inf  # The bands may fill the ring, and would then wait for it.
    hops = period.repeats - laps * lap.rested_us / pace.rested_us
    return replace(run.rested.extended(lap * laps, pace * hops), doubt_us=doubt_us)


class _Steps(NamedTuple):
    """The lap and the hop of one kind of layer, each with the spread of its simulated values."""

    lap: Estimate
    hop: Estimate
    lap_spread_us: float
    hop_spread_us: float


def round_the_ring(ring: Ring, runs: Sequence[SimulatedRun]) -> Estimate:
    """Times a ring with a layer in each turn, from runs that each go twice round a narrower one."""
    narrow = runs[0].plan.workload.blocks // 2
    kinds = [_steps(run.layers, narrow) for run in runs]

    def end_us(turns: Sequence[Turn], groups: int, doubt: float = 0.0) -> float:
        hop: dict[Turn, float] = {
            (k,): each.hop.rested_us + doubt * each.hop_spread_us for k, each in enumerate(kinds)
        }
        lap: dict[Turn, float] = {
            (k,): each.lap.rested_us + doubt * each.lap_spread_us for k, each in enumerate(kinds)
        }
        return float(last_end(turns, groups, hop, lap))

    def added_us(doubt: float = 0.0) -> float:
        return end_us(ring.turns, ring.groups, doubt) - end_us([(0,)] * 2 * narrow, narrow, doubt)

    works = (
        reduce(add, (kinds[kind].lap for kind in ring.kinds_on(group)))
        for group in range(min(ring.groups, len(ring.turns)))
    )
    work = max(works, key=lambda each: each.rested_us) - kinds[0].lap * 2
    hop, hops_us = kinds[0].hop, [each.hop.rested_us for each in kinds]
    waits = hop * ((added_us() - work.rested_us) / hop.rested_us)
    # A layer of another kind may hold up a band for longer or shorter than its own hop.
    doubt_us = abs(added_us(1.0) - added_us()) + max(hops_us) - min(hops_us)
    return replace(runs[0].rested.extended(work, waits), doubt_us=doubt_us)


def _steps(ends: LayerEnds, groups: int) -> _Steps:
    laps_us = [ends.time_us(groups + group) - ends.time_us(group) for group in range(groups - 1)]
    hops_us = [ends.time_us(layer) - ends.time_us(layer - 1) for layer in range(groups + 1, 2 * groups)]
    later = hops_us[len(hops_us) // 2 :]
    hop = (ends.until(2 * groups - 1) - ends.until(2 * groups - 1 - len(later))) * (1 / len(later))
    hop_spread_us = max(max(later) - min(later), _UNSEEN_HOPS * hop.rested_us / (groups - 1))
    return _Steps(ends.until(groups) - ends.until(0), hop, max(laps_us) - min(laps_us), hop_spread_us)
