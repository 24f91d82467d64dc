"""Work: what a tile or a whole kernel asks of a GPU, in the one form that both models consume."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ctaflow.sim.arrays import Quantity, larger, smaller

if TYPE_CHECKING:
    from ctaflow.sim.hardware.system import System


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    """Alone, it takes `fixed_us` and then the longest of its cycles, its HBM traffic and `link_us`."""

    cycles: Quantity
    """From start to end, if HBM never held it up."""
    sms: Quantity = 1
    """SMs that it keeps busy."""
    tensor_cycles: Quantity = 0.0
    """Cycles of tensor cores at their peak, summed over the SMs."""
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


class Elapsed(NamedTuple):
    """The time that work takes on its SMs, by cause."""

    compute_us: Quantity
    lost_clock_us: Quantity
    waiting_us: Quantity

    @property
    def total_us(self) -> Quantity:
        return self.compute_us + self.lost_clock_us + self.waiting_us


def elapsed(system: System, work: Work, *, copies: Quantity = 1.0, gpu: int = 0) -> Elapsed:
    """With `copies` of the work side by side on one GPU. It leaves out `fixed_us` and `link_us`."""
    power, cycles = system.power, larger(work.cycles, 1.0)
    clock_ghz = power.clock_ghz(copies * power.work_nj(work) / cycles) * system.node.speed(gpu)
    clocked_us = cycles / clock_ghz / 1e3
    compute_us = smaller(cycles / power.top_clock_ghz / 1e3, clocked_us)
    hbm_us = copies * work.hbm_bytes / system.gpu.hbm_bytes_per_us
    return Elapsed(
        compute_us, clocked_us - compute_us, system.gpu.overlapped(clocked_us, hbm_us) - clocked_us
    )
