"""One complete setting of a case, and what each model says of it. Everything is worked out on demand."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

from ctaflow.sim import analytic, des
from ctaflow.sim.arrays import Quantity, ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.errors import LimitError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.memory import memory_bytes
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.plan.ring import Ring
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.planner import samples
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.samples import Sample
from ctaflow.sim.strategies import layout_of

USABLE_MEMORY = 0.9
"""The share of a GPU's memory that vLLM takes by default.

The rest is for libraries, graphs and fragmentation.
"""
TOLERANCE = 0.004
"""The simulator takes more layers until its doubt is below this share of the latency."""

_FAR_FROM_SETTLED = 0.2
"""With a doubt above this share, a few more periods won't do, so the simulator goes to its deepest sample."""
_CHEAP = 6_000
"""A stack that costs no more than this many CTAs is simulated whole."""
_AFFORDABLE = 80_000
"""A chaotic schedule gets every sample that costs no more than this many CTAs, however settled it seems.

A stack that costs more is first tried with half of its layers.
"""
_CTAS_PER_LAUNCH = 8
"""A launch takes about as long to simulate as this many CTAs."""
_TARGETS_PER_CTA = 4
"""Storing a tile to this many devices takes about as long to simulate as the tile itself."""

Advance = Callable[[float], None]
"""A callback that takes the share of a simulation that has been done since its last call."""


class Trial:
    """A case with all its settings filled in, which caches its Plans and both models' Estimates."""

    def __init__(self, case: Case) -> None:
        self.case, self.layout = case, layout_of(case)
        self._simulated: dict[Sample, Estimate] = {}

    @cached_property
    def stand_in(self) -> Plan | Ring:
        """The few layers from which the analytical model works out all of them."""
        return samples.lowered(self.case, self.layout, samples.for_analysis(self.case, self.layout))

    @cached_property
    def stand_in_for_any_rows(self) -> Plan | Ring:
        """The same layers for other numbers of rows, some of which may leave a rank of async TP with none."""
        if self.layout.sums != "async":
            return self.stand_in
        return samples.lowered(
            self.case, self.layout, samples.for_analysis(self.case, self.layout), folds=False
        )

    @property
    def plans(self) -> tuple[Plan, ...]:
        """Small Plans that between them have every kind of operation that the whole Plan has."""
        return self.stand_in.samples

    @cached_property
    def analytic(self) -> Estimate:
        return self.analyse(self.case.system, itemised=True)

    def analyse(self, system: System, *, tokens: Quantity | None = None, itemised: bool = False) -> Estimate:
        """Runs the analytical model, which takes arrays of tokens and of the system's values."""
        stand_in = self.stand_in if tokens is None else self.stand_in_for_any_rows
        return analytic.estimate(stand_in, system, self.case.timing, tokens=tokens, itemised=itemised)

    def estimate(self, engine: Engine) -> Estimate:
        return self.simulate() if engine == "des" else self.analytic

    def latency_us(self, engine: Engine) -> float:
        return float(self.estimate(engine).latency_us)

    def probe(self, advance: Advance | None = None) -> Estimate:
        """Simulates only the first sample, which is enough to choose between settings."""
        return self._simulate(self._samples[0], advance)

    def simulate(self) -> Estimate:
        """Simulates ever more layers until the schedule repeats, or until a limit allows no more."""
        estimate, last = self.probe(), self._samples[0]
        with suppress(LimitError):
            for sample in self._samples[1:]:
                doubt = estimate.doubt
                if doubt > _FAR_FROM_SETTLED and last.repeats_in_time and sample not in self._samples[-2:]:
                    continue
                is_worth_it = self._is_chaotic and self._layer_cost * sample.all_layers <= _AFFORDABLE
                if is_worth_it or doubt > TOLERANCE:
                    estimate, last = self._simulate(sample), sample
        return estimate

    @property
    def probed_layers(self) -> int:
        """The layers of the first sample."""
        return self._samples[0].layers

    @property
    def simulated_layers(self) -> int:
        """The layers of the deepest sample that has been simulated."""
        return max(sample.layers for sample in self._simulated)

    def trace(self) -> Trace:
        """Simulates the first layers again on every rank, and keeps the time of each CTA."""
        sample = self._samples[0] if self._is_cheap else samples.for_trace(self.case, self.layout)
        plan = samples.lowered(self.case, self.layout, sample, folds=False)
        estimate = des.simulate(plan, self.case.system, self.case.timing, trace=True)
        assert estimate.trace is not None
        return estimate.trace

    @property
    def probe_cost(self) -> float:
        """A probe takes about as long to simulate as this many CTAs."""
        return self._layer_cost * self._samples[0].all_layers

    @property
    def trace_cost(self) -> float:
        """A trace takes about as long to simulate as this many CTAs."""
        return self._layer_cost * self.plans[0].fold * samples.for_trace(self.case, self.layout).layers

    @cached_property
    def memory_bytes(self) -> tuple[int, ...]:
        return memory_bytes(self.stand_in)

    @cached_property
    def gpu_bytes(self) -> int:
        """The memory in use on the fullest GPU. Partitions share their GPU's."""
        used: Counter[int] = Counter()
        devices = self.case.placement if self.case.as_device is None else self.plans[0].devices
        for device, size in zip(devices, self.memory_bytes, strict=True):
            used[device.gpu] += size
        return max(used.values())

    @property
    def fits(self) -> bool:
        return self.gpu_bytes <= USABLE_MEMORY * self.case.system.gpu.memory_gb * 1e9

    @collection_paused()  # A deep sample's Plan has many objects, and no cycles among them.
    def _simulate(self, sample: Sample, advance: Advance | None = None) -> Estimate:
        if sample not in self._simulated:
            case, stand_in = self.case, samples.lowered(self.case, self.layout, sample)
            share = 1 / sum(plan.launch_count for plan in stand_in.samples)
            ended = partial(advance, share) if advance else None
            estimate = des.simulate(stand_in, case.system, case.timing, launch_ended=ended)
            self._simulated[sample] = estimate.under(case.system, case.timing, self.stand_in)
        return self._simulated[sample]

    @property
    def _is_cheap(self) -> bool:
        """Whether the whole stack is small enough to simulate without sampling."""
        return self._layer_cost * self.case.workload.blocks <= _CHEAP

    @property
    def _is_chaotic(self) -> bool:
        """Whether the pace may change after steady layers.

        That happens where our kernels' bands interlock across devices, or chunks among a layer's stages.
        """
        layout = self.layout
        interlocks = layout.kernels is not None or (layout.within == "stages" and layout.size > 1)
        return interlocks and layout.between == "layers" and layout.devices > 1

    @cached_property
    def _samples(self) -> list[Sample]:
        is_costly = self._layer_cost * self.case.workload.blocks > _AFFORDABLE
        return samples.for_simulation(self.case, self.layout, tries_half=is_costly)[
            -1 if self._is_cheap else 0 :
        ]

    @cached_property
    def _layer_cost(self) -> float:
        """Simulating one layer takes about as long as simulating this many CTAs."""
        plan = self.plans[-1]
        fan_out = max((len({each.device for each in op.targets}) for op in plan.tiled.values()), default=1)
        events = plan.ctas * ceil_div(fan_out, _TARGETS_PER_CTA) + _CTAS_PER_LAUNCH * plan.launch_count
        return float(events / plan.workload.blocks)
