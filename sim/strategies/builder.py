"""Collects operations into a Plan, and derives what each waits for from the regions that it touches."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from ctaflow.sim import limits
from ctaflow.sim.case import Case
from ctaflow.sim.errors import LimitError
from ctaflow.sim.geometry import ALL_ROWS, Buffer, Region
from ctaflow.sim.operations import Operation, Tiled
from ctaflow.sim.plan.plan import Phase, Plan

Layout = tuple[Region, ...]
"""The regions that hold a tensor: each value at least once."""


class _Access(NamedTuple):
    op: Operation
    phase: int
    region: Region
    writes: bool


class Builder:
    """Takes operations phase by phase, and then gives the `plan`."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._phases: list[tuple[list[Operation], int | None]] = []
        self._after: dict[str, tuple[str, ...]] = {}
        self._producers: dict[str, tuple[str, ...]] = {}
        self._accesses: dict[Buffer, list[_Access]] = defaultdict(list)
        self._stream_ends: dict[int, dict[str, str]] = defaultdict(dict)

    def begin_phase(self, chunk_rows: int | None = None) -> None:
        for op in self._phases[-1][0] if self._phases else ():
            for device in op.devices:
                self._stream_ends[device][op.stream] = op.name
        self._phases.append(([], chunk_rows))

    def add(self, op: Operation) -> None:
        """Appends to the current phase. Operations must come in an order that could run one by one."""
        if len(self._after) >= limits.MAX_OPERATIONS:
            raise LimitError(
                f"this plan needs more than {limits.MAX_OPERATIONS:,} operations, which is the limit; "
                "use fewer blocks, layers or devices"
            )
        if op.name in self._after:
            op = replace(op, name=f"{op.name} #{len(self._after)}")
        phase = len(self._phases) - 1
        after: list[str] = []
        producers: list[str] = []
        for access in self._conflicts(op):
            beside = isinstance(op, Tiled) and isinstance(access.op, Tiled) and access.phase == phase
            (producers if beside else after).append(access.op.name)
        if isinstance(op, Tiled):
            # A kernel that polls holds its SMs, so it must not start ahead of earlier work that needs them.
            after += self._stream_ends[op.device].values()
        self._after[op.name] = tuple(dict.fromkeys(after))
        self._producers[op.name] = tuple(dict.fromkeys(producers))
        self._record(op, phase)
        self._phases[-1][0].append(op)

    def plan(self, inputs: Layout, outputs: Layout) -> Plan:
        phases = tuple(Phase(tuple(ops), chunk_rows) for ops, chunk_rows in self._phases if ops)
        case = self.case
        return Plan(case.workload, case.placement, phases, inputs, outputs, self._after, self._producers)

    def _conflicts(self, op: Operation) -> list[_Access]:
        """Earlier writes to what it reads, and earlier reads and writes of what it writes."""
        return [
            access
            for regions, writes in ((op.sources, False), (op.targets, True))
            for region in regions
            for access in self._accesses[region.buffer]
            if (writes or access.writes) and access.region.meets(region)
        ]

    def _record(self, op: Operation, phase: int) -> None:
        for region in op.sources:
            self._accesses[region.buffer].append(_Access(op, phase, region, writes=False))
        for region in op.targets:
            # Whatever this write covers is now behind it, so later operations need only wait for the write.
            kept = [access for access in self._accesses[region.buffer] if not covers(region, access.region)]
            self._accesses[region.buffer] = [*kept, _Access(op, phase, region, writes=True)]


def covers(outer: Region, inner: Region) -> bool:
    """Whether `outer` holds all of `inner`, for two regions of one buffer."""
    return outer.columns.covers(inner.columns) and outer.share in (ALL_ROWS, inner.share)
