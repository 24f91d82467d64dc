"""Puts a Plan's launches on streams, with only those waits between streams that their order needs."""

from collections import defaultdict
from dataclasses import dataclass, field

from ctaflow.runtime.cuda.devices import DeviceSet
from ctaflow.runtime.cuda.handles import Stream
from ctaflow.runtime.launchers.transfers import uses_nccl
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.launches import Launch, launches_of
from ctaflow.sim.plan.plan import Plan


@dataclass(eq=False)
class StreamPart:
    """What one stream does for a launch. Only a collective of NCCL has several parts."""

    position: int
    """The index of its launch in the order in which the host enqueues them."""
    stream: Stream
    runs_on: tuple[int, ...]
    touches: frozenset[int]
    """The devices whose SMs or memory it uses."""
    waits: list["StreamPart"] = field(default_factory=list)
    """Parts on other streams that must end first, and that nothing earlier has waited for."""


@dataclass(frozen=True)
class Step:
    launch: Launch
    parts: tuple[StreamPart, ...]


def schedule(plan: Plan, tokens: int, devices: DeviceSet) -> list[Step]:
    steps: list[Step] = []
    order = _Order()
    for position, launch in enumerate(launches_of(plan, tokens)):
        parts = _parts(plan, launch.operation, position, devices)
        earlier = [part for index in sorted(launch.after, reverse=True) for part in steps[index].parts]
        for part in parts:
            order.append(part, [other for other in earlier if other.touches & part.touches])
        steps.append(Step(launch, parts))
    return steps


def _parts(plan: Plan, op: Operation, position: int, devices: DeviceSet) -> tuple[StreamPart, ...]:
    if uses_nccl(plan, op):  # A rank waits for its peers by itself, so it needs no event of theirs.
        return tuple(
            StreamPart(position, devices.stream(d, op.stream), (d,), frozenset([d])) for d in op.devices
        )
    # Between partitions a collective is one kernel on all their SMs. With a kernel for each rank, every rank
    # would have to wait for every other, before and after.
    touches = frozenset([*op.devices, *(region.device for region in (*op.sources, *op.targets))])
    return (StreamPart(position, devices.joint_stream(op.devices, op.stream), op.devices, touches),)


class _Order:
    """Vector clocks: for each stream, the last position on every stream that it is known to follow."""

    def __init__(self) -> None:
        self._of_stream: dict[Stream, dict[Stream, int]] = defaultdict(dict)
        self._of_part: dict[StreamPart, dict[Stream, int]] = {}

    def append(self, part: StreamPart, earlier: list[StreamPart]) -> None:
        known = self._of_stream[part.stream]
        for other in earlier:
            if known.get(other.stream, -1) < other.position:
                part.waits.append(other)
                for stream, position in self._of_part[other].items():
                    known[stream] = max(known.get(stream, -1), position)
        known[part.stream] = part.position
        self._of_part[part] = dict(known)
