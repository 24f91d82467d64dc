"""What either model says of a Plan: a latency, as the sum of named terms."""

from collections.abc import Mapping
from dataclasses import dataclass

from ctaflow.sim.arrays import Quantity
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


@dataclass(frozen=True, eq=False)
class Estimate:
    """A latency by its causes, with the trace if the simulator was asked for one."""

    terms_us: Mapping[str, Quantity]
    """Every key of `TERMS`, none negative. Arrays if the analytical model was given arrays."""
    trace: Trace | None = None

    @property
    def latency_us(self) -> Quantity:
        return sum(self.terms_us.values())
