"""What either model says of a Plan: a latency, as the sum of named terms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ctaflow.sim.arrays import Quantity, larger
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.plan.ring import Ring
from ctaflow.sim.plan.serving import engine_launches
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
WORK_TERMS = ("compute", "lost_clock", "waiting")
ABOUT_AS_SLOW = 0.95
"""A stage with at least this share of the slowest stage's work counts as equally slow."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """A latency by its causes, with the trace if the simulator was asked for one."""

    rested_terms_us: Mapping[str, Quantity]
    """The time in each of `TERMS` before throttling. The analytical model gives arrays for arrays."""
    energy_uj: Quantity
    """The energy of the GPU that draws the most."""
    throttled_us: Quantity = 0.0
    """The time that the limit on mean power adds to the rested terms."""
    host_wait_us: Quantity = 0.0
    """The time that a serving engine's host adds to that, if it can't keep up with the launches."""
    doubt_us: float = 0.0
    """How far the rested time may be from that of a full simulation, if the simulator jumped over layers."""
    trace: Trace | None = None

    @property
    def terms_us(self) -> dict[str, Quantity]:
        """Returns terms that add up to `latency_us`, with throttling and any wait for the host in them."""
        added = {"lost_clock": self.throttled_us, "launches": self.host_wait_us}
        return {term: time_us + added.get(term, 0.0) for term, time_us in self.rested_terms_us.items()}

    @property
    def rested_us(self) -> Quantity:
        return sum(self.rested_terms_us.values())

    @property
    def latency_us(self) -> Quantity:
        return self.rested_us + self.throttled_us + self.host_wait_us

    @property
    def doubt(self) -> float:
        """The doubt as a share of the latency. Throttling lengthens both alike."""
        return float(self.doubt_us / self.rested_us)

    def under(
        self, system: System, timing: Timing, plan: Plan | Ring, batch: Batch | None = None
    ) -> "Estimate":
        """Adds what slows the run of `plan` as a whole: the limit on mean power, and a serving engine's host.

        `batch` replaces the workload's own.
        """
        throttled_us = system.power.throttled_us(timing, self.rested_us, self.energy_uj, plan.busy_gpus)
        wait_us: Quantity = 0.0
        if timing.launch == "served":
            launch, batch = system.launch, batch or plan.samples[0].workload.batch
            end_us = launch.engine_own_us(batch.all_tokens) + launch.engine_us * engine_launches(
                plan, batch.rows
            )
            wait_us = larger(end_us - self.rested_us - throttled_us, 0.0)
        return replace(self, throttled_us=throttled_us, host_wait_us=wait_us)

    def steady_state(self) -> "Estimate":
        """Returns the Estimate with only `WORK_TERMS`, the time in which the slowest stage works."""
        terms = {term: time_us * (term in WORK_TERMS) for term, time_us in self.rested_terms_us.items()}
        return Estimate(terms, self.energy_uj)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Returns the difference term by term, in which some may be negative."""
        terms = {term: us - other.rested_terms_us[term] for term, us in self.rested_terms_us.items()}
        return Estimate(terms, self.energy_uj - other.energy_uj)

    def __add__(self, other: "Estimate") -> "Estimate":
        return self - other * -1

    def __mul__(self, times: Quantity) -> "Estimate":
        terms = {term: times * time_us for term, time_us in self.rested_terms_us.items()}
        return Estimate(terms, times * self.energy_uj)

    def extended(self, work: "Estimate", *waits: "Estimate") -> "Estimate":
        """Returns the Estimate of a longer run, before any throttling.

        The busiest GPU also does `work`, and spends `waits` waiting for other GPUs, which costs no energy.
        """
        parts = (self, work, *waits)
        terms = {term: larger(sum(part.rested_terms_us[term] for part in parts), 0.0) for term in TERMS}
        # A term that shrinks with depth stops at zero, and the others give up what that adds.
        scale = sum(part.rested_us for part in parts) / sum(terms.values())
        return Estimate({term: us * scale for term, us in terms.items()}, self.energy_uj + work.energy_uj)
