"""Tensor parallelism between groups of devices, and within each group a pipeline of two layers."""

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.strategies.block import Block
from ctaflow.sim.strategies.builder import Layout
from ctaflow.sim.strategies.cublas_layers import add_bias
from ctaflow.sim.strategies.movement import collective, gather, whole
from ctaflow.sim.strategies.splitting import shards
from ctaflow.sim.strategies.strategy import Options, Strategy, split_options, tiling_options
from ctaflow.sim.strategies.tiled_chain import Step, TiledChain


def add_layers(block: Block) -> Layout:
    builder = block.builder
    layout: Layout = ()
    for turn, first in enumerate(block.layers[::2]):
        chains = _chains(block, first, backwards=turn % 2 == 1)
        readers = [device for chain in chains for device in chain.readers]
        layout = layout or block.input(readers)
        builder.begin_phase()
        source = gather(builder, layout, whole(readers), for_io=turn == 0)
        builder.begin_phase()
        if first == block.layers[-1]:
            return chains[0].add(source, block.output_places)
        partials = [chain.add(source) for chain in chains]
        builder.begin_phase()
        # Every group cuts the second layer alike, so each cut is summed among the devices that hold it.
        sums = [collective(builder, "all_reduce", ranks) for ranks in zip(*partials, strict=True)]
        layout = tuple(region for regions in sums for region in regions)
        add_bias(block, first + 1, layout)
    return layout


def _chains(block: Block, first: int, *, backwards: bool) -> list[TiledChain]:
    """Every other pair of layers runs backwards through its group, and so starts where the last one ended."""
    devices, groups = block.case.devices, block.case.settings.groups or 1
    if first == block.layers[-1]:
        return [TiledChain(block, [Step(first, block.columns(first))], range(devices))]
    size = devices // groups
    step = block.tile(first).n // block.workload.layers[first].projections
    chains = []
    for group, span in enumerate(shards(block.columns(first), groups, step)):
        members = range(group * size, (group + 1) * size)
        steps = [Step(first, span), Step(first + 1, block.columns(first + 1), partial=True)]
        chains.append(TiledChain(block, steps, members[::-1] if backwards else members))
    return chains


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


HYBRID = Strategy("hybrid", add_layers, options, redundant)
