"""Models how power limits set a GPU's clock under load.

Every cycle costs energy, and a GPU runs as many cycles a second as its power pays for. It may draw more than
its limit for a while, until a reserve of energy is spent. From then on it lowers its clock and its voltage
until its mean power is the limit.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ctaflow.sim.arrays import Quantity, larger, smaller
from ctaflow.sim.hardware.parameters import parameter
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.hardware.work import Work


@dataclass(frozen=True, kw_only=True)
class Power:
    top_clock_ghz: float = parameter(
        "GHz",
        "The clock while tensor cores run and power is to spare",
        1.8,
        low=0.01,
        high=100,
        better="higher",
    )
    limit_w: float = parameter("W", "The limit on mean power", 700.0, low=1, better="higher")
    burst_ratio: float = parameter(
        "", "What a rested GPU may draw, over the power limit", 1.17, low=1, high=10
    )
    reserve_j: float = parameter(
        "J", "Energy that a GPU may draw past the power limit before it is throttled", 9.5, low=0.001
    )
    clock_exponent: float = parameter(
        "",
        "When throttled, power falls as this power of the clock, as voltage falls too",
        1.0,
        low=1,
        high=5,
    )
    spread: float = parameter(
        "",
        "The standard deviation of the throttled clocks of GPUs of one model",
        0.0,
        high=0.2,
    )
    cycle_nj: float = parameter(
        "nJ", "Energy of a cycle of the whole GPU, whatever it runs", 270.0, low=0.001
    )
    tensor_nj: float = parameter("nJ", "Energy of a cycle of one SM's tensor cores", 1.62, better="lower")
    score_pj: float = parameter(
        "pJ", "Energy of the softmax of one of attention's scores", 10.0, better="lower"
    )
    l2_byte_pj: float = parameter("pJ", "Energy of a byte between L2 and an SM", 6.0, better="lower")
    hbm_byte_pj: float = parameter("pJ", "Energy of a byte to or from HBM", 42.0, better="lower")

    @property
    def reserve_us(self) -> Quantity:
        """The throttling that a full reserve spares a GPU.

        An idle GPU takes as long to refill the reserve.
        """
        return self.reserve_j * 1e6 / self.limit_w

    def work_nj(self, work: Work) -> Quantity:
        """Returns the energy of the work's tensor cores, softmax and traffic, on top of `cycle_nj`."""
        traffic_pj = work.l2_bytes * self.l2_byte_pj + work.hbm_bytes * self.hbm_byte_pj
        return work.tensor_cycles * self.tensor_nj + (traffic_pj + work.scores * self.score_pj) / 1e3

    def clock_ghz(self, load_nj: Quantity) -> Quantity:
        """Returns the clock of a rested GPU, if its work adds `load_nj` to the energy of each cycle."""
        return smaller(self.top_clock_ghz, self.limit_w * self.burst_ratio / (self.cycle_nj + load_nj))

    def energy_uj(self, work_nj: Quantity, busy_cycles: Quantity) -> Quantity:
        """Returns one GPU's energy, from the `work_nj` of all its work and its busy cycles."""
        return (work_nj + busy_cycles * self.cycle_nj) / 1e3

    def throttled_us(
        self, timing: Timing, rested_us: Quantity, energy_uj: Quantity, gpus: int = 1
    ) -> Quantity:
        """Returns the time that throttling adds to a run that would take `rested_us` without it.

        `energy_uj` is the energy of the GPU that draws most. At full load a GPU slows by `burst_ratio`. The
        run's `gpus` GPUs wait for one another, so the slowest of them sets the pace.
        """
        # Energy that was extended from a few layers on idle partitions can be more than any clock allows.
        load = smaller(energy_uj / larger(rested_us, 1e-9) / (self.limit_w * self.burst_ratio), 1.0)
        slowdown = (
            self.burst_ratio * load ** (1 / self.clock_exponent) * (1 + self.spread * _highest_of(gpus))
        )
        settled_us = rested_us * larger(slowdown - 1, 0.0)
        excess = settled_us / self.reserve_us
        if timing.duty == "rested":
            # Only a run long enough to spend the reserve by itself is slowed.
            return settled_us * (1 - 1 / larger(excess, 1.0))
        if timing.repeats is None:
            return settled_us
        # The median run is the middle one. The limit comes on between 3/4 and 5/4 of the reserve.
        return settled_us * np.clip(2 * excess * (timing.repeats + 1) / 2 - 1.5, 0.0, 1.0)


def _highest_of(count: int) -> float:
    """Returns the expected maximum of `count` standard normal draws, by Blom's formula."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
