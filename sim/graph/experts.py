"""A router, and the experts that it sends each token to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.decoder_spec import ExpertMlp
from ctaflow.sim.graph.elementwise import GATED, activated, sigmoid
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.quantise import fetch_widened, requantised, widened, with_scales
from ctaflow.sim.graph.tensors import BF16, Axis, ElementType, Weight

Routing = Literal["even", "skewed"]
SHARED_REPLICA = "replica of the shared expert"
"""The name of an axis that numbers the ranks which hold the same shard of a shared expert."""


@dataclass(frozen=True, kw_only=True)
class Router(Node):
    """Computes each token's route: the numbers of its `top_k` experts, and then their weights.

    The weights are a softmax over those experts' scores. Families that score otherwise take the same time.
    """

    mlp: ExpertMlp

    contracts = True

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        shape = self.mlp.experts, self.inputs[0].width
        return (Weight(f"{self.name}.weight", "matrix", shape, tuple(Span(0, n) for n in shape), BF16),)

    def flop(self, rows: Span) -> Quantity:
        return 2 * rows.size * self.weights[0].size

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        logits = inputs[0] @ fetch(self.weights[0]).T
        picks = np.argsort(-logits, axis=1)[:, : self.mlp.top_k]
        shares = np.exp(np.take_along_axis(logits - logits.max(axis=1, keepdims=True), picks, axis=1))
        return [np.hstack([picks.astype(shares.dtype), shares / shares.sum(axis=1, keepdims=True)])]


@dataclass(frozen=True, kw_only=True)
class SharedGate(Node):
    """Scales each row of a shared expert's inner values by a sigmoid of the layer's input, its second input.

    Models scale the expert's result. Scaling ahead of the down projection gives the same, and needs no sum.
    """

    @property
    def weights(self) -> tuple[Weight, ...]:
        width = self.inputs[1].width
        return (Weight(f"{self.name}.weight", "scale", (1, width), (Span(0, 1), Span(0, width)), BF16),)

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return [inputs[0] * sigmoid(inputs[1] @ fetch(self.weights[0]).T)]


@dataclass(frozen=True, kw_only=True)
class Experts(Node):
    """The weighted sum of each token's experts. A shard has some of the experts, or a slice of each.

    Its inputs are an `Operand`, the routes and, if the layer has a shared expert, the shared expert's result.
    """

    mlp: ExpertMlp
    stored: tuple[ElementType, ...]
    """The type in which each of the `matrices` is stored."""
    routing: Routing
    """The distribution of tokens over experts that the cost assumes.

    The reference follows the real routes.
    """
    own_experts: Span
    own_columns: Span
    repeats_shared: bool = False
    """Whether another shard already adds this part of the shared expert's result, so this one must not."""

    contracts = True

    @property
    def dtype(self) -> ElementType:
        return self.inputs[0].dtype

    @property
    def expert_axis(self) -> Axis:
        return Axis("experts", self.mlp.experts, step=1)

    @property
    def width_axis(self) -> Axis:
        return Axis("expert inner", self.mlp.width, self.dtype.step)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.expert_axis, self.width_axis

    def shard(self, axis: Axis, span: Span) -> Self:
        if axis.name == SHARED_REPLICA:
            return replace(self, repeats_shared=span.start > 0)
        if axis == self.expert_axis:
            return replace(self, own_experts=span)
        return replace(self, own_columns=span) if axis == self.width_axis else self

    @property
    def is_partial(self) -> bool:
        return (self.own_experts, self.own_columns) != (self.expert_axis.whole, self.width_axis.whole)

    @property
    def adds_shared(self) -> bool:
        """Whether the last input is a shared expert's result. Otherwise it is the routes, which are FP32."""
        return self.inputs[-1].dtype == BF16

    @cached_property
    def matrices(self) -> tuple[Weight, ...]:
        """The weights of any gate, the up and the down projection, each stacked over the experts."""
        experts, width, hidden = self.mlp.experts, self.mlp.width, self.inputs[0].width
        up = (experts, width, hidden), (self.own_experts, self.own_columns, Span(0, hidden))
        down = (experts, hidden, width), (self.own_experts, Span(0, hidden), self.own_columns)
        sides = ({"gate": up} if self.mlp.activation in GATED else {}) | {"up": up, "down": down}
        return tuple(
            Weight(f"{self.name}.{name}_proj.weight", "experts", shape, spans, dtype)
            for (name, (shape, spans)), dtype in zip(sides.items(), self.stored, strict=True)
        )

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (*with_scales(self.matrices), *(_bias_of(m) for m in self.matrices if self.mlp.bias))

    def flop(self, rows: Span) -> Quantity:
        return 2 * rows.size * self.mlp.top_k * sum(m.size for m in self.matrices) // self.mlp.experts

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        x = widened(self.inputs[0], inputs, fetch)
        picks, shares = np.split(inputs[-1 - self.adds_shared], 2, axis=1)
        *ups, down = (fetch_widened(matrix, fetch) for matrix in self.matrices)
        *up_biases, down_bias = (
            fetch(_bias_of(m)) if self.mlp.bias else np.zeros((len(down), 1)) for m in self.matrices
        )
        y = inputs[-1].copy() if self.adds_shared and not self.repeats_shared else np.zeros_like(x)
        for index, expert in enumerate(range(*self.own_experts)):
            tokens, slots = np.nonzero(picks == expert)
            product = [x[tokens] @ up[index].T + bias[index] for up, bias in zip(ups, up_biases, strict=True)]
            inner = requantised(activated(self.mlp.activation, np.hstack(product)), self.dtype)
            # Of the shards of an expert's width, only the first adds its last bias.
            result = inner @ down[index].T + down_bias[index] * (self.own_columns.start == 0)
            y[tokens] += shares[tokens, slots, None] * result
        return [y]


def _bias_of(matrix: Weight) -> Weight:
    return Weight(
        f"{matrix.name.removesuffix('weight')}bias", "bias", matrix.shape[:2], matrix.spans[:2], BF16
    )
