"""Splits an RMS norm between the GEMMs on either side of it, so that it needs no pass of its own.

The GEMM before it sums the squares of its output. The one after has the norm's weights folded into its own,
and scales each row of its result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctaflow.sim.arrays import Floats
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Add, Norm
from ctaflow.sim.graph.linear import Bias, Linear
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.tensors import FP32, Axis, Part, Weight

SQUARED_COLUMNS = 128
"""Each sum of squares covers this many columns, so that no tile shares one with another."""


@dataclass(frozen=True, kw_only=True)
class SquareSums(Node):
    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        starts = np.arange(0, self.inputs[0].width, SQUARED_COLUMNS)
        return [np.add.reduceat(inputs[0] ** 2, starts, axis=1)]


@dataclass(frozen=True, kw_only=True)
class FoldedNorm(Node):
    """An RMS norm of its first input, given that input's `SquareSums`."""

    norm: Norm

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.norm.weights

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        x, sums = inputs
        mean = sums.sum(axis=1, keepdims=True) / x.shape[1]
        return [x * fetch(self.weights[0]) / np.sqrt(mean + self.norm.epsilon)]


def fold_norms(nodes: Sequence[Node]) -> list[Node]:
    """Folds each norm that has a layer with its residual before it, and a layer after it."""
    folded = list(nodes[:2])
    for update, before, node, after in zip(nodes, nodes[1:], nodes[2:], [*nodes[3:], None], strict=False):
        between = isinstance(update, Linear | Bias) and isinstance(before, Add) and isinstance(after, Linear)
        if between and isinstance(node, Norm) and node.kind == "rms":
            x = node.inputs[0]
            sums = replace(x, name=f"{x.name} squares", dtype=FP32, parts=(Part(group=SQUARED_COLUMNS),))
            folded.append(SquareSums(name=f"{node.name}.squares", inputs=(x,), outputs=(sums,)))
            node = FoldedNorm(name=node.name, inputs=(x, sums), outputs=node.outputs, norm=node)
        folded.append(node)
    return folded
