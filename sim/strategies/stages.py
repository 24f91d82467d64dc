"""Places a layer or an MLP within a group as stages, which work on different rows at the same time."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import dropwhile

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Axis
from ctaflow.sim.graph.user import UserNode
from ctaflow.sim.hardware.kernels import Tile
from ctaflow.sim.ops.tiled import Tiling
from ctaflow.sim.plan.placement import Placed, Shard
from ctaflow.sim.strategies.kernels import Tilings
from ctaflow.sim.strategies.layout import Layout
from ctaflow.sim.strategies.splitting import Load, Piece, assign, share_sms
from ctaflow.sim.strategies.units import past_residuals

_CUT_STEP = 256
"""A decoder's stages are cut at multiples of this many columns, so tiles and sums of squares stay whole."""


def place_layer(case: Case, layout: Layout, tilings: Tilings, layer: Sequence[Node]) -> list[Placed]:
    """Places a decoder's layer on the first group, which may be a single device.

    The stages are attention with its norm and residual, the MLP up to its last linear map, and that map.
    """
    middle = past_residuals(layer)[0]
    output, down = (max(i for i in range(end) if layer[i].contracts) for end in (middle, len(layer)))
    stages = [layer[:middle], layer[middle:down], layer[down:]]
    attention: tuple[Shard, ...] = (Shard(0),)
    up = last = attention
    if layout.size > 1:
        loads = [_layer_load(case, stage, divisible=index > 0) for index, stage in enumerate(stages)]
        pieces = assign(loads, range(layout.size), case.placement[0].sms, layout.split)
        attention, up, last = map(_cut_by_columns, stages, pieces)
    return [
        Placed(tuple(layer[:output]), attention, tilings.qkv),
        Placed(tuple(layer[output:middle]), attention, tilings.output),
        Placed(tuple(stages[1]), up, tilings.up),
        Placed(tuple(stages[2]), last, tilings.down),
    ]


def _cut_by_columns(stage: Sequence[Node], pieces: Sequence[Piece]) -> tuple[Shard, ...]:
    return tuple(
        Shard(each.device, cuts=((_axis(stage), each.columns),) * (len(pieces) > 1)) for each in pieces
    )


def _axis(stage: Sequence[Node]) -> Axis:
    """Returns the axis that cuts a stage: the output of its first linear map, or of its last node."""
    return next((node for node in stage if node.contracts), stage[-1]).outputs[0].axis


def _layer_load(case: Case, stage: Sequence[Node], *, divisible: bool) -> Load:
    """Returns the Load of one stage of a decoder's layer, with its work in FLOP."""
    axis, batch = _axis(stage), case.workload.batch
    # Every shard repeats a norm that comes ahead of the linear map, but one behind it needs whole rows.
    behind = dropwhile(lambda node: not node.contracts, stage)
    divisible = (
        divisible and axis.size >= _CUT_STEP * case.devices and all(axis in node.axes for node in behind)
    )
    work = sum(batch.total(node.flop, Span(0, batch.rows)) for node in stage)
    return Load(axis.whole, work, _CUT_STEP, divisible, axis.step)


def place_chain(
    case: Case,
    layout: Layout,
    tilings: Tilings,
    stages: Sequence[tuple[Node, ...]],
    devices: Sequence[int],
    *cuts: tuple[Axis, Span],
) -> list[Placed]:
    """Places an MLP's stages on these devices, in order. `cuts` hold for all of the stages."""
    layers, own_tilings, loads = 0, [], []
    for stage in stages:
        own_tilings.append(tilings.down if layers % 2 else tilings.up)
        layers += stage[0].contracts
        loads.append(_chain_load(case, stage[0].shard(*cuts[0]) if cuts else stage[0], own_tilings[-1]))
    pieces = assign(loads, devices, case.placement[0].sms, layout.split)
    sms = _share_devices(case, layout, loads, pieces)

    placed = []
    for index, (stage, own) in enumerate(zip(stages, pieces, strict=True)):
        axis = stage[0].outputs[0].axis
        shards = []
        for device, span in own:
            count = sms.get((index, device))
            stream = f"stage {index}" if count else None
            shards.append(Shard(device, cuts=(*cuts, (axis, span)), sms=count, stream=stream))
        placed.append(Placed(stage, tuple(shards), own_tilings[index]))
    return placed


def tile_step(node: Node, tile: Tile) -> int:
    """Returns the number of a linear layer's output columns that one tile makes. A gate halves it."""
    return tile.n // len(node.outputs[0].parts)


def _chain_load(case: Case, node: Node, tiling: Tiling | None) -> Load:
    """Returns the Load of an MLP's stage. A user's kernel counts as the FLOP that its SM time could do."""
    rows, system, output = case.workload.rows, case.system, node.outputs[0]
    columns = output.cut or output.axis.whole
    if not isinstance(node, UserNode):
        step = tile_step(node, tiling.tile) if tiling else None
        return Load(columns, node.flop(Span(0, rows)), step, least_step=output.axis.step)
    width = node.kernel.tile_columns or columns.size
    tiles = ceil_div(rows, node.kernel.tile_rows) * ceil_div(columns.size, width)
    flop_per_us = system.gpu.flop_per_cycle * system.power.top_clock_ghz * 1e3
    return Load(columns, tiles * node.kernel.cta_us * flop_per_us, width, divisible=False)


def _share_devices(
    case: Case, layout: Layout, loads: Sequence[Load], pieces: Sequence[Sequence[Piece]]
) -> dict[tuple[int, int], int]:
    """Returns the SMs of the stages that run side by side on a device, by stage and device.

    A stage that has no entry takes turns with the others, on all of the device's SMs.
    """
    if not (layout.kernels and layout.pipelines_tiles) or layout.kernels.kind == "classical":
        return {}  # Only a persistent kernel of ours can be held to some of the SMs.
    if len(loads) == 2 and loads[1].divisible:
        # The first stage waits for nothing and nothing waits for the second, so turns cost no time. Each
        # stage then has whole waves, whose tiles share more of what they read.
        return {}
    works: dict[int, dict[int, float]] = defaultdict(dict)
    for index, (load, own) in enumerate(zip(loads, pieces, strict=True)):
        for piece in own:
            works[piece.device][index] = load.work * piece.columns.size / load.columns.size
    shares: dict[tuple[int, int], int] = {}
    for device, by_stage in works.items():
        if len(by_stage) > 1 and (counts := share_sms(list(by_stage.values()), case.placement[0].sms)):
            shares |= {(index, device): count for index, count in zip(by_stage, counts, strict=True)}
    return shares
