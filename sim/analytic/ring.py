"""Layers that go round a ring of groups of devices, from one schedule of three layers for each kind.

In its *turn*, a group works through all bands of its layers, which is a *lap*. A band takes a *hop* through
them. With S groups:

    end(t) = max(end(t - 1) + hop(t), end(t - S) + lap(t))
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ctaflow.sim.analytic.schedule import Schedule, Stream, Totals
from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.plan.plan import Plan

SAMPLE_LAYERS = 3
"""The second is handed its input and hands on its output, and the third keeps its output."""


class Ring(NamedTuple):
    samples: tuple[Plan, ...]
    """For each kind of layer, `SAMPLE_LAYERS` of them on the first groups."""
    turns: tuple[tuple[int, ...], ...]
    """The kinds of the layers in each turn."""
    groups: int

    @property
    def busy_gpus(self) -> int:
        return min(len(self.turns), self.groups) * len(self.samples[0].devices) // self.groups


class _Layer(NamedTuple):
    """Its devices are numbered within the group."""

    hop: Floats
    busy: dict[Stream, Floats]


def ring_totals(ring: Ring, schedules: Sequence[Schedule]) -> Totals:
    """From the schedules of its samples."""
    size = len(ring.samples[0].devices) // ring.groups
    second, third = range(size, 2 * size), range(2 * size, 3 * size)
    handing_on = [_layer(each, second, ends_turn=True) for each in schedules]
    keeping = [_layer(each, third, ends_turn=False) for each in schedules]
    hop, lap = {}, {}
    for turn in {*ring.turns, (0,)}:
        layers = [*(keeping[kind] for kind in turn[:-1]), handing_on[turn[-1]]]
        hop[turn] = sum(layer.hop for layer in layers)
        streams = {stream for layer in layers for stream in layer.busy}
        lap[turn] = reduce(np.maximum, (sum(layer.busy[each] for layer in layers) for each in streams))

    starts = list(accumulate((hop[turn] for turn in ring.turns[: ring.groups - 1]), initial=0.0))
    free: list[Quantity] = list(starts)
    end: Quantity = -np.inf
    for index, turn in enumerate(ring.turns):
        group = index % ring.groups
        end = free[group] = np.maximum(end + hop[turn], free[group] + lap[turn])
    # The embedding, the logits and io are what a sample takes beyond its own lap and hops.
    ends = np.maximum(schedules[0].end - lap[0,] - (SAMPLE_LAYERS - 1) * hop[0,], 0.0)
    ends = np.minimum.accumulate(ends[::-1])[::-1]  # No level may count more than the next.

    totals = Totals(end + ends, {}, {}, {})
    for group, start in enumerate(starts[: len(ring.turns)]):
        own = [schedules[kind] for turn in ring.turns[group :: ring.groups] for kind in turn]
        for device in second:
            stream = group * size + device - size, "main"
            totals.work[stream] = sum(each.work.get((device, "main"), 0.0) for each in own) + ends
            totals.first_start[stream] = start + 0 * ends
            totals.energy_uj[stream[0]] = sum(each.energy_uj.get(device, 0.0) for each in own)
    return totals


def _layer(schedule: Schedule, group: range, *, ends_turn: bool) -> _Layer:
    """Within a turn the next layer's launches wait behind it, so there is no slack to win back."""
    plan, zero = schedule.plan, 0 * schedule.end
    busy: dict[Stream, Floats] = defaultdict(lambda: zero)
    free: dict[Stream, Floats] = defaultdict(lambda: zero)
    ends: dict[str, Floats] = {}
    for op in (op for phase in plan.phases if phase.chunk_rows for op in phase.operations):
        if op.device in group and not op.for_io:
            launches = schedule.launches[op.name]
            streams = [(device - group.start, op.stream) for device in op.devices]
            awaited = [ends[name] for name in plan.after[op.name] + plan.producers[op.name] if name in ends]
            start = reduce(np.maximum, [*awaited, *(free[stream] for stream in streams)])
            longest = reduce(np.maximum, (time * (count > 0) for count, time, _ in launches), zero)
            ends[op.name] = start + longest
            total = sum(count * (time - ends_turn * slack) for count, time, slack in launches)
            for stream in streams:
                free[stream], busy[stream] = ends[op.name], busy[stream] + total
    return _Layer(reduce(np.maximum, ends.values(), zero), busy)
