"""Tensor parallelism, as in Megatron: each pair of layers is split by columns and then by rows."""

from collections.abc import Sequence

from ctaflow.sim.case import Case
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Section, Shard
from ctaflow.sim.strategies.splitting import equal_spans
from ctaflow.sim.strategies.stages import pairs_of
from ctaflow.sim.strategies.strategy import Strategy, chunk_options, needs_devices


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    """With `chunk_rows`, each chunk's all-reduce runs on a second stream, beside the next chunk's GEMMs."""
    chunk_rows, sections = case.settings.chunk_rows, []
    for pair in pairs_of(nodes):
        spans = equal_spans(pair.axis.whole, case.devices)
        shards = tuple(Shard(device, cuts=((pair.axis, span),)) for device, span in enumerate(spans))
        placed = [Placed(pair.first + pair.summing, shards)]
        if pair.rest:
            placed.append(Placed(pair.rest, stream="collective" if chunk_rows else "main"))
        sections.append(Section(tuple(placed), chunk_rows, "collective"))
    return sections


TP = Strategy("tp", place, redundant=needs_devices)
TP_OVERLAP = Strategy("tp_overlap", place, chunk_options, needs_devices)
