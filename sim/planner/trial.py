"""One complete setting of a case, and what each model says of it.

The blocks of a stack repeat, and so does their placement. So both models run two short stacks, and
extend what the longer adds.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from math import lcm

from ctaflow.sim import analytic, des
from ctaflow.sim.arrays import Quantity
from ctaflow.sim.case import Case
from ctaflow.sim.hardware.system import System
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.strategies import make_plan, strategy_of


class Trial:
    def __init__(self, case: Case) -> None:
        self.case = case
        depths, self._repeats = _sampled_depths(case)
        self.plans = tuple(make_plan(_with_depth(case, depth)) for depth in depths)
        """The whole plan, or those of the two short stacks."""

    @property
    def plan(self) -> Plan:
        """The longest that the models run."""
        return self.plans[-1]

    @cached_property
    def analytic(self) -> Estimate:
        return self.analyse(self.case.system, itemised=True)

    @cached_property
    def simulated(self) -> Estimate:
        return self.simulate(trace=False)

    def estimate(self, engine: Engine) -> Estimate:
        return self.simulated if engine == "des" else self.analytic

    def latency_us(self, engine: Engine) -> float:
        return float(self.estimate(engine).latency_us)

    def analyse(self, system: System, *, tokens: Quantity | None = None, itemised: bool = False) -> Estimate:
        """By the analytical model, which takes arrays."""
        timing = self.case.timing
        return self._extended(
            system, lambda plan: analytic.estimate(plan, system, timing, tokens=tokens, itemised=itemised)
        )

    def simulate(self, *, trace: bool) -> Estimate:
        system, timing = self.case.system, self.case.timing
        self.plan.check_size()
        return self._extended(
            system, lambda plan: des.simulate(plan, system, timing, trace=trace and plan is self.plan)
        )

    def _extended(self, system: System, model: Callable[[Plan], Estimate]) -> Estimate:
        *shorter, longer = map(model, self.plans)
        if not shorter:
            return longer
        return longer.extended(shorter[0], self._repeats).under(system.power, self.case.timing)

    @cached_property
    def memory_bytes(self) -> tuple[int, ...]:
        """For each device. Later blocks reuse the buffers of the first two, so only their weights add up."""
        shorter, longer = self.plans[0].held_bytes(), self.plan.held_bytes()
        sizes = zip(self.plan.memory_bytes(), shorter, longer, strict=True)
        return tuple(size + self._repeats * (more - fewer) for size, fewer, more in sizes)

    @cached_property
    def gpu_bytes(self) -> int:
        """Memory in use on the fullest GPU. Partitions share theirs."""
        used: Counter[int] = Counter()
        for device, size in zip(self.plan.devices, self.memory_bytes, strict=True):
            used[device.gpu] += size
        return max(used.values())

    @property
    def fits(self) -> bool:
        return self.gpu_bytes <= self.case.system.gpu.memory_gb * 1e9


def _sampled_depths(case: Case) -> tuple[tuple[int, ...], int]:
    """The stacks to run, and how many more times the whole has what the longer adds to the shorter."""
    blocks, lead, period = case.workload.blocks, 0, 1
    if decoder := case.workload.decoder:
        layers = list(islice(cycle(decoder.layers), blocks))
        patterns = ((lead, total - lead) for total in range(1, blocks + 1) for lead in range(total))
        lead, period = next((i, p) for i, p in patterns if layers[i : blocks - p] == layers[i + p :])
        period = lcm(period, strategy_of(case).period(case))
    shorter = lead + (blocks - lead - 1) % period + 1
    if case.as_device is not None and shorter < period:  # That device may have no layer in so few.
        shorter += period
    if 2 * shorter + period >= blocks:
        return (blocks,), 0
    return (shorter, shorter + period), (blocks - shorter) // period - 1


def _with_depth(case: Case, blocks: int) -> Case:
    if blocks == case.workload.blocks:
        return case
    return replace(case, workload=replace(case.workload, blocks=blocks))
