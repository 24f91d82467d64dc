"""A Graph: what is computed, as nodes in the order in which they run."""

from dataclasses import dataclass
from functools import cached_property

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import ElementType, Tensor, Weight


@dataclass(frozen=True)
class Graph:
    blocks: tuple[tuple[Node, ...], ...]
    """The MLP blocks or decoder layers, each with weights of its own."""
    head: tuple[Node, ...] = ()
    tail: tuple[Node, ...] = ()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for block in (self.head, *self.blocks, self.tail) for node in block)

    @property
    def input(self) -> Tensor:
        return self.nodes[0].inputs[0]

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].outputs[0]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {weight.name: weight for node in self.nodes for weight in node.weights}

    @cached_property
    def cache(self) -> tuple[Tensor, ...]:
        return tuple(tensor for node in self.nodes for tensor in node.outputs if tensor.cached)

    @cached_property
    def operand_type(self) -> ElementType:
        """The type that the first linear layer multiplies. A checkpoint may give later ones another."""
        return next(node.inputs[0].dtype for node in self.blocks[0] if node.contracts)

    @property
    def parameters(self) -> int:
        """The number of parameters. Tied weights count once, and quantisation scales not at all."""
        return sum(weight.size for weight in self.weights.values() if weight.kind != "quantisation")

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @property
    def cache_bytes_per_token(self) -> int:
        return round(sum(tensor.width * tensor.dtype.itemsize for tensor in self.cache))

    @property
    def state_bytes_per_request(self) -> int:
        """What linear attention keeps of a request in place of a KV cache, however long the request is."""
        return sum(node.state_bytes for node in self.nodes)

    def flop(self, batch: Batch) -> Quantity:
        return batch.requests * sum(node.flop(Span(batch.cached, batch.tokens)) for node in self.nodes)
