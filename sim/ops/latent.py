"""Latent attention as serving engines run a prefill: expanded, and then by the library's attention."""

from dataclasses import dataclass

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.latent import LatentAttention, Latents
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.attention import cudnn_work
from ctaflow.sim.ops.cublas import gemm_work
from ctaflow.sim.ops.elementwise import StreamingKernel, moving_work
from ctaflow.sim.ops.narrow import quantising_launches
from ctaflow.sim.ops.operation import Kernel, Site
from ctaflow.sim.ops.sequence import in_turn


@dataclass(frozen=True, kw_only=True)
class LatentsKernel(StreamingKernel):
    """Norms the latents of the queries and of the keys, applies RoPE, and writes the KV cache."""

    pattern = required = (Latents,)
    engine_kernels = 8  # An engine copies both latents out first, and joins their parts again for the cache.

    @property
    def math_passes(self) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class LatentAttentionKernel(Kernel):
    """Expands the latents into keys and values, joins the parts of each key, and attends."""

    pattern = required = (LatentAttention,)

    @property
    def engine_launches(self) -> int:
        """An engine expands, copies two parts of the keys and one of the queries, and attends."""
        return 5 + quantising_launches(self.anchor(LatentAttention).expansion_type.operand)

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        system, sms, node = site.system, site.device.sms, self.anchor(LatentAttention)
        shape, n = node.shape, node.expansion.spans[0].size
        seen = site.batch.total(lambda positions: positions.stop, rows)
        expanding = gemm_work(
            system,
            seen,
            n,
            shape.kv_rank,
            sms=sms,
            linear=node.expansion_type,
            contention=contention,
            cold=site.cold,
        )
        # Each head's keys are put beside the part that all share, and its queries are rotated in place.
        head_values = seen * (shape.plain_dim + node.head_dim) + rows.size * 2 * shape.rope_dim
        joining = moving_work(system, node.heads * head_values * BF16.itemsize, sms, contention=contention)
        return in_turn(site, expanding, joining, cudnn_work(site, node, rows))
