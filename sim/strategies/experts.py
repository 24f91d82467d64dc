"""Shards a layer's experts: by expert, or each of them by its width."""

from collections.abc import Sequence
from dataclasses import replace

from ctaflow.sim.case import Case
from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.graph.tensors import Axis
from ctaflow.sim.plan.placement import Placed, Section, Shard
from ctaflow.sim.strategies.splitting import equal_shards
from ctaflow.sim.strategies.stages import Pair
from ctaflow.sim.strategies.strategy import Options


def expert_options(case: Case) -> Options:
    return {"expert_split": ("width", "expert")} if case.workload.has_experts else {}


def pair_shards(case: Case, pair: Pair, devices: Sequence[int]) -> tuple[Shard, ...]:
    """Where all devices have all rows. A shared expert is cut by its width, among the same devices."""
    if not (pair.summing and isinstance(experts := pair.summing[0], Experts)):
        return equal_shards(pair.axis, devices)
    shared = [node.inputs[0].axis for node in pair.first if node.outputs[0].name == experts.inputs[-1].name]
    axes = [_axis(case, experts), *(shared if experts.adds_shared else ())]
    count = min(len(equal_shards(axis, devices)) for axis in axes)
    return tuple(
        Shard(same[0].device, cuts=tuple(cut for shard in same for cut in shard.cuts))
        for same in zip(*(equal_shards(axis, devices[:count]) for axis in axes), strict=True)
    )


def dispatched(case: Case, experts: Experts, rows: tuple[Shard, ...]) -> Section:
    """Where rows are sharded. They go to their experts and back, where a shared expert is added."""
    placed = [Placed((experts,), equal_shards(_axis(case, experts), range(case.devices)))]
    if experts.adds_shared:
        *routed, shared = experts.inputs
        add = Add(
            name=f"{experts.name}.with_shared", inputs=(*experts.outputs, shared), outputs=experts.outputs
        )
        placed = [replace(placed[0], nodes=(replace(experts, inputs=tuple(routed)),)), Placed((add,), rows)]
    return Section(tuple(placed), transport="all_to_all")


def _axis(case: Case, experts: Experts) -> Axis:
    return experts.expert_axis if case.settings.expert_split == "expert" else experts.width_axis
