"""Pipelining and tensor parallelism together, with the devices in `groups` groups.

An MLP is sharded between the groups, and each pipelines its shard of a pair of layers, as in the paper. A
decoder's layers are pipelined from group to group, and each is sharded within its group.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Section, whole
from ctaflow.sim.strategies.bands import band_options, band_rows, band_tiling, fuses_layers, unfit_for_layers
from ctaflow.sim.strategies.experts import expert_options, pair_shards
from ctaflow.sim.strategies.ring import RING_SPLITS, Projection, place_ring
from ctaflow.sim.strategies.splitting import equal_spans
from ctaflow.sim.strategies.stages import Pair, lead_in, pairs_of
from ctaflow.sim.strategies.strategy import Options, Strategy, split_options, tiling_options
from ctaflow.sim.strategies.tiled_chain import place_chain, tile_step, tiling

_PAIRED: tuple[tuple[Projection, Projection], ...] = (("qkv", "output"), ("up", "down"))


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    """Every other pair of layers runs backwards through its group, and so starts where the last one ended."""
    if case.workload.scope != "mlp":
        place_layer = partial(_place_layer, case, fuses_layers(case, nodes))
        return place_ring(case, nodes, case.settings.groups or 1, place_layer, band_rows(case), "copy")
    return [
        Section(tuple(_place_pair(case, pair, backwards=turn % 2 == 1)))
        for turn, pair in enumerate(pairs_of(nodes))
    ]


def _place_layer(case: Case, fused: bool, layer: Sequence[Node], devices: range) -> list[Placed]:
    ahead = lead_in(layer)
    placed = [Placed(ahead, whole(devices))] if ahead else []
    for pair, (first, summing) in zip(pairs_of(layer[len(ahead) :]), _PAIRED, strict=True):
        shards = pair_shards(case, pair, devices)
        placed.append(Placed(pair.first, shards, band_tiling(case, fused, first)))
        placed.append(Placed(pair.summing, shards, band_tiling(case, fused, summing)))
        placed.append(Placed(pair.rest, whole(shard.device for shard in shards)))
    return placed


def _place_pair(case: Case, pair: Pair, *, backwards: bool) -> list[Placed]:
    if not pair.summing:
        return place_chain(case, [pair.first], range(case.devices))
    groups = case.settings.groups or 1
    size, step = case.devices // groups, tile_step(pair.first[0], tiling(case, first=True).tile)
    chains = []
    for group, span in enumerate(equal_spans(pair.axis.whole, groups, step, pair.axis.step)):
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
    if case.workload.scope != "mlp":
        ring = {"split": RING_SPLITS, "groups": _proper_groups(case)[:3] or [1]}
        return {**ring, **band_options(case), **expert_options(case)}
    splits = ("balanced", "layers") if case.devices % 4 == 0 else split_options(case)["split"]
    return {"split": splits, "groups": _proper_groups(case) or [1], **tiling_options(case)}


def redundant(case: Case) -> str | None:
    if case.settings.groups or (_proper_groups(case) and case.workload.depth > 1):
        return unfit_for_layers(case)
    return "it needs two layers and at least two equal groups of two devices"


HYBRID = Strategy("hybrid", place, options, redundant, lambda case: case.settings.groups or 1)
