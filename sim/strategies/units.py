"""Cuts a Graph's nodes into the units that layouts place: layers, stages and pairs of linear layers."""

from bisect import bisect
from collections.abc import Sequence
from functools import partial
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.graph.folding import FoldedQuantise, SquareSums
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import Axis


def layers_of(nodes: Sequence[Node]) -> list[Sequence[Node]]:
    """Cuts a decoder's nodes into layers, each of which ends with its second residual addition."""
    return [nodes[start:stop] for start, stop in pairwise([0, *past_residuals(nodes)[1::2]])]


def past_residuals(nodes: Sequence[Node]) -> list[int]:
    """Returns the index just past each residual addition, including any nodes of a folded norm behind it."""
    is_part = [isinstance(node, Add | SquareSums | FoldedQuantise) for node in nodes]
    return [
        end for end, (own, following) in enumerate(pairwise([*is_part, False]), 1) if own and not following
    ]


def stages_of(nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """Cuts an MLP's nodes into stages.

    A stage is a linear layer with the nodes behind it that shard by the same columns, or a lone node that
    can't be sharded.
    """
    stages: list[tuple[Node, ...]] = []
    for node in nodes:
        if stages and not node.contracts and (axis_of(stages[-1]) in node.axes or isinstance(node, Quantise)):
            stages[-1] += (node,)
        else:
            stages.append((node,))
    return stages


def lead_in(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Returns the nodes ahead of the first linear layer, which are a norm and quantising."""
    return tuple(takewhile(lambda node: not node.contracts, nodes))


def axis_of(stage: Sequence[Node]) -> Axis | None:
    """Returns the axis of a stage's output, if the stage may be sharded along it."""
    axis = stage[0].outputs[0].axis
    return axis if axis in stage[0].axes else None


class Pair(NamedTuple):
    """Megatron's unit: a stage that is sharded by columns, and the linear layer that sums over the shards."""

    axis: Axis
    first: tuple[Node, ...]
    summing: tuple[Node, ...]
    """The layer that sums over the shards. It is empty if an MLP ends with `first`."""
    rest: tuple[Node, ...]
    """The nodes that follow the sum, up to the next pair."""

    @property
    def experts(self) -> Experts | None:
        return next((node for node in self.summing if isinstance(node, Experts)), None)

    @property
    def has_attention(self) -> bool:
        return any(node.mixes_tokens for node in self.first)


def pairs_of(nodes: Sequence[Node]) -> list[Pair]:
    """Cuts nodes that start with a linear layer into pairs.

    Where there are residual additions, the first and the last linear layer between two of them make a pair.
    """
    starts = [index for index, node in enumerate(nodes) if node.contracts]
    if residuals := [index for index, node in enumerate(nodes) if isinstance(node, Add)]:
        runs = (list(run) for _, run in groupby(starts, partial(bisect, residuals)))
        starts = [index for run in runs for index in (run[0], run[-1])]
    starts += [len(nodes)] * 2
    return [
        Pair(
            nodes[second].inputs[0].axis if second < len(nodes) else nodes[first].outputs[0].axis,
            tuple(nodes[first:second]),
            tuple(nodes[second : second + 1]),
            tuple(nodes[second + 1 : following]),
        )
        for first, second, following in zip(starts[::2], starts[1::2], starts[2::2], strict=False)
        if first < len(nodes)
    ]
