"""Divides the stages of a chain among devices, columns among shards, and a device's SMs among its stages."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import lcm
from typing import NamedTuple

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Split
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.tensors import WIDTH_STEP, Axis
from ctaflow.sim.plan.placement import Shard

SM_STEP = 2
"""SMs are dealt out in pairs, which suits clusters."""
_CUBLAS_STEP = 64
"""Uneven shards for cuBLAS are cut at multiples of its narrowest fast tile."""


class Load(NamedTuple):
    """What `assign` needs to know about a stage to divide it among devices."""

    columns: Span
    work: float
    """The stage's work, in any unit that the whole chain shares."""
    step: int | None = None
    """Cuts fall on multiples of this many columns, where the stage is wide enough. None is for cuBLAS."""
    divisible: bool = True
    least_step: int = WIDTH_STEP
    """However narrow the stage is, cuts fall on multiples of this many columns."""


class Piece(NamedTuple):
    """The columns of a stage that one device computes."""

    device: int
    columns: Span


def assign(stages: Sequence[Load], devices: Sequence[int], sms: int, split: Split) -> list[list[Piece]]:
    """Returns the pieces of each stage. Stages go to devices in order, and no weight is held twice."""
    slots = max(sms // SM_STEP, 1)
    if split != "balanced" or len(stages) > slots * len(devices):
        shares = _whole_layers(stages, len(devices))
    else:
        shares = _by_work(stages, len(devices), slots)
    pieces = []
    for stage, share in zip(stages, shares, strict=True):
        holders = dict(share if stage.divisible else share.most_common(1))
        spans = cut(stage.columns, list(holders.values()), stage.step, stage.least_step)
        pieces.append([Piece(devices[i], span) for i, span in zip(holders, spans, strict=True) if span.size])
    return pieces


def equal_spans(columns: Span, count: int, step: int | None, least_step: int) -> list[Span]:
    """Cuts columns into `count` spans that are as equal as can be, or into fewer if the columns run out."""
    return [span for span in cut(columns, [1] * count, step, least_step) if span.size]


def equal_shards(axis: Axis, devices: Iterable[int]) -> tuple[Shard, ...]:
    """Cuts an axis into a shard for each device, or into fewer if the axis runs out."""
    ranks = list(devices)
    is_width = axis.step > axis.group
    spans = (
        equal_spans(axis.whole, len(ranks), None, axis.step) if is_width else _grouped_spans(axis, len(ranks))
    )
    return tuple(Shard(device, cuts=((axis, span),)) for device, span in zip(ranks, spans, strict=False))


def _grouped_spans(axis: Axis, count: int) -> list[Span]:
    """Cuts heads so that each shard has whole groups that share a KV head, or else part of one group.

    Shards that have parts of the same group each hold a copy of its keys and values.
    """
    groups = ceil_div(axis.size, axis.group)
    if count <= groups or axis.step == axis.group:
        return [
            Span(*(min(edge * axis.group, axis.size) for edge in span)) for span in _evenly(groups, count)
        ]
    return [
        span.shifted(group * axis.group)
        for group, shards in enumerate(_evenly(count, groups))
        for span in _evenly(axis.group, shards.size)
    ]


def _evenly(size: int, count: int) -> list[Span]:
    """Cuts `range(size)` into `count` about equal spans, and drops any that are empty."""
    edges = (ceil_div(size * index, count) for index in range(count + 1))
    return [Span(*pair) for pair in pairwise(edges) if pair[0] < pair[1]]


def cut(columns: Span, weights: Sequence[int], step: int | None, least_step: int) -> list[Span]:
    """Cuts columns in proportion to the weights. Some spans are empty if there are too few columns."""
    total = sum(weights)
    exact = step is None and all(columns.size * w % (total * least_step) == 0 for w in weights)
    step = lcm(step or _CUBLAS_STEP, least_step)
    if exact or columns.size < step * len(weights):
        step = least_step
    steps = ceil_div(columns.size, step)
    ends = (ceil_div(steps * upto, total) * step for upto in accumulate(weights, initial=0))
    edges = [min(end, columns.size) for end in ends]
    return [Span(columns.start + start, columns.start + stop) for start, stop in pairwise(edges)]


def share_sms(works: Sequence[float], sms: int) -> list[int] | None:
    """Divides a device's SMs among stages that run side by side. Returns None if it has too few."""
    if len(works) > sms // SM_STEP:
        return None
    return [count * SM_STEP for count in _apportion(works, sms // SM_STEP)]


def _apportion(works: Sequence[float], units: int) -> list[int]:
    """Gives each stage one unit, and each further unit to the stage that would otherwise end last."""
    counts = [1] * len(works)
    slowest = [(-work, index) for index, work in enumerate(works)]
    heapq.heapify(slowest)
    for _ in range(units - len(works)):
        index = slowest[0][1]
        counts[index] += 1
        heapq.heapreplace(slowest, (-works[index] / counts[index], index))
    return counts


def _by_work(stages: Sequence[Load], devices: int, slots: int) -> list[Counter[int]]:
    """Lays the stages along the pairs of SMs of all devices, and counts each stage's pairs on each device."""
    edges = accumulate(_apportion([stage.work for stage in stages], devices * slots), initial=0)
    return [Counter(slot // slots for slot in range(start, stop)) for start, stop in pairwise(edges)]


def _whole_layers(stages: Sequence[Load], devices: int) -> list[Counter[int]]:
    """Returns each stage's devices, such that no device holds a part of one stage beside another stage.

    With enough devices each stage gets its own. Otherwise consecutive stages share a device, so that the
    busiest device has the least work.
    """
    works = [stage.work for stage in stages]
    if len(stages) <= devices:
        counts = _apportion([stage.work * stage.divisible for stage in stages], devices)
        return [Counter(range(start, stop)) for start, stop in pairwise(accumulate(counts, initial=0))]
    loads = sorted({load for first in range(len(works)) for load in accumulate(works[first:])})
    loads = loads[bisect_left(loads, max(works)) :]
    lightest = bisect_left(loads, True, key=lambda load: _fill(works, devices, load)[-1] < devices)
    return [Counter([device]) for device in _fill(works, devices, loads[lightest])]


def _fill(works: Sequence[float], devices: int, load: float) -> list[int]:
    """Returns each stage's device. A device is full at `load`, or earlier if a later one would stay idle."""
    device, held = 0, 0.0
    homes: list[int] = []
    for index, work in enumerate(works):
        if homes and (held + work > load or len(works) - index < devices - device):
            device, held = device + 1, 0.0
        held += work
        homes.append(device)
    return homes
