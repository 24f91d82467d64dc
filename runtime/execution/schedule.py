"""Puts a process's share of a Plan's launches on streams, with only those waits that their order needs.

Streams of one process wait for one another by events, and streams of different ranks by flags.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ctaflow.runtime.cuda.devices import DeviceSet
from ctaflow.runtime.cuda.handles import Stream
from ctaflow.runtime.ranks.flags import MOST_LANES
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.errors import check_count
from ctaflow.sim.ops.collective import Collective, FusedAllReduce
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.launches import Launch, launches_of
from ctaflow.sim.plan.plan import Plan


class Signals(NamedTuple):
    """Flags that a stream raises on other ranks, and then flags of its own rank that it awaits.

    A flag belongs to a *lane*, which is one stream of one device. Its value rises with the lane's launches.
    """

    raised: dict[int, int]
    """The value that each rank gets, for the stream's own lane."""
    awaited: dict[int, int]
    """The value that is awaited of each lane."""


@dataclass(eq=False, slots=True)
class Step:
    """What this process does for one launch."""

    launch: Launch
    position: int
    """The launch's index among those of all devices."""
    stream: Stream
    lane: int
    devices: tuple[int, ...]
    """The devices that it runs on. Only a collective between one process's partitions has several."""
    waits: list["Step"] = field(default_factory=list)
    """Steps on other streams that must end first, and that nothing earlier has waited for."""
    before: list[Signals] = field(default_factory=list)
    after: Signals | None = None


class _Part(NamedTuple):
    """An operation's work on one stream. Between ranks, a collective has a part for each."""

    devices: tuple[int, ...]
    lane: int
    touches: frozenset[int]
    """The devices whose SMs or memory it uses."""
    stream: Stream | None
    """Its stream, or None if another process launches it."""


class Scheduler:
    def __init__(self, world: World, plan: Plan, devices: DeviceSet) -> None:
        self._world, self._plan, self._devices = world, plan, devices
        self._lanes: dict[tuple[tuple[int, ...], str], int] = {}
        self._parts = {name: self._parts_of(op) for name, op in plan.operations.items()}
        check_count("the number of streams", len(self._lanes), MOST_LANES)

    def steps(self, tokens: int) -> list[Step]:
        """Returns this process's steps of a run on `tokens` rows, in the order in which it enqueues them."""
        launches, steps, order = launches_of(self._plan, tokens), dict[int, Step](), _Order()
        parts = [self._parts[launch.operation.name] for launch in launches]
        awaited: dict[tuple[int, int], int] = {}
        """The last launch of another rank's lane that each lane has waited for. Both ranks work it out."""
        for position, launch in enumerate(launches):
            for part in parts[position]:
                if part.stream:
                    steps[position] = Step(launch, position, part.stream, part.lane, part.devices)
                local, flags = [], {}
                for index in sorted(launch.after, reverse=True):
                    for other in parts[index]:
                        if not (part.stream or other.stream) or other.touches.isdisjoint(part.touches):
                            continue
                        if part.stream and other.stream:
                            local.append(steps[index])
                        elif awaited.get((part.lane, other.lane), -1) < index:
                            awaited[part.lane, other.lane] = index
                            if part.stream:
                                flags[other.lane] = _ended(index)
                            else:
                                _after(steps[index]).raised[part.devices[0]] = _ended(index)
                if part.stream:
                    order.append(steps[position], local)
                    _add_flags(steps[position], flags, parts[position])
        return _without_broken_overlaps(list(steps.values()))

    def _parts_of(self, op: Operation) -> list[_Part]:
        if isinstance(op, Collective) and self._world.rank is not None:
            # A rank waits for its peers inside the collective, so it needs no other wait for them.
            return [self._part(op, (device,), {device}) for device in op.devices]
        # Between partitions a collective is one kernel on all their SMs. With a kernel for each rank, every
        # rank would have to wait for every other, before and after.
        regions = (*op.sources, *op.targets)
        return [self._part(op, op.devices, {*op.devices, *(region.device for region in regions)})]

    def _part(self, op: Operation, devices: tuple[int, ...], touches: set[int]) -> _Part:
        lane = self._lanes.setdefault((devices, op.stream), len(self._lanes))
        stream = self._devices.joint_stream(devices, op.stream) if self._world.drives(devices[0]) else None
        return _Part(devices, lane, frozenset(touches), stream)


def _ended(position: int) -> int:
    """Returns a lane's flag once this launch has ended. One less says that the lane has reached it."""
    return 2 * position + 2


def _after(step: Step) -> Signals:
    step.after = step.after or Signals({}, {})
    return step.after


def _add_flags(step: Step, awaited: dict[int, int], parts: list[_Part]) -> None:
    """Adds the step's waits for other ranks, and a barrier on either side of a fused all-reduce."""
    if awaited:
        step.before.append(Signals({}, awaited))
    if isinstance(step.launch.operation, FusedAllReduce) and (peers := [p for p in parts if not p.stream]):

        def barrier(value: int) -> Signals:
            return Signals({peer.devices[0]: value for peer in peers}, {peer.lane: value for peer in peers})

        step.before.append(barrier(_ended(step.position) - 1))
        step.after = barrier(_ended(step.position))


def _without_broken_overlaps(steps: list[Step]) -> list[Step]:
    """Keeps a launch from overlapping the previous one on its stream if flags lie between them."""
    last: dict[Stream, Step] = {}
    for step in steps:
        if step.launch.overlaps and (step.before or last[step.stream].after):
            step.launch = step.launch._replace(overlaps=False)
        last[step.stream] = step
    return steps


class _Order:
    """Vector clocks: for each stream, the last position on every stream that it is known to follow."""

    def __init__(self) -> None:
        self._of_stream: dict[Stream, dict[Stream, int]] = defaultdict(dict)
        self._of_step: dict[Step, dict[Stream, int]] = {}

    def append(self, step: Step, earlier: list[Step]) -> None:
        known = self._of_stream[step.stream]
        for other in earlier:
            if known.get(other.stream, -1) < other.position:
                step.waits.append(other)
                for stream, position in self._of_step[other].items():
                    known[stream] = max(known.get(stream, -1), position)
        known[step.stream] = step.position
        self._of_step[step] = dict(known)
