"""Tensor parallelism between groups of devices, and within each group a pipeline of two layers."""

from collections.abc import Sequence
from dataclasses import replace

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Section
from ctaflow.sim.strategies.splitting import equal_spans
from ctaflow.sim.strategies.stages import Pair, pairs_of
from ctaflow.sim.strategies.strategy import Options, Strategy, split_options, tiling_options
from ctaflow.sim.strategies.tiled_chain import place_chain, tile_step, tiling


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    """Every other pair of layers runs backwards through its group, and so starts where the last one ended."""
    return [
        Section(tuple(_place_pair(case, pair, backwards=turn % 2 == 1)))
        for turn, pair in enumerate(pairs_of(nodes))
    ]


def _place_pair(case: Case, pair: Pair, *, backwards: bool) -> list[Placed]:
    if not pair.summing:
        return place_chain(case, [pair.first], range(case.devices))
    groups = case.settings.groups or 1
    size, step = case.devices // groups, tile_step(pair.first[0], tiling(case, first=True).tile)
    chains = []
    for group, span in enumerate(equal_spans(pair.axis.whole, groups, step)):
        members = range(group * size, (group + 1) * size)[:: -1 if backwards else 1]
        chains.append(place_chain(case, [pair.first, pair.summing], members, (pair.axis, span)))
    placed = [
        replace(stage[0], shards=tuple(shard for each in stage for shard in each.shards))
        for stage in zip(*chains, strict=True)
    ]
    return [*placed, Placed(pair.rest)] if pair.rest else placed


def _proper_groups(case: Case) -> list[int]:
    """From pairs, as in the paper, to two groups."""
    return [groups for groups in range(case.devices // 2, 1, -1) if case.devices % groups == 0]


def options(case: Case) -> Options:
    if (groups := case.settings.groups) and case.devices % groups:
        raise InputError(f"groups is {groups}, which does not divide the {case.devices} devices")
    splits = ("balanced", "layers") if case.devices % 4 == 0 else split_options(case)["split"]
    return {"split": splits, "groups": _proper_groups(case) or [1], **tiling_options(case)}


def redundant(case: Case) -> str | None:
    if case.settings.groups or (_proper_groups(case) and case.workload.depth > 1):
        return None
    return "it needs two layers and at least two equal groups of two devices"


HYBRID = Strategy("hybrid", place, options, redundant)
