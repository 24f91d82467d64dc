"""The kernels of linear attention by the gated delta rule."""

from collections.abc import Hashable
from dataclasses import dataclass

from ctaflow.sim.arrays import Quantity, ceil_div, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.graph.delta_rule import DeltaRule, ShortConvolution
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.elementwise import StreamingKernel
from ctaflow.sim.ops.operation import Kernel, Site

_CHUNK = 64
"""The tokens whose updates of the state are solved for together, on tensor cores."""
_MEASURED_STATE = 128 * 128


@dataclass(frozen=True, kw_only=True)
class ConvolutionKernel(StreamingKernel):
    pattern = required = (ShortConvolution,)

    @property
    def math_passes(self) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class DeltaRuleKernel(Kernel):
    """One CTA takes a head of a request through its chunks in order, since each needs the last one's state.

    So a lone request takes as long with 8 heads as with 64, and TP doesn't shorten it. Batches fill the SMs.
    """

    pattern = required = (DeltaRule,)

    def cost_key(self, batch: Batch, rows: Span) -> Hashable:
        return tuple((requests, positions.size) for requests, positions in batch.segments(rows))

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        node, kernel, sms = self.anchor(DeltaRule), site.system.delta_rule, site.device.sms
        requests, longest = site.batch.total(lambda positions: 1, rows), 0
        for count, positions in site.batch.segments(rows):
            longest = larger(longest, (count > 0) * ceil_div(positions.size, _CHUNK))
        chunks = site.batch.total(lambda positions: ceil_div(positions.size, _CHUNK), rows)
        ctas = node.heads * requests
        steps = larger(longest, ceil_div(ctas, sms) * chunks / requests)
        row_bytes = self.sources[0].row_bytes + self.targets[0].row_bytes
        moved_bytes = rows.size * row_bytes + 2 * requests * node.state_bytes
        return Work(
            cycles=steps * kernel.chunk_cycles * node.head_dim * node.value_dim / _MEASURED_STATE,
            sms=smaller(ctas, sms),
            tensor_cycles=node.flop(rows) / site.system.gpu.flop_per_cycle,
            l2_bytes=moved_bytes,
            hbm_bytes=moved_bytes,
            fixed_us=kernel.launch_us,
        )
