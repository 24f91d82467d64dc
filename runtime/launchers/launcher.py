"""What a launcher is: it loads an operation's weights once, and then packs each of its launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.launchers.buffers import Buffers
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.plan import Plan

Library = TypeVar("Library")


class Call(NamedTuple):
    """One launch, in a run on `tokens` rows."""

    rows: Span
    tokens: int
    streams: Sequence[Stream]
    """One for each rank of NCCL, and otherwise just one."""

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

    def library(self, kind: Callable[[Driver], Library]) -> Library:
        """This plan's own instance, with workspaces that no other plan touches."""
        if kind not in self._libraries:
            self._libraries[kind] = kind(self.driver)
        return cast(Library, self._libraries[kind])

    def gpu(self, op: Operation) -> int:
        return self.plan.devices[op.device].gpu

    def vector(self, op: Operation, kind: str) -> Memory | None:
        """The operation's weights of this kind, as FP32 values one after the other on its GPU."""
        weights = [weight for weight in op.weights if weight.kind == kind]
        return self.driver.upload(self.gpu(op), self.parameters.vector(weights)) if weights else None

    def views(self, op: Operation, rows: Span) -> tuple[list[Matrix], list[Matrix]]:
        """These rows of its sources, and of its targets."""
        sources, targets = ([self.buffers.view(r, rows) for r in side] for side in (op.sources, op.targets))
        return sources, targets
