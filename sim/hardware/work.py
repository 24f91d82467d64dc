"""Work: what a tile or a whole kernel asks of a GPU, in the one form that both models consume."""

from dataclasses import dataclass

from ctaflow.sim.arrays import Quantity

ADDITIVE = ("tensor_cycles", "scores", "l2_bytes", "hbm_bytes")
"""The fields of `Work` that add up over its parts, whether those run side by side or in turn."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    """The resources that a tile or a kernel uses.

    Run alone, it takes `fixed_us` plus the longest of its cycles, its HBM traffic and `link_us`.
    """

    cycles: Quantity
    """The cycles from start to end, if the work never waited for HBM."""
    sms: Quantity = 1
    """The number of SMs that the work keeps busy."""
    tensor_cycles: Quantity = 0.0
    """Cycles of tensor cores at their peak, summed over the SMs."""
    scores: Quantity = 0.0
    """The number of attention scores, each of which goes through a softmax."""
    l2_bytes: Quantity = 0.0
    hbm_bytes: Quantity = 0.0
    fixed_us: Quantity = 0.0
    """Time that neither the clock nor any traffic changes. The launch is not part of it."""
    waves: Quantity = 1.0
    """The number of waves of tiles. The output leaves in one burst a wave, and the last may be a fraction."""
    link_bytes: Quantity = 0.0
    """The bytes that one rank of a collective sends."""
    link_us: Quantity = 0.0
    """How long `link_bytes` occupy the rank's port, in both directions."""
