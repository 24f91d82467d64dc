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
_MANY_PERIODS = 24
"""From this many periods on, the last third of them gives the pace. Of fewer, the last half does."""
_FEWEST_STEPS = 3
"""The doubt comes from at least this many steps if there are so many, since two may be equal by chance."""
_UNSETTLED = 3
"""A pace that is still on its way to the steady one may end up this many times its spread so far away."""


class SimulatedRun(NamedTuple):
    """The result of simulating one Plan. `rested` is its Estimate before any throttling."""

    plan: Plan
    rested: Estimate
    layers: LayerEnds


def over_periods(run: SimulatedRun, period: Period, event_us: float, issue_us: float) -> Estimate:
    """Extends a run by the periods that its Plan leaves out, at the pace of its later periods.

    `event_us` is the cost of waiting for a CUDA event, and `issue_us` the host's time for each launch.
    """
    ends, step, last = run.layers, period.layers, run.plan.workload.blocks - 1 - period.tail
    seen = (last - period.lead) // step
    counted = max(seen // 2 if seen < _MANY_PERIODS else seen // 3, 1)
    between = ends.laps_between if period.ring_layers is None else ends.between
    pace = between(last - counted * step, last) * (1 / counted)

    first = last + 1 - max(counted * step, _FEWEST_STEPS)
    if period.ring_layers and (final_lap := run.plan.workload.blocks - period.ring_layers) > 2 * step:
        first = min(first, final_lap - 1)  # No band follows those of the final lap, which may speed them up.
    # The step out of the first layer, which starts on idle devices, counts only where there are few others.
    recent = range(max(first, period.lead + step + (seen > 2)), last + 1)
    steps_us = [ends.time_us(layer) - ends.time_us(layer - step) for layer in recent]
    if seen == 1:  # The next layer may hand nothing on, and if it still takes longer, the pace is falling.
        steps_us.append(max(ends.time_us(last + 1) - ends.time_us(last + 1 - step), *steps_us))
    # A device that runs ahead changes the pace of one more device in each period. Partitions also compete for
    # their GPU, so their pace goes on changing for as long as they drift apart.
    shares_gpu = run.plan.devices[0].partition
    if period.ring_layers is None and (seen <= len(ends.by_device[last]) or shares_gpu):
        now, before = ends.by_device[last], ends.by_device[last - step]
        steps_us += (now[device] - before[device] for device in now)
    # A host that takes longer than the GPUs for a period holds them up once it has lost its lead.
    steps_us.append(max(issue_us * run.plan.launch_count * step / run.plan.workload.blocks, *steps_us))
    # The first period starts on idle devices, so alone it is no proof of a steady pace. A ring's chunks may
    # need one more lap to fall into step.
    is_lap = period.ring_layers is None and ends.by_device[last].keys() != ends.by_device[last - 1].keys()
    is_unsettled = seen <= 1 + is_lap or shares_gpu
    doubt_us = period.repeats * (max(steps_us) - min(steps_us)) * (_UNSETTLED if is_unsettled else 1)

    if period.ring_layers is None:
        return replace(run.rested.extended(pace * period.repeats), doubt_us=doubt_us)
    # The last band travels on at this pace, while the first group works through its further laps.
    blocks, ring_layers = run.plan.workload.blocks, period.ring_layers
    simulated, laps = (ceil_div(each, ring_layers) for each in (blocks, blocks + step * period.repeats))
    lap_uj = ends.until(blocks - 1).energy_uj / simulated  # The logits are no part of a lap.
    lap = replace(ends.until(period.lead + step - 1).steady_state(), energy_uj=lap_uj)
    if simulated <= 2:  # In the laps between the first and the last, a layer may wait for one more event.
        doubt_us += max(blocks + step * period.repeats - ring_layers, 0) * event_us
    # The first band has none ahead to hinder it, so it may gain on the last one with every period. Once it
    # has caught up from behind, it slows the last band if launches overlap, and otherwise just waits for it.
    gain_us = max(ends.head_start_us(last) - ends.head_start_us(last - counted * step), 0.0) / counted
    all_bands_us = lap.rested_us + (gain_us * (seen + period.repeats) if ends.laps_overlap else 0.0)
    if laps > 1 and all_bands_us > ring_layers * pace.rested_us / step * (1 - _UNSEEN_HOPS):
        doubt_us = inf  # The bands may fill the ring, and would then wait for it.
    hops = period.repeats - (laps - simulated) * lap.rested_us / pace.rested_us
    return replace(run.rested.extended(lap * (laps - simulated), pace * hops), doubt_us=doubt_us)


class _Steps(NamedTuple):
    """The lap and the hop of one kind of layer, each with the spread of its simulated values."""

    lap: Estimate
    hop: Estimate
    lap_spread_us: float
    hop_spread_us: float


def round_the_ring(ring: Ring, runs: Sequence[SimulatedRun]) -> Estimate:
    """Times a Ring that has one layer in each turn, from one run for each kind of layer.

    Each run goes more than once round a narrower ring, which shows that kind's lap and hop.
    """
    layers = runs[0].plan.workload.blocks
    narrow = len(runs[0].plan.devices) // ring.size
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
        return end_us(ring.turns, ring.groups, doubt) - end_us([(0,)] * layers, narrow, doubt)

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
    """Measures the lap and the hop of a run on a ring of `groups` groups.

    The first group's input is there from the start, and the last layer hands nothing on. So the hop out of
    that group counts only if the run has no other, and the steps into that layer never do.

    Where laps overlap, it matters more that a group's last lap ends early, with no further band beside it.
    So the hop into the first of those last laps doesn't count.
    """
    layers = len(ends.by_device)
    last = layers - 2
    laps = [ends.laps_between(layer - groups, layer) for layer in range(groups, last + 1)]
    if ends.laps_overlap:
        typical = [layer for layer in range(1, last + 1) if layer % groups and layer != layers - groups]
    else:
        typical = [layer for layer in range(2, last + 1) if layer % groups > 1] or [1]
    hops = [ends.between(layer - 1, layer) for layer in typical[len(typical) // 2 :]]
    hop_spread_us = max(_spread_us(hops), _UNSEEN_HOPS * hops[-1].rested_us / max(groups - 2, 1))
    return _Steps(_mean(laps), _mean(hops), _spread_us(laps), hop_spread_us)


def _mean(steps: Sequence[Estimate]) -> Estimate:
    return reduce(add, steps) * (1 / len(steps))


def _spread_us(steps: Sequence[Estimate]) -> float:
    return float(max(step.rested_us for step in steps) - min(step.rested_us for step in steps))
