"""CTA-pipelining: all layers run at once, and each tile goes straight to the devices that read it."""

from collections.abc import Sequence

from ctaflow.sim.case import Case
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Section
from ctaflow.sim.strategies.stages import stages_of
from ctaflow.sim.strategies.strategy import Options, Strategy, split_options, tiling_options
from ctaflow.sim.strategies.tiled_chain import place_chain


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    return [Section(tuple(place_chain(case, stages_of(nodes), range(case.devices))))]


def options(case: Case) -> Options:
    return {**split_options(case), **tiling_options(case)}


PIPELINE = Strategy("pipeline", place, options, takes_user_kernels=True)
