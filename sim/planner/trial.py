"""One complete setting of a case, with its plan and what each model says of it."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from ctaflow.sim import analytic, des
from ctaflow.sim.case import Case
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.strategies import make_plan


class Trial:
    def __init__(self, case: Case, sample: "Trial | None" = None) -> None:
        self.case = case
        self.plan = make_plan(case)
        self._sample = sample

    @property
    def sample(self) -> "Trial":
        """The same trial on the start of its stack, or itself if the stack is no longer than that."""
        if self._sample is None and (short := shortened(self.case)) is not self.case:
            self._sample = Trial(short)
        return self._sample or self

    @cached_property
    def analytic(self) -> Estimate:
        return analytic.estimate(self.plan, self.case.system, self.case.timing)

    @cached_property
    def simulated(self) -> Estimate:
        return self.simulate(trace=False)

    def estimate(self, engine: Engine) -> Estimate:
        return self.simulated if engine == "des" else self.analytic

    def latency_us(self, engine: Engine) -> float:
        return float(self.estimate(engine).latency_us)

    def simulate(self, *, trace: bool) -> Estimate:
        """Blocks are all alike, so a long stack is simulated at its start and extended analytically."""
        if self.sample is self:
            return des.simulate(self.plan, self.case.system, self.case.timing, trace=trace)
        simulated = self.sample.simulate(trace=True) if trace else self.sample.simulated
        correction = simulated.latency_us / self.sample.analytic.latency_us
        return Estimate(
            {term: us * correction for term, us in self.analytic.terms_us.items()}, simulated.trace
        )

    @cached_property
    def gpu_bytes(self) -> int:
        """Memory in use on the fullest GPU. Partitions share theirs."""
        used: Counter[int] = Counter()
        for device, size in zip(self.plan.devices, self.plan.memory_bytes(), strict=True):
            used[device.gpu] += size
        return max(used.values())

    @property
    def fits(self) -> bool:
        return self.gpu_bytes <= self.case.system.gpu.memory_gb * 1e9


def shortened(case: Case) -> Case:
    """One block stands for a stack. With `native` io it takes two, as the last block doesn't return."""
    blocks = 2 if case.layout == "native" else 1
    if case.workload.blocks <= blocks:
        return case
    return replace(case, workload=replace(case.workload, blocks=blocks))
