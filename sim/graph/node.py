"""What every node of a Graph says about itself, and how a run of nodes is evaluated with NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.tensors import Axis, Tensor, Weight

Fetch: TypeAlias = Callable[[Weight], Floats]
"""Gives the values of a weight's slice."""


@dataclass(frozen=True, kw_only=True)
class Node(ABC):
    """One step of the computation. A shard of a node is the same node on narrower tensors."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    contracts: ClassVar[bool] = False
    """Whether it sums over its first input's columns, so that a shard of those gives partial sums."""

    @abstractmethod
    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        """The reference: its outputs for these rows, in the precision of the inputs."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        return ()

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Those along which it may be sharded. Rows can always be."""
        return tuple(dict.fromkeys(tensor.axis for tensor in (*self.inputs, *self.outputs)))

    def looks_back(self, tensor: Tensor) -> bool:
        """Whether a row needs all earlier rows of this input too. `compute` then gets it from row 0."""
        return False

    def flop(self, rows: Span) -> Quantity:
        """Those that tensor cores can do."""
        return 0

    def shard(self, axis: Axis, span: Span) -> Self:
        if axis not in self.axes:
            return self
        inputs, outputs = (tuple(t.shard(axis, span) for t in side) for side in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)

    @property
    def is_partial(self) -> bool:
        """Whether its result has yet to be summed with those of the other shards."""
        return self.contracts and self.inputs[0].cut is not None


def evaluate(
    nodes: Iterable[Node], given: Mapping[str, Floats], fetch: Fetch, rows: Span
) -> dict[str, Floats]:
    """Every tensor by name, as it is once the nodes have run in turn on those that are given."""
    values = dict(given)
    for node in nodes:
        inputs = [values[tensor.name][-1 if node.outputs[0].last_row else 0 :] for tensor in node.inputs]
        results = node.compute(inputs, fetch, rows)
        values.update(zip((tensor.name for tensor in node.outputs), results, strict=True))
    return values
