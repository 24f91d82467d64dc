"""Embeddings, linear layers and biases. Each part of an output has a weight of its own, named after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.precision import LinearType
from ctaflow.sim.graph.quantise import fetch_widened, widened, with_scales
from ctaflow.sim.graph.tensors import Axis, ElementType, Weight

_FETCHED_ELEMENTS = 2**24
"""The most weights that the reference fetches at once, so that it never holds a large layer in FP64."""


@dataclass(frozen=True, kw_only=True)
class Linear(Node):
    """`x @ weight.T`. Its inputs are an `Operand`."""

    stored: tuple[ElementType, ...]
    """The type in which the weights of each part of the output are stored."""

    contracts = True

    @property
    def weights(self) -> tuple[Weight, ...]:
        return with_scales(self.matrices)

    @cached_property
    def linear_type(self) -> LinearType:
        return LinearType(self.inputs[0].dtype, self.stored[self.outputs[0].widest_part])

    @property
    def matrices(self) -> tuple[Weight, ...]:
        x = self.inputs[0]
        return tuple(
            Weight(f"{name}.weight", "matrix", (width, x.whole_width), (columns, x.columns), dtype)
            for (name, width, columns), dtype in zip(self.outputs[0].projections, self.stored, strict=True)
        )

    def flop(self, rows: Span) -> Quantity:
        x, y = self.inputs[0], self.outputs[0]
        return 2 * (1 if y.last_row else rows.size) * x.width * y.width

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        step, products = max(_FETCHED_ELEMENTS // self.inputs[0].width, 1), []
        x = widened(self.inputs[0], inputs, fetch)
        for weight in self.matrices:
            outputs, depth = weight.spans
            for start in range(*outputs, step):
                block = weight._replace(spans=(outputs.overlap(Span(start, start + step)), depth))
                products.append(x @ fetch_widened(block, fetch).T)
        return [np.concatenate(products, axis=1)]


@dataclass(frozen=True, kw_only=True)
class Bias(Node):
    """Adds a bias. It is a node of its own because, under TP, it must follow the sum over the ranks."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(
            Weight(f"{name}.bias", "bias", (width,), (columns,))
            for name, width, columns in self.inputs[0].projections
        )

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return [inputs[0] + np.concatenate([fetch(weight) for weight in self.weights])]


@dataclass(frozen=True, kw_only=True)
class Embedding(Node):
    """Looks up the table's row for each token id."""

    vocabulary: int

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        y = self.outputs[0]
        spans = Span(0, self.vocabulary), y.columns
        return (Weight(f"{self.name}.weight", "table", (self.vocabulary, y.width), spans, y.dtype),)

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return [fetch(self.weights[0])[inputs[0][:, 0].astype(int)]]
