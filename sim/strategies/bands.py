"""The tiles and bands with which our own kernels run a decoder's layers."""

from collections.abc import Sequence

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.attention import Attention, Rotary
from ctaflow.sim.graph.latent import LatentAttention
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import WIDTH_STEP
from ctaflow.sim.hardware.kernels import block_tiles
from ctaflow.sim.ops.attention import BLOCK, HEAD_DIMS
from ctaflow.sim.ops.tiled import Tiling
from ctaflow.sim.strategies.ring import Projection
from ctaflow.sim.strategies.strategy import Options, needs_wide_gate
from ctaflow.sim.strategies.tiled_chain import tiling

_BANDS = (4, 2, 3, 6, 8, 12, 16, 1)
_MOST_BANDS = 128


def band_rows(case: Case) -> int:
    return (case.settings.band or 1) * BLOCK


def fuses_layers(case: Case, nodes: Sequence[Node]) -> bool:
    """Only the Hopper kernels have attention and the fused epilogues. Elsewhere libraries do that work."""
    sizes = {(node.head_dim, node.value_dim) for node in nodes if isinstance(node, Attention)}
    ropes = (node.heads.rope for node in nodes if isinstance(node, Rotary))
    return (
        case.system.gpu.architecture == "hopper"
        and not any(isinstance(node, LatentAttention) for node in nodes)
        and all(keys == values and keys in HEAD_DIMS for keys, values in sizes)
        and all(len(rope.frequencies) % WIDTH_STEP == 0 for rope in ropes if rope)
    )


def band_tiling(case: Case, fused: bool, projection: Projection) -> Tiling:
    """SMs that attention's projections leave idle can only wait, as the next launches all depend on them.

    Those that the down projection leaves take the next band's tiles.
    """
    own = tiling(case, first=projection in ("qkv", "up"))
    return own._replace(
        release="band",
        k_ranges=True,
        rows=min(band_rows(case), own.rows),
        fuses_layers=fused,
        may_halve=projection in ("qkv", "output"),
    )


def unfit_for_layers(case: Case) -> str | None:
    """Why the given settings can't pipeline whole layers, if that is so."""
    settings = case.settings
    if case.workload.scope == "mlp":
        return None
    if settings.kernel not in (None, "tuned"):
        return f"whole layers need the tuned kernel, not {settings.kernel}"
    tiles = block_tiles(case.workload.graph.operand_type.itemsize)
    if odd := [tile for tile in (settings.tile, settings.first_tile) if tile not in (None, *tiles)]:
        return f"whole layers need the tile {' or '.join(map(str, tiles))}, not {odd[0]}"
    return None


def band_options(case: Case) -> Options:
    if reason := unfit_for_layers(case):
        raise InputError(reason)
    rows, settings = ceil_div(case.workload.tokens, BLOCK), case.settings
    bands = dict.fromkeys(min(band, rows) for band in _BANDS if band * _MOST_BANDS >= rows)
    wide, half = block_tiles(case.workload.graph.operand_type.itemsize)
    return {
        "kernel": ("tuned",),
        "tile": (wide, half),
        # The projections into the heads and the MLP have columns enough to fill their waves with wide tiles.
        "first_tile": (None,) if settings.tile and not needs_wide_gate(case) else (wide,),
        "band": tuple(bands) or (ceil_div(rows, _MOST_BANDS),),
    }
