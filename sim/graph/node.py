"""What every node of a Graph says about itself, and how a run of nodes is evaluated with NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.tensors import Axis, Tensor, Weight

Fetch: TypeAlias = Callable[[Weight], Floats]
"""A function that returns the values of a slice of a weight."""


@dataclass(frozen=True, kw_only=True)
class Node(ABC):
    """One step of the computation. A shard of a node is the same node on narrower tensors."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    contracts: ClassVar[bool] = False
    """Whether the node sums over its first input's columns, so that a shard of them gives partial sums."""

    @abstractmethod
    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        """Returns the outputs at the positions `rows`, in the inputs' precision. This is the reference."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        return ()

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes along which the node may be sharded. Any node may also be sharded by rows."""
        return tuple(dict.fromkeys(tensor.axis for tensor in (*self.inputs, *self.outputs)))

    def looks_back(self, tensor: Tensor) -> bool:
        """Whether a row needs all earlier rows of this input, which `compute` then gets from position 0."""
        return False

    def flop(self, rows: Span) -> Quantity:
        """Returns the FLOP at the positions `rows` that tensor cores can do."""
        return 0

    def shard(self, axis: Axis, span: Span) -> Self:
        if axis not in self.axes:
            return self
        inputs, outputs = (tuple(t.shard(axis, span) for t in side) for side in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)

    @property
    def is_partial(self) -> bool:
        """Whether this shard's result has yet to be summed with those of the other shards."""
        return self.contracts and self.inputs[0].cut is not None


def evaluate(
    nodes: Iterable[Node], given: Mapping[str, Floats], fetch: Fetch, rows: Span
) -> dict[str, Floats]:
    """Runs the nodes in order on the `given` tensors, and returns every tensor's last value by name."""
    values = dict(given)
    for node in nodes:
        inputs = [values[tensor.name][-1 if node.outputs[0].last_row else 0 :] for tensor in node.inputs]
        results = node.compute(inputs, fetch, rows)
        values.update(zip((tensor.name for tensor in node.outputs), results, strict=True))
    return values
