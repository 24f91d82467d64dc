"""Times a Ring from the schedules of its samples, which have three layers each.

A sample's second layer is handed its input and hands on its output, as the last layer of a turn does. Its
third keeps its output, as the other layers of a turn do. With sums by tiles, the second stands for those too.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ctaflow.sim.analytic.energy import Energy
from ctaflow.sim.analytic.schedule import Schedule, Stream, Totals
from ctaflow.sim.analytic.terms import ordered
from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.plan.ring import Ring, first_starts, last_end


class _LayerTimes(NamedTuple):
    hop: Floats
    busy: dict[Stream, Floats]
    """How long all of the layer's bands keep each stream busy. Devices are numbered within the group."""


def ring_totals(ring: Ring, schedules: Sequence[Schedule]) -> Totals:
    """Returns the totals of the whole Ring, given one schedule for each kind of layer."""
    size = ring.size
    second, third = range(size, 2 * size), range(2 * size, 3 * size)
    handing_on = [_layer_times(each, second, ends_turn=True) for each in schedules]
    # The third layer's last sum has no reader, whereas the sum of a layer within a turn has one.
    has_sums = any(op.flags_whole_rows for op in ring.samples[0].tiled.values())
    keeping = [_layer_times(each, second if has_sums else third, ends_turn=False) for each in schedules]
    hop, lap = {}, {}
    for turn in {*ring.turns, (0,)}:
        layers = [*(keeping[kind] for kind in turn[:-1]), handing_on[turn[-1]]]
        hop[turn] = sum(layer.hop for layer in layers)
        streams = {stream for layer in layers for stream in layer.busy}
        lap[turn] = reduce(np.maximum, (sum(layer.busy[each] for layer in layers) for each in streams))

    # The embedding, the logits and io are what a sample takes beyond its own lap and two hops.
    ends = ordered(np.maximum(schedules[0].end - lap[0,] - 2 * hop[0,], 0.0))

    totals = Totals(last_end(ring.turns, ring.groups, hop, lap) + ends, {}, {}, {})
    for group, start in enumerate(first_starts(ring.turns, ring.groups, hop)[: len(ring.turns)]):
        own = [schedules[kind] for kind in ring.kinds_on(group)]
        for device in second[:: ring.samples[0].fold]:
            stream = group * size + device - size, "main"
            totals.work[stream] = sum(each.work.get((device, "main"), 0.0) for each in own) + ends
            totals.first_start[stream] = start + 0 * ends
            totals.energy[stream[0]] = reduce(Energy.plus, (each.energy[device] for each in own))
    return totals


def _layer_times(schedule: Schedule, group: range, *, ends_turn: bool) -> _LayerTimes:
    """Returns the hop and the streams' busy times of the sample's layer that runs on the devices `group`.

    Slack is won back only if the layer `ends_turn`. Within a turn, the next layer's launches wait behind this
    layer's. The hop is the longer of a full band's and the last band's, which may be slower in some kernels
    and faster in others. So `ends` and `free` have a leading axis for those two.
    """
    plan, zero = schedule.plan, 0 * schedule.end
    busy: dict[Stream, Floats] = defaultdict(lambda: zero)
    free: dict[Stream, Floats] = defaultdict(lambda: zero)
    ends: dict[str, Floats] = {}
    early: Quantity = 0.0
    for op in (op for phase in plan.phases if phase.chunk_rows for op in phase.operations):
        # An operation on a share of the rows has no launches if the rows are too few to give it any.
        is_io_transfer = op.for_io and not op.nodes
        if op.device in group and not is_io_transfer and (launches := schedule.launches[op.name]):
            streams = [(device - group.start, op.stream) for device in op.devices]
            head_starts = schedule.head_starts.get(op.name, {})
            awaited = [ends[name] for name in plan.after[op.name] if name in ends]
            awaited += [
                ends[name] - head_starts.get(name, 0.0) for name in plan.producers[op.name] if name in ends
            ]
            if head_starts.keys() - ends.keys():  # This launch starts before the previous group's ends.
                early = reduce(np.minimum, head_starts.values())
            start = reduce(np.maximum, [*awaited, *(free[stream] for stream in streams)])
            *full, last = (each.time * (each.count > 0) for each in launches)
            ends[op.name] = start + np.stack([reduce(np.maximum, full, zero), last + zero])
            total = sum(each.count * (each.time - ends_turn * each.cost.slack) for each in launches)
            for stream in streams:
                free[stream], busy[stream] = ends[op.name], busy[stream] + total
    return _LayerTimes(reduce(np.maximum, ends.values(), zero[None]).max(axis=0) - early, busy)
