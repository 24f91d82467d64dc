"""Defines a launcher: a function that loads an operation's weights once, and returns its `Bind`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.launchers.buffers import Buffers
from ctaflow.runtime.launchers.control import Control
from ctaflow.runtime.launchers.step_table import StepTable
from ctaflow.runtime.ranks.world import World
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.tensors import Weight
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.plan import Plan

Library = TypeVar("Library")


class Call(NamedTuple):
    """One launch of an operation, on some `rows` of a run that has `tokens` rows in all."""

    rows: Span
    tokens: int
    stream: Stream
    overlaps: bool = False
    """Whether the launch may start before the previous one on its stream has ended."""


Bind = Callable[[Call], Sequence[Enqueue]]
"""Packs a launch. It loads and allocates all that the launch needs, so that enqueuing never does."""


@dataclass(frozen=True)
class Context:
    """What the launchers of one loaded Plan share. A case's plans differ in `plan` alone."""

    world: World
    plan: Plan
    parameters: Parameters
    buffers: Buffers
    control: Control
    _step_table: StepTable | None
    _libraries: dict[Any, Any] = field(default_factory=dict)
    _matrices: dict[Hashable, Matrix] = field(default_factory=dict)

    @property
    def driver(self) -> Driver:
        return self.world.driver

    @property
    def gpu(self) -> int:
        return self.world.gpu

    @property
    def step_table(self) -> StepTable:
        assert self._step_table, "only a decoder's rows belong to requests"
        return self._step_table

    def library(self, kind: Callable[[Driver], Library]) -> Library:
        """Returns this case's one instance of a helper class, whose workspaces no other case touches."""
        if kind not in self._libraries:
            self._libraries[kind] = kind(self.driver)
        return cast(Library, self._libraries[kind])

    def matrix(self, op: Operation) -> Matrix:
        """Returns the operation's matrices, stacked. Operations on one device share equal weights."""
        values = tuple(weight for weight in op.weights if weight.kind != "quantisation")
        return self.kept((op.device, values), lambda: self.parameters.matrix(self.gpu, values))

    def kept(self, key: Hashable, load: Callable[[], Matrix]) -> Matrix:
        """Returns the weights with this key, which `load` puts on the GPU only the first time."""
        if key not in self._matrices:
            self._matrices[key] = load()
        return self._matrices[key]

    def vector(self, op: Operation, kind: str) -> Memory | None:
        """Uploads the operation's weights of this kind as one FP32 vector, or returns None if it has none."""
        return self.upload([weight for weight in op.weights if weight.kind == kind])

    def upload(self, weights: Sequence[Weight]) -> Memory | None:
        """Uploads the weights as one FP32 vector, or returns None if there are none."""
        return self.driver.upload(self.gpu, self.parameters.vector(weights)) if weights else None

    def named_targets(self, op: Operation, call: Call) -> dict[str, Matrix]:
        """Returns the call's targets by tensor name, for a kernel that writes each tensor to one place."""
        return {t.buffer.tensor: self.buffers.view(t, call.rows, call.tokens) for t in op.targets}

    def views(self, op: Operation, call: Call) -> tuple[list[Matrix], list[Matrix]]:
        """Returns views of the call's rows in the operation's sources, and in its targets."""
        sources, targets = (
            [self.buffers.view(r, call.rows, call.tokens) for r in side] for side in (op.sources, op.targets)
        )
        return sources, targets
