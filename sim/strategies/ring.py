"""Deals a decoder's layers out to devices, or to groups of them, for chunks of rows to pass through."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import dropwhile, groupby, pairwise
from typing import Literal

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.folding import FoldedQuantise, SquareSums
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Axis
from ctaflow.sim.ops.tiled import Tiling
from ctaflow.sim.plan.placement import Placed, Section, Shard, Transport
from ctaflow.sim.strategies.splitting import Load, assign
from ctaflow.sim.strategies.strategy import Options

RING_SPLITS = ("interleaved", "contiguous")
_CUT_STEP = 256
"""Columns: whole tiles, and so whole sums of squares."""
_MOST_STAGES = 4
"""Of a layer: attention, two halves of the gated projection and the down projection are about even."""

Projection = Literal["qkv", "output", "up", "down"]
PlaceLayer = Callable[[Sequence[Node], range], list[Placed]]
"""Places one layer's nodes on a group of devices."""


def layers_of(nodes: Sequence[Node]) -> list[Sequence[Node]]:
    return [nodes[start:stop] for start, stop in pairwise([0, *_past_residuals(nodes)[1::2]])]


def _past_residuals(nodes: Sequence[Node]) -> list[int]:
    """Where each ends, with the part of a folded norm that goes with it."""
    is_part = [isinstance(node, Add | SquareSums | FoldedQuantise) for node in nodes]
    return [
        end for end, (own, following) in enumerate(pairwise([*is_part, False]), 1) if own and not following
    ]


def homes_of(case: Case, layers: int, groups: int) -> list[tuple[int, int]]:
    """Each layer's lap of the ring, and its group."""
    if case.settings.split != "contiguous":
        return [divmod(index, groups) for index in range(layers)]
    # The first groups get the layers that are left over, as the last also has the logits.
    return [(0, group) for group in range(groups) for _ in range(ceil_div(layers - group, groups))]


def place_ring(
    case: Case,
    nodes: Sequence[Node],
    groups: int,
    place_layer: PlaceLayer,
    chunk_rows: int,
    transport: Transport,
) -> list[Section]:
    """Each section is one lap of the ring. Contiguous layers make just one."""
    layers, size = layers_of(nodes), case.devices // groups
    homes = homes_of(case, len(layers), groups)
    laps: list[list[Placed]] = [[] for _ in range(homes[-1][0] + 1)]
    for layer, (lap, group) in zip(layers, homes, strict=True):
        laps[lap] += place_layer(layer, range(group * size, (group + 1) * size))
    for earlier, later in pairwise(laps):
        _carry_residual(earlier, later)
    return [Section(_merged(lap), chunk_rows, transport) for lap in laps]


def _carry_residual(earlier: list[Placed], later: list[Placed]) -> None:
    """A library's kernel adds a residual as it takes the next norm, so on one device they stay together."""
    last = earlier[-1]
    if last.shards == later[0].shards and not last.tiling and len(last.nodes) > 1:
        earlier[-1] = replace(last, nodes=last.nodes[:-1])
        later.insert(0, replace(last, nodes=last.nodes[-1:]))


def _merged(placed: Sequence[Placed]) -> tuple[Placed, ...]:
    """Neighbours with the same shards as one, so that they can be fused."""
    runs = groupby(placed, lambda each: replace(each, nodes=()))
    return tuple(replace(same, nodes=tuple(n for each in run for n in each.nodes)) for same, run in runs)


def stage_groups(case: Case) -> int:
    """How many groups of devices take layers in turn: one device each, unless layers are cut into stages."""
    if case.settings.split in RING_SPLITS:
        return case.devices
    return case.devices // max(size for size in range(1, _MOST_STAGES + 1) if case.devices % size == 0)


def place_stages(
    case: Case, layer: Sequence[Node], devices: range, tiling: Callable[[Projection], Tiling | None]
) -> list[Placed]:
    """A layer on one device, or as stages on several."""
    # The stages are attention with its norm and residual, the MLP up to its last layer, and that layer.
    middle = _past_residuals(layer)[0]
    output, down = (max(i for i in range(end) if layer[i].contracts) for end in (middle, len(layer)))
    stages = [layer[:middle], layer[middle:down], layer[down:]]
    loads = [_load(case, stage, divisible=index > 0) for index, stage in enumerate(stages)]
    pieces = assign(
        loads, devices, case.placement[0].sms, "balanced" if case.settings.split == "balanced" else "layers"
    )

    attention, up, last = (
        tuple(Shard(device, cuts=((_axis(stage), span),) if len(own) > 1 else ()) for device, span in own)
        for stage, own in zip(stages, pieces, strict=True)
    )
    return [
        Placed(tuple(layer[:output]), attention, tiling("qkv")),
        Placed(tuple(layer[output:middle]), attention, tiling("output")),
        Placed(tuple(stages[1]), up, tiling("up")),
        Placed(tuple(stages[2]), last, tiling("down")),
    ]


def _axis(stage: Sequence[Node]) -> Axis:
    return next((node for node in stage if node.contracts), stage[-1]).outputs[0].axis


def _load(case: Case, stage: Sequence[Node], *, divisible: bool) -> Load:
    axis = _axis(stage)
    # A norm ahead of the layer is repeated by every shard, but one behind it needs whole rows.
    behind = dropwhile(lambda node: not node.contracts, stage)
    divisible = (
        divisible and axis.size >= _CUT_STEP * case.devices and all(axis in node.axes for node in behind)
    )
    work = sum(node.flop(Span(0, case.workload.tokens)) for node in stage)
    return Load(axis.whole, work, _CUT_STEP, divisible, axis.step)


def ring_options(case: Case, fewest_rows: int) -> Options:
    """Layers are cut into stages only where chunks of so few rows are too few to fill the ring."""
    if case.devices == 1:
        return {"split": RING_SPLITS[:1]}
    is_short = case.workload.tokens < 2 * fewest_rows * case.devices
    can_cut = any(case.devices % size == 0 for size in range(2, _MOST_STAGES + 1))
    return {"split": (*RING_SPLITS, *(("layers", "balanced") if is_short and can_cut else ()))}
