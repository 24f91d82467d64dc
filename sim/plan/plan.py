"""A Plan: the operations of one request, where they run, and what each waits for."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import add
from typing import NamedTuple

from ctaflow.sim import limits
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.errors import LimitError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.operation import Operation, Site
from ctaflow.sim.ops.regions import Buffer, Region
from ctaflow.sim.ops.tiled import Tiled


class Overlap(NamedTuple):
    is_early: bool
    """Whether a launch starts on the SMs that the last one on its stream leaves free."""
    is_filled: bool
    """Whether the next one does so in turn."""
    ctas_per_row: float
    """Of it and of its chunk's later launches there. Infinite if the next chunk can't start beside them."""


class Phase(NamedTuple):
    """Operations that the host launches in order: once, or once for each chunk of rows in turn."""

    operations: tuple[Operation, ...]
    chunk_rows: int | None = None


class Launch(NamedTuple):
    """One operation on one chunk of rows."""

    operation: Operation
    rows: Span
    after: tuple[int, ...]
    """Earlier launches, by position, that must end first. So must earlier ones on its stream."""
    overlaps: bool = False
    """Whether it may start beside those on its stream all the same, as its tiles wait for their flags."""


@dataclass(frozen=True)
class Plan:
    """What all three engines execute. Its structure holds for any token count."""

    workload: Workload
    devices: tuple[Device, ...]
    phases: tuple[Phase, ...]
    inputs: tuple[Region, ...]
    """Where the input lies when the clock starts. No operation writes there."""
    outputs: tuple[Region, ...]
    """Where the output lies when it stops."""
    after: Mapping[str, tuple[str, ...]]
    """For each operation, those whose launches on its rows must end before it starts."""
    producers: Mapping[str, tuple[str, ...]]
    """For each operation, those that run beside it and feed it tile by tile."""
    cache: tuple[Region, ...] = ()
    """Where the keys and values of each layer lie when it stops."""

    @cached_property
    def operations(self) -> Mapping[str, Operation]:
        """By name, with every operation behind all that it depends on."""
        return {op.name: op for phase in self.phases for op in phase.operations}

    @cached_property
    def tiled(self) -> Mapping[str, Tiled]:
        return {name: op for name, op in self.operations.items() if isinstance(op, Tiled)}

    @cached_property
    def consumers(self) -> Mapping[str, tuple[str, ...]]:
        """For each operation, those that it feeds tile by tile."""
        fed: dict[str, list[str]] = {name: [] for name in self.operations}
        for consumer, producers in self.producers.items():
            for producer in producers:
                fed[producer].append(consumer)
        return {name: tuple(names) for name, names in fed.items()}

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        used = [region for op in self.operations.values() for region in (*op.sources, *op.targets)]
        return tuple(dict.fromkeys(region.buffer for region in (*self.inputs, *used, *self.outputs)))

    @cached_property
    def busy_gpus(self) -> int:
        return len({self.devices[op.device].gpu for op in self.operations.values() if op.weights}) or 1

    def signals(self, op: Tiled) -> bool:
        """Whether it signals its tiles. A lone stage does, so that it shows the protocol's cost."""
        return bool(self.consumers[op.name]) or not self.producers[op.name]

    def signalled(self, op: Tiled) -> Tiled:
        """The first consumer of its signals. A lone stage signals as if to itself."""
        return self.tiled[next(iter(self.consumers[op.name]), op.name)]

    def site(self, op: Operation, system: System) -> Site:
        device = self.devices[op.device]
        via_host = device.partition and system.link.between_partitions == "host"
        hosted = via_host and op.sources[0].buffer in self._sent
        return Site(
            system,
            device,
            bool(self.producers[op.name]),
            self._receivers if hosted else 0,
            self.workload.scope != "mlp",
        )

    @cached_property
    def _sent(self) -> set[Buffer]:
        """The buffers that another device writes."""
        return {t.buffer for op in self.operations.values() for t in op.targets if t.device != op.device}

    @cached_property
    def _receivers(self) -> int:
        return len({op.device for op in self.operations.values() if op.sources[0].buffer in self._sent})

    @property
    def ctas(self) -> int:
        """Tiles of all tiled operations."""
        return sum(op.tile_count(self.workload.tokens) for op in self.tiled.values())

    @property
    def launch_count(self) -> int:
        """At most this many: a share of the rows may miss some chunks."""
        tokens = self.workload.tokens
        return sum(
            len(phase.operations) * ceil_div(tokens, phase.chunk_rows or tokens) for phase in self.phases
        )

    def buffer_bytes(self, buffer: Buffer) -> int:
        return int(buffer.rows.rows(self.workload.tokens).size * buffer.region().row_bytes)

    def held_bytes(self) -> list[int]:
        """On each device: the weights and the KV cache, which every further block adds to."""
        sizes = [0] * len(self.devices)
        ops = self.operations.values()
        for device, weight in {(device, w) for op in ops for device in op.devices for w in op.weights}:
            sizes[device] += weight.nbytes
        cached = {region.buffer.tensor for region in self.cache}
        for buffer in (buffer for buffer in self.buffers if buffer.tensor in cached):
            sizes[buffer.device] += self.buffer_bytes(buffer)
        return sizes

    def shared_bytes(self) -> list[int]:
        """On each device: the other activations, whose buffers all blocks share."""
        sizes, cached = [0] * len(self.devices), {region.buffer.tensor for region in self.cache}
        for buffer in (buffer for buffer in self.buffers if buffer.tensor not in cached):
            sizes[buffer.device] += self.buffer_bytes(buffer)
        return sizes

    def memory_bytes(self) -> tuple[int, ...]:
        return tuple(map(add, self.held_bytes(), self.shared_bytes()))

    def launches(self, tokens: int | None = None) -> list[Launch]:
        """Every launch in the host's order, for the workload's token count or a smaller one."""
        tokens = tokens or self.workload.tokens
        self.check_size()
        launches: list[Launch] = []
        positions: dict[str, list[int]] = {name: [] for name in self.operations}

        def awaited(name: str, rows: Span) -> list[int]:
            """An operation's launches run in order, so the last that starts within these rows is enough."""
            count = bisect_left(positions[name], rows.stop, key=lambda each: launches[each].rows.start)
            return positions[name][max(count - 1, 0) : count]

        last_was_band: dict[tuple[int, str], bool] = {}
        for phase in self.phases:
            step = phase.chunk_rows or tokens
            for start, op in product(range(0, tokens, step), phase.operations):
                if not (rows := op.share.rows(tokens).overlap(Span(start, start + step))).size:
                    continue
                after = tuple(each for name in self.after[op.name] for each in awaited(name, rows))
                is_band = bool(phase.chunk_rows) and op.name in self.tiled
                overlaps = (
                    is_band and last_was_band.get((op.device, op.stream), False) and self.may_overlap(op)
                )
                last_was_band |= {(device, op.stream): is_band for device in op.devices}
                positions[op.name].append(len(launches))
                launches.append(Launch(op, rows, after, overlaps))
        return launches

    def may_overlap(self, op: Operation) -> bool:
        """Whether flags and the order of its stream cover all that it waits for."""
        others = (self.operations[name] for name in self.after[op.name])
        return all(
            o.name not in self.tiled and op.device in o.devices and o.stream == op.stream for o in others
        )

    def overlaps_in(self, phase: Phase) -> dict[str, Overlap]:
        """Of each launch of a later chunk."""
        streams: dict[tuple[int, str], list[Operation]] = defaultdict(list)
        for op in phase.operations if phase.chunk_rows else ():
            for device in op.devices:
                streams[device, op.stream].append(op)
        overlaps: dict[str, Overlap] = {}
        for ops in streams.values():
            tiled = [self.tiled.get(op.name) for op in ops]
            early = [bool(tiled[i] and tiled[i - 1]) and self.may_overlap(op) for i, op in enumerate(ops)]
            ctas = 0.0
            for i, own in reversed(list(enumerate(tiled))):
                is_filled = early[(i + 1) % len(ops)]
                ctas += own.grid_columns / own.tile_shape[0] if own and is_filled else math.inf
                overlaps[ops[i].name] = Overlap(early[i], is_filled, ctas)
        return overlaps

    def waits_across_streams(self, op: Operation) -> bool:
        """Whether it needs an event for some of what it waits for."""
        others = (self.operations[name] for name in self.after[op.name])
        return any(o.stream != op.stream or set(o.devices).isdisjoint(op.devices) for o in others)

    def check_size(self, *others: "Plan") -> None:
        """The others are simulated for the same answer, and so count towards the same limits."""
        plans = (self, *others)
        for what, count, limit in (
            ("launches", sum(plan.launch_count for plan in plans), limits.MAX_LAUNCHES),
            ("CTAs", sum(plan.ctas for plan in plans), limits.MAX_CTAS),
        ):
            if count > limit:
                raise LimitError(
                    f"this plan has {count:,} {what}, past the limit of {limit:,} for a simulation or a "
                    "run. The analytical model has no such limit: use --engine analytic"
                )
