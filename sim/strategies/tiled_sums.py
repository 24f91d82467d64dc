"""Places TP whose sums travel tile by tile.

A sum is a launch on the stream of the GEMMs, between the one that feeds it and the one that it feeds. It
takes only a few SMs. A GEMM of several waves leaves those free, so the sum works on early rows while that
GEMM computes later ones. The next GEMM takes the other SMs as they come free, and starts on the rows that
have arrived. Each launch has all its SMs before the next gets any, so no kernel waits for an SM that its
reader holds.

That leaves the links idle during the first GEMM of a pair. So a layout with no chunks runs an MLP's two GEMMs
and its sum side by side instead, which spreads their stores over the whole run.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case, Io
from ctaflow.sim.geometry import Span, Stripe
from ctaflow.sim.graph.elementwise import PartialSums
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.ops.tiled import Tiling
from ctaflow.sim.ops.tiled_sum import MOST_OWNERS
from ctaflow.sim.plan.placement import Placed, Shard
from ctaflow.sim.strategies.kernels import Tilings
from ctaflow.sim.strategies.layout import Layout
from ctaflow.sim.strategies.options import divisors
from ctaflow.sim.strategies.splitting import SM_STEP, share_sms
from ctaflow.sim.strategies.tensor_parallel import shard_pair
from ctaflow.sim.strategies.units import pairs_of

_HEADROOM = 1.25
"""A kernel gets this many times the SMs that would just keep pace at their peak rate."""
_SPARE_SMS = 8
"""Between GPUs, a summing GEMM gets this many more SMs.

With a short K it runs far below its peak rate, so the SMs that suffice at that rate leave the link idle.
"""
_FED_BANDS, _SUMMING_BANDS = 4, 8
"""A decoder's GEMM cuts its launch into at least this many bands: if it reads a sum, and if it feeds one."""
_LEAST_FED_BAND = 4
"""In lower bands, a GEMM would lose more by loading its weights again than it gains by an early start."""


def joins_blocks(mlp: Workload, io: Io) -> bool:
    """Whether an MLP's sums take its residuals and norms, so that its blocks follow one another as layers do.

    Each block must be one pair, and `io` must let every rank have all rows between two blocks.
    """
    return mlp.depth == 2 and mlp.residual and mlp.norm == "rms" and io in ("native", "replicated")


def shard_on_tiles(case: Case, layout: Layout, tilings: Tilings, nodes: Sequence[Node]) -> list[list[Placed]]:
    """Places each pair of linear layers on the first group, followed by its sum.

    The stripes are equal, so their owners are the largest power of two of the ranks.
    """
    count, placed = min(1 << layout.size.bit_length() - 1, MOST_OWNERS), []
    if case.workload.decoder and case.sms is None:
        tilings = _in_low_bands(tilings)
    for pair in pairs_of(nodes):
        first, summing = shard_pair(layout, tilings, pair)
        if not pair.summing:
            placed.append([first])
            continue
        (layer,), tiling = pair.summing, summing.tiling
        assert tiling
        partials = PartialSums(name=f"{layer.name}.sum", inputs=layer.outputs, outputs=layer.outputs)
        owners = tuple(Shard(rank, stripe=Stripe(rank, count)) for rank in range(count))
        sums, row = (
            Placed((partials, *pair.rest), owners, tiling),
            _row_cycles(case, layer, layout.size, count),
        )
        if layout.chunk_rows:
            placed.append([first, *map(_on_sms, (summing, sums), _shared_sms(case, tiling, layer, row))])
        else:
            placed.append(_side_by_side([first, summing, sums], row, case.placement[0].sms))
    return placed


def _in_low_bands(tilings: Tilings) -> Tilings:
    """Lowers the GEMMs' bands, so that early rows of a launch cross the links while later ones are computed.

    A band's sum waits for the band's last column, and a band behind a sum waits for its last row.
    """

    def lowered(tiling: Tiling | None, bands: int, least: int) -> Tiling:
        assert tiling
        step = 2 if tiling.architecture == "blackwell" else 1  # A CTA pair takes two rows of one column.
        most = max(ceil_div(tiling.rows, bands * tiling.tile.m), least, step)
        fitting = [band for band in divisors(tiling.band) if band <= most and band % step == 0]
        return tiling._replace(band=max(fitting, default=tiling.band))

    qkv, up = (lowered(each, _FED_BANDS, _LEAST_FED_BAND) for each in (tilings.qkv, tilings.up))
    output, down = (lowered(each, _SUMMING_BANDS, 1) for each in (tilings.output, tilings.down))
    return Tilings(qkv, output, up, down)


class _RowCycles(NamedTuple):
    """What one row of the step costs a rank: in cycles of one SM for either kernel, and of its link."""

    gemm: float
    sum: float
    link: float
    """The time of either kernel's stores, or 0 if the ranks share memory."""


def _row_cycles(case: Case, layer: Node, ranks: int, owners: int) -> _RowCycles:
    system, row_bytes = case.system, layer.outputs[0].width * BF16.itemsize
    gemm = layer.flop(Span(0, 1)) / ranks / system.gpu.peak_flop_per_cycle(layer.operand_bytes)
    # An owner reads each rank's part and the residual, and writes each rank's result and the residual.
    summing = 2 * (ranks + 1) * row_bytes / owners / system.gpu.stream_bytes_per_cycle
    own, peer = case.placement[:2]
    if (route := system.link.route(own, peer, system.node.gpus)) is None:
        return _RowCycles(gemm, summing, 0.0)
    # Partitions share one link to the host, and a direct board has a link for each peer.
    links = 1 / ranks if own.partition else ranks - 1 if system.link.topology == "direct" else 1
    link_us = row_bytes * (ranks - 1) / ranks / (links * route.store_bytes_per_us)
    return _RowCycles(gemm, summing, link_us * system.power.top_clock_ghz * 1e3)


def _on_sms(placed: Placed, sms: int, stream: str | None = None) -> Placed:
    return replace(placed, shards=tuple(shard._replace(sms=sms, stream=stream) for shard in placed.shards))


def _side_by_side(stages: list[Placed], row: _RowCycles, sms: int) -> list[Placed]:
    """Gives an MLP's two GEMMs and its sum each a stream, and the SMs with which all keep the same pace.

    On a device that has too few SMs for that, they take turns.
    """
    first, second = (stage.nodes[0].flop(Span(0, 1)) for stage in stages[:2])
    if not (counts := share_sms([row.gemm * first / second, row.gemm, _HEADROOM * row.sum], sms)):
        return stages
    return [_on_sms(stage, counts[index], f"stage {index}") for index, stage in enumerate(stages)]


def _shared_sms(case: Case, tiling: Tiling, layer: Node, row: _RowCycles) -> tuple[int, int]:
    """Returns the SMs of a summing GEMM and of its sum.

    Neither takes more than the link can serve, which leaves the others to the launches behind them. If the
    GEMM would finish all its rows together, it takes every SM, and the sum follows it.
    """
    sms = case.placement[0].sms

    def at_most(most: float, cycles: float, pace: float) -> int:
        """Returns the SMs that get through `cycles` in the time `pace`, up to `most`."""
        wanted = min(cycles / pace, most) if pace else most
        return min(int(ceil_div(wanted, SM_STEP)) * SM_STEP, sms)

    rows = ceil_div(tiling.rows, tiling.tile.m)
    waves = rows * ceil_div(layer.outputs[0].width, tiling.tile.n) / sms
    headroom = _HEADROOM * (1 + 1 / waves)  # Tiles end in bursts, so there is one wave to catch up on.
    following = at_most(sms / 2, _HEADROOM * row.sum, row.link)
    if row.link:  # A stripe has a power of two of tiles, which then go in whole waves.
        following = min(1 << (following - 1).bit_length(), sms)
    beside = at_most(following, headroom * row.sum, (row.gemm + row.sum) / sms)
    gemm = at_most(sms - beside, headroom * row.gemm, 2 * row.link)
    gemm = min(gemm + _SPARE_SMS * (case.sms is None), sms - beside)
    has_early_rows = rows > tiling.band and waves > 1 and gemm >= SM_STEP
    return (gemm, beside) if has_early_rows else (sms, following)
