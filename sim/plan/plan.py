"""A Plan: the operations of one request, where they run, and what each waits for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ctaflow.sim import limits
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.errors import LimitError
from ctaflow.sim.geometry import Buffer, Region, Span
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.operations import Gemm, Operation, Tiled


@dataclass(frozen=True)
class Device:
    """A whole GPU, or an SM partition of one."""

    gpu: int
    sms: int
    partition: bool = False


@dataclass(frozen=True)
class Phase:
    """Operations that the host launches in order: once, or once for each chunk of rows in turn."""

    operations: tuple[Operation, ...]
    chunk_rows: int | None = None


@dataclass(frozen=True)
class Launch:
    """One operation on one chunk of rows."""

    operation: Operation
    rows: Span
    after: tuple[int, ...]
    """Earlier launches, by position, that must end first. So must earlier ones on its stream."""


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
    """For each operation, those that must end before it starts: chunk by chunk within a phase."""
    producers: Mapping[str, tuple[str, ...]]
    """For each operation, those that run beside it and feed it tile by tile."""

    @cached_property
    def operations(self) -> Mapping[str, Operation]:
        """By name, with every operation behind all that it depends on."""
        return {op.name: op for phase in self.phases for op in phase.operations}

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

    def signals(self, op: Tiled) -> bool:
        """Whether it signals its tiles. A lone stage does, so that it shows the protocol's cost."""
        return bool(self.consumers[op.name]) or not self.producers[op.name]

    @property
    def ctas(self) -> int:
        """Tiles of all tiled operations."""
        tiled = (op for op in self.operations.values() if isinstance(op, Tiled))
        return sum(int(op.grid_rows(self.workload.tokens)) * op.grid_columns for op in tiled)

    @property
    def launch_count(self) -> int:
        """At most this many: a share of the rows may miss some chunks."""
        tokens = self.workload.tokens
        return sum(
            len(phase.operations) * ceil_div(tokens, phase.chunk_rows or tokens) for phase in self.phases
        )

    def memory_bytes(self) -> tuple[int, ...]:
        """Weights and activations on each device. Blocks of a stack reuse one another's buffers."""
        elements = [0] * len(self.devices)
        for op in self.operations.values():
            if isinstance(op, Gemm):
                elements[op.device] += op.n * op.k
        for buffer in self.buffers:
            elements[buffer.device] += self.workload.tokens * buffer.columns.size
        return tuple(count * self.workload.element_bytes for count in elements)

    def launches(self, tokens: int | None = None) -> list[Launch]:
        """Every launch in the host's order, for the workload's token count or a smaller one."""
        tokens = tokens or self.workload.tokens
        self._check_size()
        launches: list[Launch] = []
        latest: dict[str, int] = {}
        for phase in self.phases:
            step = phase.chunk_rows or tokens
            for start in range(0, tokens, step):
                for op in phase.operations:
                    rows = _rows(op, tokens).overlap(Span(start, start + step))
                    if rows.size:
                        after = tuple(latest[name] for name in self.after[op.name] if name in latest)
                        latest[op.name] = len(launches)
                        launches.append(Launch(op, rows, after))
        return launches

    def _check_size(self) -> None:
        for what, count, limit in (
            ("launches", self.launch_count, limits.MAX_LAUNCHES),
            ("CTAs", self.ctas, limits.MAX_CTAS),
        ):
            if count > limit:
                raise LimitError(
                    f"this plan has {count:,} {what}, past the limit of {limit:,} for a simulation or a "
                    "run. The analytical model has no such limit: use --engine analytic"
                )


def _rows(op: Operation, tokens: int) -> Span:
    return Span(0, tokens) if len(op.devices) > 1 else op.sources[0].share.rows(tokens)
