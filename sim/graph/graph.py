"""A Graph: what is computed, as nodes in the order in which they run."""

from dataclasses import dataclass
from functools import cached_property

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Tensor, Weight


@dataclass(frozen=True)
class Graph:
    blocks: tuple[tuple[Node, ...], ...]
    """The units that repeat, each with weights of its own."""

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for block in self.blocks for node in block)

    @property
    def input(self) -> Tensor:
        return self.nodes[0].inputs[0]

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].outputs[0]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {weight.name: weight for node in self.nodes for weight in node.weights}

    def flop(self, tokens: Quantity) -> Quantity:
        return sum(node.flop(Span(0, tokens)) for node in self.nodes)
