"""Quantising as a kernel of its own, where it can't be fused into the kernel before it."""

from dataclasses import dataclass, replace

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import FP8
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.elementwise import StreamingKernel
from ctaflow.sim.ops.operation import Site


@dataclass(frozen=True, kw_only=True)
class QuantiseKernel(StreamingKernel):
    pattern = required = (Quantise,)

    @property
    def math_passes(self) -> float:
        return 0.0

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        """Returns more than one pass for `fp8`, where an engine reads a whole row to find its scale."""
        work = super().work(site, rows, contention)
        passes = site.system.narrow.row_scale_passes if self.targets[0].buffer.dtype == FP8 else 1.0
        return replace(work, cycles=work.cycles * passes, hbm_bytes=work.hbm_bytes * passes)
