"""When operations and streams end, as a plan is walked in the host's order."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from operator import add
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ctaflow.sim.analytic.cases import TINY, anywhere
from ctaflow.sim.analytic.ports import Ports
from ctaflow.sim.analytic.terms import Terms
from ctaflow.sim.arrays import Quantity, larger
from ctaflow.sim.case import Timing
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Elapsed, Work, elapsed
from ctaflow.sim.operations import Operation
from ctaflow.sim.plan.plan import Plan

Stream: TypeAlias = tuple[int, str]
T = TypeVar("T")


class Load(NamedTuple):
    """What some work takes from one GPU."""

    running_us: Quantity = 0.0
    """The time in which it computes or moves data."""
    cycles: Quantity = 0.0
    """The GPU's cycles in that time."""
    work_nj: Quantity = 0.0
    hbm_bytes: Quantity = 0.0

    def times(self, count: Quantity) -> "Load":
        return Load._make([value * count for value in self])

    def plus(self, other: "Load") -> "Load":
        return Load._make(map(add, self, other))


class Activity(NamedTuple):
    """A load, spread evenly over an interval."""

    start_us: Quantity
    end_us: Quantity
    load: Load


class Timeline:
    def __init__(self, plan: Plan, system: System, timing: Timing, tokens: Quantity) -> None:
        self.plan, self.system, self.tokens = plan, system, tokens
        self.ports = Ports(plan, system)
        self.partitioned = any(device.partition for device in plan.devices)
        self.streams = {
            name: [(device, op.stream) for device in op.devices] for name, op in plan.operations.items()
        }
        """Those that each operation runs on."""
        self.issue_us = system.launch.issue_us(timing)
        self.issued: Quantity = 0
        """Launches so far."""
        self.ends_us: dict[str, Quantity] = defaultdict(float)
        """When each operation's last launch so far ends."""
        self.free_us: dict[Stream, Quantity] = defaultdict(float)
        """The same for each stream."""
        self.frontier_us: Quantity = 0.0
        """The latest end so far. `terms` adds up to it."""
        self.terms = Terms()
        self.host_bound_us: Quantity = 0.0
        """The part of that in which chunks wait for the host."""
        self.activities: dict[int, list[Activity]] = defaultdict(list)
        """By GPU."""
        self._known: dict[Hashable, Any] = {}
        straggles = anywhere(system.node.straggler_speed != 1)
        self._places_differ = straggles or system.link.between_partitions == "host"

    def ready_us(self, op: Operation) -> Quantity:
        """When the host has issued the operation's next launch, and all that it waits for has ended."""
        ready_us = self.issued * self.issue_us
        for stream in self.streams[op.name]:
            ready_us = larger(ready_us, self.free_us[stream])
        for name in self.plan.after[op.name]:
            ready_us = larger(ready_us, self.ends_us[name])
        return ready_us

    def waits_across_streams(self, op: Operation) -> bool:
        """Such a launch pays for an event, even if the wait is long over."""
        own = set(self.streams[op.name])
        return any(own.isdisjoint(self.streams[name]) for name in self.plan.after[op.name])

    def finish(self, op: Operation, end_us: Quantity) -> None:
        self.ends_us[op.name] = larger(end_us, self.ends_us[op.name])
        for stream in self.streams[op.name]:
            self.free_us[stream] = larger(end_us, self.free_us[stream])

    def advance(self, end_us: Quantity) -> Quantity:
        """Moves the frontier up to `end_us`, and returns how far it went."""
        before_us, self.frontier_us = self.frontier_us, larger(self.frontier_us, end_us)
        return self.frontier_us - before_us

    def charge(self, terms: Terms) -> None:
        self.terms = self.terms.plus(terms)

    def record(self, device: int, activity: Activity) -> None:
        self.activities[self.plan.devices[device].gpu].append(activity)

    def elapsed(self, work: Work, device: int, copies: Quantity = 1.0) -> Elapsed:
        """On a partition, at the top clock and with HBM to spare: `partitions` adds the rest at the end."""
        if self.partitioned:
            return Elapsed(work.cycles / self.system.power.top_clock_ghz / 1e3, 0.0, 0.0)
        return elapsed(self.system, work, copies=copies, gpu=self.plan.devices[device].gpu)

    def load(self, work: Work, elapsed: Elapsed) -> Load:
        cycles = work.cycles * elapsed.total_us / (elapsed.compute_us + elapsed.lost_clock_us + TINY)
        return Load(elapsed.total_us, cycles, self.system.power.work_nj(work), work.hbm_bytes)

    def kind_of(self, op: Operation) -> Hashable:
        """Equal for operations that take the same time wherever they do the same work."""
        return (op.device, op.sources[0].buffer) if self._places_differ else self.plan.devices[op.device].sms

    def once(self, key: Hashable, compute: Callable[..., T], *arguments: Any) -> T:
        """Devices, layers and blocks repeat, so most of a plan costs what some earlier part did."""
        known = self._known.get((compute, key))
        if known is None:
            known = self._known[compute, key] = compute(*arguments)
        result: T = known
        return result
