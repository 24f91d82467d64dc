"""CTA-pipelining: all layers run at once, and each tile goes straight to the devices that read it."""

from collections.abc import Sequence
from functools import partial

from ctaflow.sim.case import Case
from ctaflow.sim.graph.folding import fold_norms
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Section
from ctaflow.sim.strategies.bands import band_options, band_rows, band_tiling, fuses_layers, unfit_for_layers
from ctaflow.sim.strategies.ring import place_ring, place_stages, ring_options, stage_groups
from ctaflow.sim.strategies.stages import stages_of
from ctaflow.sim.strategies.strategy import Options, Strategy, split_options, tiling_options
from ctaflow.sim.strategies.tiled_chain import place_chain


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    if case.workload.scope == "mlp":
        return [Section(tuple(place_chain(case, stages_of(nodes), range(case.devices))))]
    fused = fuses_layers(case, nodes)
    place_layer = partial(place_stages, case, tiling=partial(band_tiling, case, fused))
    nodes = fold_norms(nodes) if fused else nodes
    return place_ring(case, nodes, stage_groups(case), place_layer, band_rows(case), "direct")


def options(case: Case) -> Options:
    if case.workload.scope == "mlp":
        return {**split_options(case), **tiling_options(case)}
    return {**ring_options(case, 256), **band_options(case)}


PIPELINE = Strategy("pipeline", place, options, unfit_for_layers, stage_groups, takes_user_kernels=True)
