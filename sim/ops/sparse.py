"""Sparse attention as serving engines run a prefill: an FP8 indexer, and attention on the gathered latents.

While no query of a launch has more keys than the indexer would pick, engines skip the indexer and run dense
latent attention.
"""

from dataclasses import dataclass

from ctaflow.sim.arrays import Quantity, ceil_div, larger
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import triangle
from ctaflow.sim.graph.sparse import IndexKeys, KeyPicks, SparseAttention
from ctaflow.sim.graph.tensors import BF16, FP8, FP32
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.cublas import gemm_work
from ctaflow.sim.ops.elementwise import StreamingKernel, moving_work
from ctaflow.sim.ops.latent import LatentAttentionKernel
from ctaflow.sim.ops.narrow import energy_ratio
from ctaflow.sim.ops.operation import Kernel, Site
from ctaflow.sim.ops.sequence import either, in_turn


@dataclass(frozen=True, kw_only=True)
class IndexKeysKernel(StreamingKernel):
    pattern = required = (IndexKeys,)

    @property
    def math_passes(self) -> float:
        return 1.5


@dataclass(frozen=True, kw_only=True)
class KeyPicksKernel(Kernel):
    """Quantises the indexer's queries, writes an FP32 score for each earlier token, and selects the best."""

    pattern = required = (KeyPicks,)
    engine_kernels = 3

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        system, sms, node = site.system, site.device.sms, self.anchor(KeyPicks)
        kernel, width = system.sparse_attention, node.inputs[0].width
        dtype = FP8 if system.gpu.multiplies(FP8.itemsize) else BF16
        scores = site.batch.total(
            lambda positions: triangle(positions.stop) - triangle(positions.start), rows
        )
        tensor_cycles = 2 * scores * width / system.gpu.peak_flop_per_cycle(dtype.itemsize)
        score_bytes = scores * FP32.itemsize
        query_bytes = rows.size * width * (BF16.itemsize + dtype.itemsize) * kernel.passes
        scoring = Work(
            cycles=tensor_cycles / kernel.index_efficiency / sms,
            tensor_cycles=tensor_cycles * energy_ratio(system, dtype),
            l2_bytes=score_bytes,
            hbm_bytes=score_bytes,
        )
        selecting = Work(
            cycles=scores * kernel.select_cycles / sms, l2_bytes=score_bytes, hbm_bytes=score_bytes
        )
        picking = in_turn(
            site, moving_work(system, query_bytes, sms, contention=contention), scoring, selecting
        )
        return either(_is_sparse(site, rows, node.top_k), picking, moving_work(system, 1, sms))


@dataclass(frozen=True, kw_only=True)
class SparseAttentionKernel(LatentAttentionKernel):
    """Attends to the latents themselves, with the expansion absorbed into the queries and the output.

    Each query has keys of its own, so only its heads can fill the rows of an MMA instruction. A rank with
    fewer heads than that pads them, and gains nothing from further TP. Every query walks all `top_k` slots,
    and multiplies in BF16 whatever the type of the cache.
    """

    pattern = required = (SparseAttention,)

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        system, sms, node = site.system, site.device.sms, self.anchor(SparseAttention)
        kernel, shape, height = system.sparse_attention, node.shape, system.gpu.tensor_cores.rows
        tiles, key_width = rows.size * ceil_div(node.heads, height), shape.kv_rank + shape.rope_dim
        tile_cycles = 2 * height * node.top_k * (key_width + shape.kv_rank) / system.gpu.flop_per_cycle
        query_bytes = tiles * height * key_width * BF16.itemsize
        attending = Work(
            cycles=ceil_div(tiles, sms) * tile_cycles / kernel.efficiency,
            tensor_cycles=rows.size * node.heads / height * tile_cycles,
            scores=tiles * height * node.top_k,
            l2_bytes=tiles * node.top_k * key_width * node.dtype.itemsize,
            hbm_bytes=2 * query_bytes,
        )
        absorbing, expanding = (
            gemm_work(system, rows.size * node.heads, n, k, sms=sms, contention=contention)
            for n, k in ((shape.kv_rank, shape.plain_dim), (shape.value_dim, shape.kv_rank))
        )
        joining = moving_work(system, query_bytes * kernel.passes, sms, contention=contention)
        sparse = in_turn(site, absorbing, joining, attending, expanding)
        return either(_is_sparse(site, rows, node.top_k), sparse, super().work(site, rows, contention))


def _is_sparse(site: Site, rows: Span, top_k: int) -> Quantity:
    """Returns whether any query of the launch has more than `top_k` keys."""
    return site.batch.total(lambda positions: larger(positions.stop - top_k, 0), rows) > 0
