"""Collects operations into a Plan, and derives what each waits for from the regions that it touches."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from ctaflow.sim import limits
from ctaflow.sim.errors import LimitError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.ops.operation import Copy, Operation
from ctaflow.sim.ops.regions import Buffer, Region
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.plan import Phase, Plan


class _Access(NamedTuple):
    op: Operation
    phase: int
    region: Region
    writes: bool


class Builder:
    """Takes operations phase by phase, and then returns them as a Plan from `plan`."""

    def __init__(self, devices: tuple[Device, ...]) -> None:
        self._devices = devices
        self._phases: list[tuple[list[Operation], int | None]] = []
        self._after: dict[str, tuple[str, ...]] = {}
        self._producers: dict[str, tuple[str, ...]] = {}
        self._numbers: dict[str, int] = {}
        self._upstream: dict[str, int] = {}
        """For each operation, a bit mask of itself and of all that it waits for, directly or not."""
        self._accesses: dict[Buffer, list[_Access]] = defaultdict(list)
        self._stream_ends: dict[int, dict[str, str]] = defaultdict(dict)
        self._unawaited_copies: dict[int, list[Copy]] = defaultdict(list)
        """Each partition's copies that none of its tiled operations has had to wait for yet."""

    def begin_phase(self, chunk_rows: int | None = None) -> None:
        for op in self._phases[-1][0] if self._phases else ():
            for device in op.devices:
                self._stream_ends[device][op.stream] = op.name
        self._phases.append(([], chunk_rows))

    @property
    def chunked(self) -> bool:
        """Whether the current phase is launched chunk by chunk."""
        return self._phases[-1][1] is not None

    def add(self, op: Operation) -> None:
        """Appends an operation to the current phase, and derives what it waits for.

        Operations must be added in an order in which they could run one at a time.
        """
        if len(self._after) >= limits.MAX_OPERATIONS:
            raise LimitError(
                f"this plan needs more than {limits.MAX_OPERATIONS:,} operations, which is the limit; "
                "use fewer blocks, layers or devices"
            )
        if op.name in self._after:
            op = replace(op, name=f"{op.name} #{len(self._after)}")
        phase = len(self._phases) - 1
        conflicts = self._conflicts(op)
        producers = [access.op.name for access in conflicts if self._feeds(access, op)]
        after = [access.op.name for access in conflicts if access.op.name not in producers]
        if isinstance(op, Tiled) and not self.chunked:
            # A kernel that polls holds its SMs, so it must not start ahead of earlier work that needs them.
            after += self._stream_ends[op.device].values()
        # Waiting for a producer's tiles implies waiting for all that the producer waits for on those rows.
        upstream = reduce(or_, (self._upstream[name] for name in producers), 0)
        if op.stores_stripes:  # Behind a library's kernel, a wait for each peer would repeat that kernel's.
            upstream = reduce(
                or_, (self._upstream[name] ^ 1 << self._numbers[name] for name in after), upstream
            )
        after = [name for name in after if not (self.chunked and upstream >> self._numbers[name] & 1)]
        after += self._copies_in_the_way(op, upstream)

        self._numbers[op.name] = number = len(self._after)
        self._upstream[op.name] = reduce(
            or_, (self._upstream[name] for name in after), upstream | 1 << number
        )
        self._after[op.name] = tuple(dict.fromkeys(after))
        self._producers[op.name] = tuple(dict.fromkeys(producers))
        self._record(op, phase)
        if isinstance(op, Copy) and self._devices[op.device].partition:
            self._unawaited_copies[op.device].append(op)
        self._phases[-1][0].append(op)

    def stand_in_for_writer(self, region: Region) -> None:
        """Makes a region's readers wait for the last operation, as a rank that is folded away writes it."""
        writer = _Access(self._phases[-1][0][-1], len(self._phases) - 1, region, writes=True)
        self._accesses[region.buffer].append(writer)

    def plan(self, workload: Workload, inputs: tuple[Region, ...], outputs: tuple[Region, ...]) -> Plan:
        phases = tuple(Phase(tuple(ops), chunk_rows) for ops, chunk_rows in self._phases if ops)
        return Plan(workload, self._devices, phases, inputs, outputs, self._after, self._producers)

    def _copies_in_the_way(self, op: Operation, upstream: int) -> list[str]:
        """Returns the copies on a partition's other streams that a band's launch must not start ahead of.

        Within one GPU, the driver may run any copy as a kernel. If the launch's input depends on that copy,
        its polling CTAs could then hold all the SMs that the copy needs.
        """
        if not (isinstance(op, Tiled) and self.chunked):
            return []
        copies = self._unawaited_copies[op.device]
        needed = [c.name for c in copies if c.stream != op.stream and upstream >> self._numbers[c.name] & 1]
        copies[:] = [copy for copy in copies if copy.name not in needed]
        return needed

    def _feeds(self, access: _Access, op: Operation) -> bool:
        """Whether the operation can wait for this write tile by tile."""
        producer = access.op
        if not (isinstance(op, Tiled) and isinstance(producer, Tiled) and access.writes):
            return False
        if producer.share != op.share or not (producer.feeds_links or producer.device == op.device):
            return False
        beside = access.phase == len(self._phases) - 1 or (
            self.chunked and bool(self._phases[access.phase][1])
        )
        return beside and any(access.region.meets(source) for source in op.watched)

    def _conflicts(self, op: Operation) -> list[_Access]:
        """Returns earlier writes to what the operation reads, and earlier accesses to what it writes."""
        return [
            access
            for regions, writes in ((op.sources, False), (op.targets, True))
            for region in regions
            for access in self._accesses[region.buffer]
            if (writes or access.writes) and access.region.meets(region)
            if not (writes and access.writes) or access.op.share.meets(op.share)
        ]

    def _record(self, op: Operation, phase: int) -> None:
        """Notes an operation's reads and writes, so that later operations can wait for them."""
        for region in op.sources:
            self._accesses[region.buffer].append(_Access(op, phase, region, writes=False))
        for region in op.targets:
            # This write waits for the accesses that it covers, so later operations need only wait for it.
            fills = op.share.covers(region.share)
            kept = [a for a in self._accesses[region.buffer] if not (fills and region.covers(a.region))]
            self._accesses[region.buffer] = [*kept, _Access(op, phase, region, writes=True)]
