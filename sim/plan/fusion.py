"""Groups placed nodes into kernels, and works out where each kernel's results are needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import ALL_ROWS
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Tensor
from ctaflow.sim.ops import OPERATIONS
from ctaflow.sim.ops.collective import FusedAllReduce
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.ops.regions import Buffer, Region
from ctaflow.sim.plan.placement import Placed, PlacedSection, Shard


def region_of(tensor: Tensor, shard: Shard) -> Region:
    """Returns the shard's rows of a tensor on its device, in a buffer with just the tensor's columns."""
    rows = shard.share if tensor.last_row else ALL_ROWS
    buffer = Buffer(tensor.name, shard.device, tensor.columns, tensor.dtype, rows)
    return Region(buffer, tensor.columns, shard.share, shard.stripe)


class Task:
    """One shard of a group: an operation whose buffers are yet to be chosen."""

    def __init__(self, nodes: Sequence[Node], shard: Shard) -> None:
        for axis, span in shard.cuts:
            nodes = [node.shard(axis, span) for node in nodes]
        self.nodes, self.shard = tuple(nodes), shard
        self.reads: dict[str, Region] = {}
        self.writes: dict[str, Region] = {}
        for node in nodes:
            for tensor in (tensor for tensor in node.inputs if tensor.name not in self.writes):
                picks_last_tokens = node.outputs[0].last_row and not tensor.last_row
                reads_others = node.looks_back(tensor) or picks_last_tokens
                share = shard.history if shard.history and reads_others else shard.share
                self.reads[tensor.name] = region_of(tensor, shard._replace(share=share))
            self.writes |= {t.name: region_of(t, shard) for t in node.outputs}


@dataclass
class Group:
    """Nodes that one kind of operation computes in one launch."""

    kind: type[Operation]
    nodes: tuple[Node, ...]
    placed: Placed
    tasks: list[Task]
    """One Task for each shard. The list is empty if the group runs wherever its input turns out to lie."""
    needs: dict[str, list[Region]] = field(default_factory=dict)
    """For each tensor that leaves the group, where it will be read. An empty list means anywhere."""

    @property
    def is_partial(self) -> bool:
        """Whether each shard computes only a partial sum of the group's output."""
        return any(node.is_partial for task in self.tasks[:1] for node in task.nodes)

    @property
    def result(self) -> tuple[Shard, ...]:
        """Returns where the case's `io` wants the group's output, or nothing if `io` doesn't say."""
        return self.placed.result if self.nodes[-1] is self.placed.nodes[-1] else ()


def fuse(sections: Sequence[PlacedSection]) -> list[list[Group]]:
    """Returns the groups of each section. It walks the groups backwards to find who reads each result."""
    fused = [[group for placed in section.placed for group in _groups(placed)] for section in sections]
    wanted: dict[str, list[Region]] = {}
    for group in reversed([group for groups in fused for group in groups]):
        for node in group.nodes:
            for name in (tensor.name for tensor in node.outputs):
                if name in wanted or node is group.nodes[-1]:
                    group.needs.setdefault(name, wanted.pop(name, []))
        output = group.nodes[-1].outputs[0]
        if group.result:
            group.needs[output.name] = [region_of(output, shard) for shard in group.result]
        for task in reversed(group.tasks):
            for name, region in task.reads.items():
                wanted.setdefault(name, []).insert(0, region)
        if not group.tasks:  # Such a group's input is best made where its output is needed.
            source, *others = Task(group.nodes, Shard(0)).reads
            wanted[source] = [*group.needs[output.name], *wanted.get(source, [])]
            wanted |= {name: wanted.get(name, []) for name in others}
    return fused


def _groups(placed: Placed) -> Iterator[Group]:
    """Cuts placed nodes into groups. Each goes to the first kind of operation that can fuse its nodes."""
    kinds = (FusedAllReduce,) if placed.with_sum else tuple(OPERATIONS)
    nodes = placed.nodes
    while nodes:
        counts = ((kind, kind.fusable(nodes, placed.tiling)) for kind in _fusing(type(nodes[0]), kinds))
        kind, count = next((each for each in counts if each[1]), (None, 0))
        if kind is None:
            raise InputError(
                f"no operation {'' if placed.tiling else 'outside a pipeline '}computes {nodes[0].name!r} "
                f"({type(nodes[0]).__name__}), so it has no cost"
            )
        yield Group(kind, nodes[:count], placed, [Task(nodes[:count], shard) for shard in placed.shards])
        nodes = nodes[count:]


@cache
def _fusing(node: type[Node], kinds: tuple[type[Operation], ...]) -> list[type[Operation]]:
    """Returns the kinds of operation whose pattern has this kind of node."""
    return [kind for kind in kinds if issubclass(node, kind.pattern)]
