"""Micro-batching: layers on devices in order, and one cuBLAS launch for each chunk of rows and layer."""

from collections.abc import Sequence
from functools import partial

from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Section, Shard
from ctaflow.sim.strategies.ring import place_ring, place_stages, ring_options, stage_groups
from ctaflow.sim.strategies.splitting import Load, assign
from ctaflow.sim.strategies.stages import stages_of
from ctaflow.sim.strategies.strategy import Options, Strategy, chunk_options, needs_devices, split_options

_LAYER_CHUNKS = (512, 128, 256, 384, 768, 1024, 1536, 2048, 4096)
_MOST_LAYER_CHUNKS = 64


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    settings = case.settings
    if case.workload.scope != "mlp":
        place_layer = partial(place_stages, case, tiling=lambda projection: None)
        return place_ring(
            case, nodes, stage_groups(case), place_layer, settings.chunk_rows or 1, settings.handoff or "copy"
        )
    stages = stages_of(nodes)
    axes = [stage[0].outputs[0].axis for stage in stages]
    loads = [
        Load(axis.whole, stage[0].flop(Span(0, 1)), least_step=axis.step)
        for stage, axis in zip(stages, axes, strict=True)
    ]
    pieces = assign(loads, range(case.devices), case.placement[0].sms, settings.split or "layers")
    placed = (
        Placed(stage, tuple(Shard(device, cuts=((axis, span),)) for device, span in own))
        for stage, axis, own in zip(stages, axes, pieces, strict=True)
    )
    return [Section(tuple(placed), settings.chunk_rows, settings.handoff or "copy")]


def options(case: Case) -> Options:
    if case.workload.scope == "mlp":
        return {**split_options(case), **chunk_options(case), "handoff": ("direct", "copy")}
    tokens = case.workload.tokens
    sizes = dict.fromkeys(min(size, tokens) for size in _LAYER_CHUNKS if size * _MOST_LAYER_CHUNKS >= tokens)
    return {
        **ring_options(case, 512),
        "chunk_rows": tuple(sizes) or chunk_options(case)["chunk_rows"],
        "handoff": ("copy", "direct")[: 1 + (case.devices > 1)],
    }


MICROBATCH = Strategy("microbatch", place, options, needs_devices, period=stage_groups)
