"""Quantising as a kernel of its own, where the one before it can't take that on."""

from dataclasses import dataclass

from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.ops.elementwise import StreamingKernel


@dataclass(frozen=True, kw_only=True)
class QuantiseKernel(StreamingKernel):
    pattern = required = (Quantise,)

    @property
    def math_passes(self) -> float:
        return 0.0
