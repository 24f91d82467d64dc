"""Folds an RMS norm into the GEMMs on either side of it, so that it needs no pass of its own.

The first GEMM sums the squares of its output. The second has the norm's weights multiplied into its own, and
scales each row of its result. Quantised weights would have to be rounded again for that, so in FP8 the first
GEMM applies the norm's weights while it quantises.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ctaflow.sim.arrays import Floats
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Add, Norm
from ctaflow.sim.graph.linear import Bias, Linear
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.quantise import Quantise, in_blocks
from ctaflow.sim.graph.tensors import BF16, FP32, Axis, Part, Weight

SQUARED_COLUMNS = 128
"""Each sum of squares covers this many columns, so that no tile shares one with another."""


@dataclass(frozen=True, kw_only=True)
class SquareSums(Node):
    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return [in_blocks(inputs[0] ** 2, SQUARED_COLUMNS).sum(axis=2)]


@dataclass(frozen=True, kw_only=True)
class FoldedQuantise(Quantise):
    """Quantises its input times a norm's weights.

    The rows aren't normed yet, so it has its own fixed scale.
    """

    norm: Norm

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.norm.weights[0]._replace(spans=(self.inputs[0].columns,)), *super().weights

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return super().compute([inputs[0] * fetch(self.weights[0])], fetch, rows)


@dataclass(frozen=True, kw_only=True)
class FoldedNorm(Node):
    """Finishes an RMS norm, given the `SquareSums`. A quantised input already has the norm's weights."""

    norm: Norm

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.norm.weights if self.inputs[0].dtype == BF16 else ()

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        x, sums = inputs
        mean = sums.sum(axis=1, keepdims=True) / x.shape[1]
        return [x * (fetch(*self.weights) if self.weights else 1) / np.sqrt(mean + self.norm.epsilon)]


def fold_norms(nodes: Sequence[Node]) -> list[Node]:
    """Folds each RMS norm that comes after a linear layer's residual and ahead of another linear layer."""
    folded, rest = list(nodes[:2]), list(nodes[2:])
    while rest:
        node, (update, residual) = rest.pop(0), folded[-2:]
        reader = next((index for index, each in enumerate(rest) if not isinstance(each, Quantise)), None)
        follows_layer = isinstance(update, Linear | Bias) and isinstance(residual, Add)
        is_rms = isinstance(node, Norm) and node.kind == "rms"
        if follows_layer and is_rms and reader is not None and isinstance(layer := rest[reader], Linear):
            assert isinstance(node, Norm)
            folded += _folded(node, layer)
            del rest[: reader + 1]
        else:
            folded.append(node)
    return folded


@lru_cache(maxsize=256)  # Each setting that the planner tries then gets the same nodes, with their shards.
def _folded(norm: Norm, layer: Linear) -> tuple[Node, ...]:
    """Returns the nodes that replace the norm, any quantising, and the linear layer."""
    x, dtype = norm.inputs[0], layer.inputs[0].dtype
    sums = replace(x, name=f"{x.name} squares", dtype=FP32, parts=(Part(group=SQUARED_COLUMNS),))
    ahead: list[Node] = [SquareSums(name=f"{norm.name}.squares", inputs=(x,), outputs=(sums,))]
    if dtype != BF16:
        ahead.append(FoldedQuantise.of(norm.name, x, dtype, norm=norm))
    values, *scales = (x,) if dtype == BF16 else ahead[-1].outputs
    normed = replace(values, name=layer.inputs[0].name)
    scaling = FoldedNorm(name=norm.name, inputs=(values, sums), outputs=(normed,), norm=norm)
    return *ahead, scaling, replace(layer, inputs=(normed, *scales))
