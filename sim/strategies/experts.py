"""Shards a layer's experts, either by expert or each of them by its width."""

from dataclasses import replace
from math import gcd

from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.experts import SHARED_REPLICA, Experts
from ctaflow.sim.graph.tensors import Axis
from ctaflow.sim.plan.placement import Placed, PlacedSection, Shard
from ctaflow.sim.strategies.layout import Layout
from ctaflow.sim.strategies.splitting import equal_shards
from ctaflow.sim.strategies.units import Pair


def expert_shards(layout: Layout, pair: Pair, experts: Experts) -> tuple[Shard, ...]:
    """Shards the experts within the first group, whose ranks all have the same rows.

    A shared expert is cut by its width. If it has fewer blocks of scales than there are ranks, it is cut into
    fewer shards, and several ranks compute each one.
    """
    routed = equal_shards(_axis(layout, experts), range(layout.size))
    if not experts.adds_shared:
        return routed
    (width,) = (node.inputs[0].axis for node in pair.first if node.outputs[0].name == experts.inputs[-1].name)
    shared = equal_shards(width, range(len(routed)))
    shared = equal_shards(width, range(gcd(len(shared), len(routed))))
    replicas = Axis(SHARED_REPLICA, len(routed) // len(shared), step=1)
    shards = []
    for rank, shard in enumerate(routed):
        replica, part = divmod(rank, len(shared))
        cuts = (*shard.cuts, *shared[part].cuts, (replicas, Span(replica, replica + 1)))
        shards.append(shard._replace(cuts=cuts))
    return tuple(shards)


def exchanged(layout: Layout, pair: Pair, experts: Experts, owners: tuple[Shard, ...]) -> list[PlacedSection]:
    """Places an expert layer with its experts sharded over all devices.

    An all-to-all takes tokens to their experts and back. The other nodes run on `owners`, which hold the
    rows.
    """
    shards = equal_shards(_axis(layout, experts), range(layout.groups * layout.size))
    placed = [Placed((experts,), shards)]
    if experts.adds_shared:
        *routed, shared = experts.inputs
        add = Add(
            name=f"{experts.name}.with_shared", inputs=(*experts.outputs, shared), outputs=experts.outputs
        )
        placed = [Placed((replace(experts, inputs=tuple(routed)),), shards), Placed((add,), owners)]
    before, after = (PlacedSection((Placed(nodes, owners),)) for nodes in (pair.first, pair.rest))
    return [before, PlacedSection(tuple(placed), transport="all_to_all"), after]


def _axis(layout: Layout, experts: Experts) -> Axis:
    return experts.expert_axis if layout.experts == "expert" else experts.width_axis
