"""The units that strategies place, found from the nodes' axes alone."""

from bisect import bisect
from collections.abc import Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import NamedTuple

from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import Axis


def stages_of(nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    """A linear layer with what follows it along its output's axis, or a node that can't be sharded."""
    stages: list[tuple[Node, ...]] = []
    for node in nodes:
        if stages and not node.contracts and (axis_of(stages[-1]) in node.axes or isinstance(node, Quantise)):
            stages[-1] += (node,)
        else:
            stages.append((node,))
    return stages


def lead_in(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """What comes ahead of the first linear layer: a norm, and quantising."""
    return tuple(takewhile(lambda node: not node.contracts, nodes))


def axis_of(stage: Sequence[Node]) -> Axis | None:
    """The axis of its output, if it may be sharded along that."""
    axis = stage[0].outputs[0].axis
    return axis if axis in stage[0].axes else None


class Pair(NamedTuple):
    """Megatron's unit: a stage that is sharded by columns, and the layer that sums over those."""

    axis: Axis
    first: tuple[Node, ...]
    summing: tuple[Node, ...]
    """Empty if the chain ends with `first`."""
    rest: tuple[Node, ...]
    """What follows the sum, up to the next pair."""


def pairs_of(nodes: Sequence[Node]) -> list[Pair]:
    """The nodes must start with a linear layer. Between residuals, the first and the last make one pair."""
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
