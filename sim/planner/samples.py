"""Chooses the few layers whose Plan stands for a deep stack.

Equal layers cost the same, so a model works through the first periods and jumps over the rest. The analytical
model takes one such sample. The simulator takes ever deeper ones until its schedule repeats, and a schedule
that never repeats runs to its end.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count, takewhile
from math import lcm
from typing import NamedTuple

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.geometry import Share
from ctaflow.sim.graph.decoder_spec import DecoderLayer, ExpertMlp
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.plan.device_share import device_share
from ctaflow.sim.plan.lowering import lower
from ctaflow.sim.plan.plan import Period, Plan
from ctaflow.sim.plan.ring import Ring
from ctaflow.sim.plan.symmetry import folded
from ctaflow.sim.strategies import Layout
from ctaflow.sim.strategies.kernels import tilings_of
from ctaflow.sim.strategies.placing import place

_GROWTH = 3
"""Each of the simulator's samples has this many times the periods of the one before."""
_WORTH_TRYING = 0.55
"""Together the growing samples have at most this share of the layers, since all may prove too shallow."""
_ANY_CHUNK = 1


class Sample(NamedTuple):
    """The part of a case that a model works through: its first `layers` layers on its first `groups` groups.

    For a Ring, `layers` is the number of layers in the Plan of each kind.
    """

    layers: int
    groups: int
    period: Period | None = None
    kinds: int = 0
    """The number of kinds of layer in a Ring, each of which gets a Plan. It is 0 for a single Plan."""

    @property
    def all_layers(self) -> int:
        return self.layers * max(self.kinds, 1)

    @property
    def repeats_in_time(self) -> bool:
        """Whether the layers that are left out run on the sample's own devices."""
        return self.period is not None and self.period.ring_layers is None


def for_analysis(case: Case, layout: Layout) -> Sample:
    """Returns the one sample from which the analytical model works out all layers."""
    whole = Sample(case.workload.blocks, layout.groups)
    needs_laps = _shares_uplinks(case, layout) and _repeats_in_time(case, layout)
    if layout.is_ring and _groups_are_alike(case) and whole.layers > 3 and not needs_laps:
        return Sample(3, 3, kinds=_stack(case.workload).kinds)
    # One layer starts the run, one period gives the pace, and the last layer hands nothing on.
    # An input that has to be sent also holds up the first layer, which then can't start the period.
    extra = 2 if case.io_in_effect == "native" else 3
    sample = _periods(case, layout, 1, extra) if _repeats_in_time(case, layout) else whole
    return sample if sample.layers < whole.layers else whole


def for_simulation(case: Case, layout: Layout, *, tries_half: bool) -> list[Sample]:
    """Returns ever deeper samples for the simulator. The last one is the whole workload.

    With `tries_half`, about half of the layers come before that, however many the other samples had.
    """
    whole, samples = Sample(case.workload.blocks, layout.groups), list[Sample]()
    for series in (_on_part_of_the_ring(case, layout), _in_time(case, layout)):
        for sample in series:
            if samples and samples[-1].period and sample.layers < samples[-1].layers:
                continue  # Fewer layers can't show that a pace has settled, where more had left a doubt.
            if sum(each.all_layers for each in (*samples, sample)) > _WORTH_TRYING * whole.layers:
                break
            samples.append(sample)
    half = _half(case, layout) if tries_half else None
    if half and samples and half.layers >= _GROWTH**0.5 * samples[-1].layers:
        samples.append(half)
    elif half and len(samples) > 1 and half.layers > samples[-1].layers:
        samples[-1] = half  # It costs little more, and is likelier to spare the whole stack.
    return [*samples, whole]


def for_trace(case: Case, layout: Layout) -> Sample:
    """Returns the fewest layers that show every device at work for a whole period."""
    whole = Sample(case.workload.blocks, layout.groups)
    layers = _periods(case, layout, 1, layout.groups if layout.is_contiguous else 1).layers
    return whole._replace(layers=layers) if 2 * layers <= whole.layers else whole


def _repeats_in_time(case: Case, layout: Layout) -> bool:
    """Whether a deeper stack only adds periods at the end, in which each device's share is the same."""
    if layout.between == "layers" and layout.split == "contiguous":
        return False  # Even on one group, each chunk passes through all layers before the next one starts.
    # One device of a ring or of a group of stages doesn't see every layer end.
    return case.as_device is None or not (layout.is_ring or layout.within == "stages")


def _in_time(case: Case, layout: Layout) -> Iterator[Sample]:
    """Yields samples on all groups. The first has just enough layers to see the same step twice."""
    # An eager host loses its lead on a ring slowly, so two laps that look alike prove nothing.
    # Bands on our kernels take more than the first lap to fall into step.
    laps = 3 if case.timing.launch == "eager" else 2 if layout.kernels else 1
    first = laps if layout.is_ring else 1
    for depth in count() if _repeats_in_time(case, layout) else ():
        yield _periods(case, layout, first * _GROWTH**depth, 3)


def _half(case: Case, layout: Layout) -> Sample | None:
    """Returns the deepest sample on all groups that has at most half of the layers, and several periods."""
    if not _repeats_in_time(case, layout):
        return None
    deeper = (_periods(case, layout, periods, 3) for periods in count(_GROWTH))
    fitting = takewhile(lambda sample: 2 * sample.layers <= case.workload.blocks, deeper)
    return max(fitting, key=lambda sample: sample.layers, default=None)


def _on_part_of_the_ring(case: Case, layout: Layout) -> Iterator[Sample]:
    """Yields samples that need not go round the whole ring, since one group is like another."""
    if not (layout.is_ring and _groups_are_alike(case)) or _shares_uplinks(case, layout):
        return
    workload, groups = case.workload, layout.groups
    bands = ceil_div(workload.rows, layout.chunk_rows or workload.rows)
    kinds, (turn, left_over) = _stack(workload).kinds, divmod(workload.blocks, groups)
    if layout.split == "contiguous":
        if kinds == 1 and turn and not left_over and case.io_in_effect == "native":
            for turns in takewhile(lambda each: each < groups, (_GROWTH**depth for depth in count(1))):
                turns += turn == 1
                yield Sample(turns * turn, turns, Period(0, turn, groups - turns, workload.blocks))
    elif bands <= layout.stages:
        # The bands are too few to fill the ring, so the last one sets the pace as it travels on.
        # Several bands hinder one another for some layers, until they have spread out. With one band for each
        # group, they also meet their own tail, which only whole laps show.
        for depth in count(1 if bands == 1 else 2) if bands != groups else ():
            yield _periods(case, layout, _GROWTH**depth, 3, travels=True)
    elif case.io_in_effect == "native":
        for narrow in takewhile(lambda each: each < groups, (2**depth + 1 for depth in count(1))):
            is_pair = narrow == 3 and _waits_only_for_tiles(case, layout)
            yield Sample(4, 2, kinds=kinds) if is_pair else Sample(2 * narrow - 1, narrow, kinds=kinds)


def _waits_only_for_tiles(case: Case, layout: Layout) -> bool:
    """Whether each device gets its input tile by tile, so that no launch waits for the previous device.

    The first layer, whose input is there from the start, then runs like any other. So a ring of two groups
    shows a typical hop, where other layouts need three.
    """
    decoder = case.workload.decoder
    ends_with_gemm = not (case.workload.has_experts or (decoder and decoder.post_norms))
    by_tiles = layout.pipelines_tiles and layout.size == 1 and ends_with_gemm
    return by_tiles and tilings_of(case, layout).fuses_layers


def _periods(case: Case, layout: Layout, periods: int, extra: int, *, travels: bool = False) -> Sample:
    """Returns a sample of the leading layers, `periods` periods and at least `extra` more layers.

    The layers that it leaves out are a whole number of periods. If the sample `travels`, each period runs on
    further groups, and so need not be a whole lap of the ring.
    """
    _, lead, step = _stack(case.workload)
    if layout.is_ring and not travels:
        step = lcm(step, layout.groups)
    # An eager host issues a lap chunk by chunk, so the layers of a short last lap get their launches sooner.
    tail = (
        case.workload.blocks % layout.groups if layout.is_ring and case.timing.launch == "eager" else 0
    ) or 1
    repeats = max((case.workload.blocks - lead - extra + 1 - tail) // step - periods, 0)
    period = Period(lead, step, repeats, layout.groups if travels else None, tail)
    return Sample(case.workload.blocks - repeats * step, layout.groups, period)


class _Stack(NamedTuple):
    """The pattern of a decoder's layers."""

    order: tuple[int, ...]
    """The kind of each layer. Kinds are numbered in the order in which they first appear."""
    lead: int
    """The number of leading layers that follow no pattern."""
    period: int
    """The number of layers after which the others repeat."""

    @property
    def kinds(self) -> int:
        return len(set(self.order))


@lru_cache(maxsize=16)
def _stack(workload: Workload) -> _Stack:
    kinds: dict[DecoderLayer, int] = {}
    order = tuple(kinds.setdefault(layer, len(kinds)) for layer in workload.decoder_layers)
    size = len(order)
    patterns = ((lead, total - lead) for total in range(1, size + 1) for lead in range(total))
    lead, period = next(((i, p) for i, p in patterns if order[i : size - p] == order[i + p :]), (0, 1))
    return _Stack(order, lead, period)


def _groups_are_alike(case: Case) -> bool:
    """Whether all devices have the same speed, and share neither a GPU nor the host's time."""
    shares = case.sms is not None or case.timing.launch == "eager"
    return not shares and case.system.node.straggler_speed == 1 and case.as_device is None


def _shares_uplinks(case: Case, layout: Layout) -> bool:
    """Whether hops between groups differ in speed and slow one another, as they do on a PCIe tree."""
    return case.system.link.topology == "pcie" and layout.groups > 1


def _ranks_keep_one_time(case: Case, layout: Layout, rows: int) -> bool:
    """Whether the ranks of each TP group keep the same time, given that their shards are equal."""
    if layout.within != "tensor" or layout.exchanges_tokens or case.io_in_effect != "native":
        return False
    # On a PCIe tree, ranks that send to one another without a collective also compete for some uplinks.
    sends_over_pcie = case.system.link.topology == "pcie" and layout.sums in ("async", "tiles")
    if _shares_uplinks(case, layout) or sends_over_pcie:
        return False
    # Under async TP, a rank that gets no rows has nothing to hide its first and last copies behind.
    has_idle_rank = layout.sums == "async" and not Share(layout.size - 1, layout.size).rows(rows).size
    return _groups_are_alike(case) and not has_idle_rank


def lowered(case: Case, layout: Layout, sample: Sample, *, folds: bool = True) -> Plan | Ring:
    """Lowers the sampled layers to a Plan or, if the sample has `kinds`, to a Ring of one Plan for each.

    With `folds`, one rank stands for its TP group where the ranks are equal. A trace needs every rank.
    """
    workload, own = case.workload, layout
    if sample.groups != layout.groups:
        devices = sample.groups * layout.size
        devices = devices if case.io_in_effect == "native" else max(devices, layout.devices)
        own = replace(layout, groups=sample.groups, devices=devices)
    case = replace(case, settings=Settings())  # Layouts that differ only in their split share their samples.
    if not sample.kinds:
        first = _with_layers(workload, workload.decoder_layers[: sample.layers], sample.layers)
        return replace(_plan(case, own, first, folds), period=sample.period)

    order, turns = _stack(workload).order, defaultdict[tuple[int, int], list[int]](list)
    for kind, home in zip(order, layout.homes(workload.blocks), strict=True):
        turns[home].append(kind)
    kinds = dict(zip(order, workload.decoder_layers, strict=True)).values()
    own = replace(own, split="interleaved") if own.split == "contiguous" else own
    plans = (_plan(case, own, _with_layers(workload, (kind,), sample.layers), folds) for kind in kinds)
    return Ring(tuple(plans), tuple(map(tuple, turns.values())), layout.groups, layout.size)


def _with_layers(workload: Workload, layers: tuple[DecoderLayer, ...], blocks: int) -> Workload:
    """Returns the workload with `blocks` blocks and, if it is a decoder, with these layers."""
    if workload.decoder is None or (layers, blocks) == (workload.decoder_layers, workload.blocks):
        return replace(workload, blocks=blocks)
    routing = workload.routing if any(isinstance(layer.mlp, ExpertMlp) for layer in layers) else "even"
    return replace(workload, decoder=replace(workload.decoder, layers=layers), blocks=blocks, routing=routing)


@lru_cache(maxsize=64)
def _plan(case: Case, layout: Layout, workload: Workload, folds: bool) -> Plan:
    """Lowers a workload. If `folds` is set and the ranks of each TP group are equal, one stands for all."""
    if layout.kernels is None and layout.chunk_rows not in (None, _ANY_CHUNK):
        # The vendor's operations are the same for every size of chunk, so all sizes share one lowering.
        plan = _plan(case, replace(layout, chunk_rows=_ANY_CHUNK), workload, folds)
        phases = (each._replace(chunk_rows=each.chunk_rows and layout.chunk_rows) for each in plan.phases)
        return replace(plan, phases=tuple(phases))
    placement = place(case, layout, workload)
    if folds and _ranks_keep_one_time(case, layout, workload.rows):
        placement = folded(placement, layout.size) or placement
    plan = lower(workload, case.first_devices(layout.devices), placement)
    return plan if case.as_device is None else device_share(plan, case.as_device)
