"""Collects the nodes of one half of a decoder's layer: its attention, or its MLP."""

from dataclasses import replace

from ctaflow.sim.graph.linear import Bias, Linear
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.precision import LayerTypes, LinearType, Precision
from ctaflow.sim.graph.quantise import Operand, operand
from ctaflow.sim.graph.tensors import ElementType, Part, Tensor


class Sublayer:
    """Gives each linear layer the type of its module, and quantises each input once for each type."""

    def __init__(self, layer: str, types: LayerTypes, precision: Precision, epsilon: float) -> None:
        self._layer, self._types, self._precision = layer, types, precision
        self.epsilon, self.cache_type = epsilon, precision.cache
        self.nodes: list[Node] = []
        self._operands: dict[tuple[str, ElementType], Operand] = {}

    def add(self, node: Node) -> None:
        self.nodes.append(node)

    def type_of(self, module: str) -> LinearType:
        return self._precision.applied(self._types.of(module.removeprefix(f"{self._layer}.")))

    def coarsest(self, *modules: str) -> ElementType:
        """Returns the operand type, among those of these modules, whose shards must be cut most coarsely."""
        return max((self.type_of(module).operand for module in modules), key=lambda each: each.step)

    def operand(self, reader: str, x: Tensor, dtype: ElementType) -> Operand:
        if (x.name, dtype) not in self._operands:
            quantising, self._operands[x.name, dtype] = operand(reader, x, dtype)
            self.nodes += quantising
        return self._operands[x.name, dtype]

    def linear(self, name: str, x: Tensor, y: Tensor, *, bias: bool = False) -> None:
        """Adds one GEMM for all the parts of `y`. It multiplies in the type of the widest part."""
        dtype = self.type_of(y.parts[y.widest_part].name).operand
        stored = tuple(self.type_of(part.name).stored for part in y.parts)
        self.add(Linear(name=name, inputs=self.operand(name, x, dtype), outputs=(y,), stored=stored))
        if bias:
            self.add(Bias(name=f"{name}.bias", inputs=(y,), outputs=(y,)))

    def projection(self, name: str, x: Tensor, y: Tensor, *, bias: bool = False) -> None:
        """Adds a GEMM whose only weight is that of the module `name`."""
        self.linear(name, x, replace(y, parts=(Part(name),)), bias=bias)
