"""One complete setting of a case, and what each model says of it. All is worked out on demand."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

from ctaflow.sim import analytic, des
from ctaflow.sim.analytic import Ring
from ctaflow.sim.arrays import Quantity, ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.hardware.system import System
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.planner import short_cuts
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.short_cuts import Repeated, ShortCut, Stack
from ctaflow.sim.strategies import make_plan

_DEEPENING_BUDGET = 120_000
"""CTAs that the simulator may spend on more layers than the fewest that it needs."""
_OVERTAKING_BUDGET = 1_000_000
"""The same, where the analytical model shows that fewer layers would be wrong."""
_CTAS_PER_LAUNCH = 8
"""A launch takes about as long to simulate as this many CTAs."""
_TARGETS_PER_CTA = 4
"""Storing a tile to this many devices takes about as long to simulate as the tile itself."""


class Trial:
    def __init__(self, case: Case) -> None:
        self.case = case
        self._plans: dict[Stack, Plan] = {}
        self._simulated: dict[Stack, Estimate] = {}

    @property
    def plan(self) -> Plan:
        """The whole plan, or that of the fewest layers which show how it uses every device."""
        return self._plan(self._shortest.stacks[-1])

    @property
    def smallest_plan(self) -> Plan:
        return self._ring.samples[0] if self._ring else self._plan(self._shortest.stacks[0])

    @property
    def is_simulated_whole(self) -> bool:
        return len(self._for_simulation.stacks) == 1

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
        model = partial(analytic.estimate, system=system, timing=timing, tokens=tokens, itemised=itemised)
        if self._ring:
            return model(self._ring)
        rested = self._shortest.estimate(lambda stack: model(self._plan(stack)))
        return rested.under(system.power, timing, self.plan.busy_gpus)

    def simulate(self, *, trace: bool, advance: Callable[[float], None] | None = None) -> Estimate:
        """`advance` gets each further part of `simulation_cost` once that is spent."""
        system, timing = self.case.system, self.case.timing

        def run(stack: Stack, trace: bool = False) -> Estimate:
            if trace or stack not in self._simulated:
                plan = self._plan(stack)
                each = self._layer_cost * stack.layers / plan.launch_count
                self._simulated[stack] = des.simulate(
                    plan, system, timing, trace=trace, launch_ended=advance and (lambda: advance(each))
                )
            return self._simulated[stack]

        self.check_size()
        traced = (self._for_simulation if self.is_simulated_whole else self._shortest).stacks[-1]
        recorded = run(traced, trace=True).trace if trace else None
        rested = self._for_simulation.estimate(run)
        return replace(rested.under(system.power, timing, self.plan.busy_gpus), trace=recorded)

    def check_size(self) -> None:
        """Refuses what is too large to simulate."""
        first, *others = map(self._plan, self._for_simulation.stacks)
        first.check_size(*others)

    @property
    def simulation_cost(self) -> float:
        """About as much work as so many CTAs."""
        return self._layer_cost * sum(stack.layers for stack in set(self._for_simulation.stacks))

    @cached_property
    def memory_bytes(self) -> tuple[int, ...]:
        """For each device. Later blocks reuse the buffers of the first two, so only their weights add up."""
        if not isinstance(pair := self._shortest, Repeated):
            return self.plan.memory_bytes()
        shorter, longer = (self._plan(stack).held_bytes() for stack in pair.stacks)
        sizes = zip(self.plan.memory_bytes(), shorter, longer, strict=True)
        return tuple(size + pair.repeats * (more - fewer) for size, fewer, more in sizes)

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

    def _plan(self, stack: Stack) -> Plan:
        if stack not in self._plans:
            self._plans[stack] = make_plan(stack.of(self.case))
        return self._plans[stack]

    @cached_property
    def _shortest(self) -> ShortCut:
        return short_cuts.repeated(self.case)

    @cached_property
    def _ring(self) -> Ring | None:
        return short_cuts.sampled_ring(self.case)

    @cached_property
    def _for_simulation(self) -> ShortCut:
        most_layers = int(_DEEPENING_BUDGET / self._layer_cost)
        if short_cuts.ring_size(self.case) == 1:
            return short_cuts.without_ring(self.case, most_layers)
        terms_us = self.analytic.rested_terms_us
        idle_share = (terms_us["ramp"] + terms_us["drain"]) / self.analytic.rested_us
        cut = short_cuts.for_simulation(self.case, idle_share, most_layers)
        if isinstance(cut, Repeated) and self._ring and len(self._ring.samples) > 1:
            analyse = cache(lambda stack: Trial(stack.of(self.case)).analytic)
            return short_cuts.past_overtaking(cut, analyse, int(_OVERTAKING_BUDGET / self._layer_cost))
        return cut

    @cached_property
    def _layer_cost(self) -> float:
        plan = self.smallest_plan
        fan_out = max((len(op.targets) for op in plan.tiled.values()), default=1)
        events = plan.ctas * ceil_div(fan_out, _TARGETS_PER_CTA) + _CTAS_PER_LAUNCH * plan.launch_count
        working = {op.device for op in plan.operations.values()}
        return float(events + sum(plan.devices[device].sms for device in working)) / plan.workload.blocks
