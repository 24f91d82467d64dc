"""Places a chain of stages that all run at once, each storing its tiles where the next one reads them."""

from collections import defaultdict
from collections.abc import Sequence

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Axis
from ctaflow.sim.graph.user import UserNode
from ctaflow.sim.hardware.kernels import Tile, block_tiles
from ctaflow.sim.ops.tiled import Tiling
from ctaflow.sim.plan.placement import Placed, Shard
from ctaflow.sim.strategies.splitting import Load, Piece, assign, share_sms


def tiling(case: Case, *, first: bool = False) -> Tiling:
    """`first` is for the first layer of a pair."""
    settings, operands = case.settings, case.workload.graph.operand_type
    kernel = settings.kernel or "tuned"
    # A consumer that starts by K ranges polls many flags, which is dear across the host's link.
    via_host = case.sms is not None and case.system.link.between_partitions == "host"
    return Tiling(
        architecture=case.system.gpu.architecture,
        kernel=kernel,
        tile=(settings.first_tile if first else None) or settings.tile or block_tiles(operands.itemsize)[0],
        band=settings.band or 1,
        release=settings.release or "band",
        k_ranges=kernel == "tuned" and not via_host,
        rows=case.workload.tokens,
    )


def tile_step(node: Node, tile: Tile) -> int:
    """The columns of a layer's output that one tile makes."""
    return tile.n // len(node.outputs[0].parts)


def place_chain(
    case: Case, stages: Sequence[tuple[Node, ...]], devices: Sequence[int], *cuts: tuple[Axis, Span]
) -> list[Placed]:
    """The stages on these devices, within the cuts that hold for all of them."""
    layers, tilings, loads = 0, [], []
    for stage in stages:
        tilings.append(tiling(case, first=layers % 2 == 0))
        layers += stage[0].contracts
        node = stage[0].shard(*cuts[0]) if cuts else stage[0]
        loads.append(_load(case, node, tilings[-1].tile))
    pieces = assign(loads, devices, case.placement[0].sms, case.settings.split or "layers")
    sms = _share_devices(case, loads, pieces)

    placed = []
    for index, (stage, own) in enumerate(zip(stages, pieces, strict=True)):
        axis = stage[0].outputs[0].axis
        shards = []
        for device, span in own:
            count = sms.get((index, device))
            stream = f"stage {index}" if count else None
            shards.append(Shard(device, cuts=(*cuts, (axis, span)), sms=count, stream=stream))
        placed.append(Placed(stage, tuple(shards), tilings[index]))
    return placed


def _load(case: Case, node: Node, tile: Tile) -> Load:
    """Work is counted in FLOP, and a user's kernel by the FLOP that an SM could do in its time."""
    tokens, system, output = case.workload.tokens, case.system, node.outputs[0]
    columns = output.cut or output.axis.whole
    if not isinstance(node, UserNode):
        return Load(columns, node.flop(Span(0, tokens)), tile_step(node, tile), least_step=output.axis.step)
    width = node.kernel.tile_columns or columns.size
    tiles = ceil_div(tokens, node.kernel.tile_rows) * ceil_div(columns.size, width)
    flop_per_us = system.gpu.flop_per_cycle * system.power.top_clock_ghz * 1e3
    return Load(columns, tiles * node.kernel.cta_us * flop_per_us, width, divisible=False)


def _share_devices(
    case: Case, loads: Sequence[Load], pieces: Sequence[Sequence[Piece]]
) -> dict[tuple[int, int], int]:
    """SMs by stage and device, for stages that run side by side on a device. Others take turns."""
    if case.settings.kernel == "classical":
        return {}  # One tile a CTA leaves no way to hold a kernel to some of the SMs.
    if len(loads) == 2 and loads[1].divisible:
        # The first waits for nothing and nothing waits for the second, so turns cost no time. Each then
        # has whole waves, whose tiles share more of what they read.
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
