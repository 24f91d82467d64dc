"""Micro-batching: layers on devices in order, and one cuBLAS launch for each chunk of rows and layer."""

from collections.abc import Sequence

from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Section, Shard
from ctaflow.sim.strategies.splitting import Load, assign
from ctaflow.sim.strategies.stages import stages_of
from ctaflow.sim.strategies.strategy import Options, Strategy, chunk_options, needs_devices, split_options


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    settings, stages = case.settings, stages_of(nodes)
    axes = [stage[0].outputs[0].axis for stage in stages]
    loads = [Load(axis.whole, stage[0].flop(Span(0, 1))) for stage, axis in zip(stages, axes, strict=True)]
    pieces = assign(loads, range(case.devices), case.placement[0].sms, settings.split or "layers")
    placed = (
        Placed(stage, tuple(Shard(device, cuts=((axis, span),)) for device, span in own))
        for stage, axis, own in zip(stages, axes, pieces, strict=True)
    )
    return [Section(tuple(placed), settings.chunk_rows, settings.handoff or "copy")]


def options(case: Case) -> Options:
    return {**split_options(case), **chunk_options(case), "handoff": ("direct", "copy")}


MICROBATCH = Strategy("microbatch", place, options, needs_devices)
