"""How long work takes: its cycles at the clock that power allows, beside its traffic to HBM."""

from typing import NamedTuple

from ctaflow.sim.arrays import Quantity, larger, smaller
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work


class Elapsed(NamedTuple):
    """The time that work takes on its SMs, by cause."""

    compute_us: Quantity
    lost_clock_us: Quantity
    waiting_us: Quantity

    @property
    def total_us(self) -> Quantity:
        return self.compute_us + self.lost_clock_us + self.waiting_us


def elapsed(system: System, work: Work, *, copies: Quantity = 1.0, gpu: int = 0) -> Elapsed:
    """Returns the time of `work` while `copies` of it run side by side on one GPU.

    The work's `fixed_us` and `link_us` are not included.
    """
    power, cycles = system.power, larger(work.cycles, 1.0)
    clock_ghz = power.clock_ghz(copies * power.work_nj(work) / cycles) * system.node.speed(gpu)
    clocked_us = cycles / clock_ghz / 1e3
    compute_us = smaller(cycles / power.top_clock_ghz / 1e3, clocked_us)
    hbm_us = copies * work.hbm_bytes / system.gpu.hbm_bytes_per_us
    return Elapsed(
        compute_us, clocked_us - compute_us, system.gpu.overlapped(clocked_us, hbm_us) - clocked_us
    )
