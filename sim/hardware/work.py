"""Work: what a tile or a whole kernel asks of a GPU, in the one form that both models consume."""

from dataclasses import dataclass

from ctaflow.sim.arrays import Quantity


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    """Alone, it takes `fixed_us` and then the longest of its cycles, its HBM traffic and `link_us`."""

    cycles: Quantity
    """From start to end, if HBM never held it up."""
    sms: Quantity = 1
    """SMs that it keeps busy."""
    tensor_cycles: Quantity = 0.0
    """Cycles of tensor cores at their peak, summed over the SMs."""
    scores: Quantity = 0.0
    """Of attention, each of which goes through a softmax."""
    l2_bytes: Quantity = 0.0
    hbm_bytes: Quantity = 0.0
    fixed_us: Quantity = 0.0
    """Time that neither the clock nor any traffic changes. The launch is not part of it."""
    waves: Quantity = 1.0
    """Its output leaves in one burst for each wave. The last wave may be a fraction."""
    link_bytes: Quantity = 0.0
    """What one rank of a collective sends."""
    link_us: Quantity = 0.0
    """How long those bytes fill the rank's port, in both directions."""
