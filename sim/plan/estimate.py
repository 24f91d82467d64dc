"""What either model says of a Plan: a latency, as the sum of named terms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ctaflow.sim.arrays import Quantity, larger
from ctaflow.sim.hardware.power import Power
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.plan.trace import Trace

TERMS: Mapping[str, str] = {
    "compute": "the steady state: kernels on the critical path, at the clock of an unloaded GPU",
    "lost_clock": "what the same kernels lose as power lowers the clock",
    "waiting": "tensor cores waiting for HBM or L2, or for SMs that another kernel holds",
    "ramp": "filling the pipeline ahead of its slowest stage",
    "drain": "emptying the pipeline behind its slowest stage",
    "link": "exposed communication: stores, copies and collectives that nothing hides",
    "fences": "the protocol: fences, counters, visibility and polling",
    "launches": "starting kernels and copies, and the host's time where it counts",
    "io": "bringing the input from, and the output to, where `io` puts them",
}
ABOUT_AS_SLOW = 0.95
"""Stages within this share of the slowest one's work count as its equals."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """A latency by its causes, with the trace if the simulator was asked for one."""

    rested_terms_us: Mapping[str, Quantity]
    """Every key of `TERMS`, none negative. Arrays if the analytical model was given arrays."""
    energy_uj: Quantity
    """Of the hungriest GPU."""
    throttled_us: Quantity = 0.0
    """What the limit on mean power adds to those terms."""
    trace: Trace | None = None

    @property
    def terms_us(self) -> dict[str, Quantity]:
        return {**self.rested_terms_us, "lost_clock": self.rested_terms_us["lost_clock"] + self.throttled_us}

    @property
    def latency_us(self) -> Quantity:
        return sum(self.rested_terms_us.values()) + self.throttled_us

    def under(self, power: Power, timing: Timing) -> "Estimate":
        rested_us = sum(self.rested_terms_us.values())
        return replace(self, throttled_us=power.throttled_us(timing, rested_us, self.energy_uj))

    def extended(self, shorter: "Estimate", times: int) -> "Estimate":
        """With what this run has beyond a shorter one added so many times more, and as if rested."""
        terms = {
            term: larger(time_us + times * (time_us - shorter.rested_terms_us[term]), 0.0)
            for term, time_us in self.rested_terms_us.items()
        }
        own_us, shorter_us = (sum(each.rested_terms_us.values()) for each in (self, shorter))
        # A term that shrinks with depth stops at zero, and the others give up what that adds.
        scale = (own_us + times * (own_us - shorter_us)) / sum(terms.values())
        energy_uj = self.energy_uj + times * (self.energy_uj - shorter.energy_uj)
        return Estimate({term: us * scale for term, us in terms.items()}, energy_uj, trace=self.trace)
