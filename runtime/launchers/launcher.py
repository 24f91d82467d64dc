"""What a launcher is: it loads an operation's weights once, and then packs each of its launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.launchers.buffers import Buffers
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.tensors import Weight
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.plan import Plan

Library = TypeVar("Library")


class Call(NamedTuple):
    """One launch, in a run on `tokens` rows."""

    rows: Span
    tokens: int
    streams: Sequence[Stream]
    """One for each rank of NCCL, and otherwise just one."""
    overlaps: bool = False
    """Whether it may start beside the launch before it."""

    @property
    def stream(self) -> Stream:
        return self.streams[0]


Bind = Callable[[Call], Sequence[Enqueue]]
"""Packs a launch. It loads and allocates all that the launch needs, so that enqueuing never does."""


@dataclass(frozen=True)
class Context:
    """What the launchers of one loaded Plan share."""

    driver: Driver
    plan: Plan
    parameters: Parameters
    buffers: Buffers
    _libraries: dict[Any, Any] = field(default_factory=dict)
    _matrices: dict[tuple[int, tuple[Weight, ...]], Matrix] = field(default_factory=dict)

    def library(self, kind: Callable[[Driver], Library]) -> Library:
        """This plan's own instance, with workspaces that no other plan touches."""
        if kind not in self._libraries:
            self._libraries[kind] = kind(self.driver)
        return cast(Library, self._libraries[kind])

    def gpu(self, op: Operation) -> int:
        return self.plan.devices[op.device].gpu

    def gpus(self, op: Operation) -> list[int]:
        """One for each of its devices."""
        return [self.plan.devices[device].gpu for device in op.devices]

    def matrix(self, op: Operation) -> Matrix:
        """Its weights, one below the other. A device's operations on different rows share them."""
        values = tuple(weight for weight in op.weights if weight.kind != "quantisation")
        if (key := (op.device, values)) not in self._matrices:
            self._matrices[key] = self.parameters.matrix(self.gpu(op), values)
        return self._matrices[key]

    def vector(self, op: Operation, kind: str, gpu: int | None = None) -> Memory | None:
        """The operation's weights of this kind."""
        return self.upload(self.gpu(op) if gpu is None else gpu, [w for w in op.weights if w.kind == kind])

    def upload(self, gpu: int, weights: Sequence[Weight]) -> Memory | None:
        """As FP32 values, one after the other."""
        return self.driver.upload(gpu, self.parameters.vector(weights)) if weights else None

    def named_targets(self, op: Operation, call: Call) -> dict[str, Matrix]:
        """By tensor, for a kernel that writes each to one place."""
        return {t.buffer.tensor: self.buffers.view(t, call.rows, call.tokens) for t in op.targets}

    def views(self, op: Operation, call: Call) -> tuple[list[Matrix], list[Matrix]]:
        """The call's rows of its sources, and of its targets."""
        sources, targets = (
            [self.buffers.view(r, call.rows, call.tokens) for r in side] for side in (op.sources, op.targets)
        )
        return sources, targets
