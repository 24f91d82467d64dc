"""Tensor parallelism, as in Megatron: each pair of layers is split by columns and then by rows."""

from collections.abc import Sequence

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.graph.node import Node
from ctaflow.sim.ops.collective import FusedAllReduce
from ctaflow.sim.plan.placement import Placed, Section
from ctaflow.sim.strategies.experts import expert_options, pair_shards
from ctaflow.sim.strategies.stages import pairs_of
from ctaflow.sim.strategies.strategy import Options, Strategy, chunk_options, needs_devices


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    """With `chunk_rows`, each chunk's all-reduce runs on a second stream, beside the next chunk's kernels.

    In a decoder it then takes the residual and the norm with it, as in TokenWeave. An MLP's input arrives
    on that stream too, chunk by chunk. One chunk has nothing to hide behind, and so is plain TP.
    """
    chunk_rows, pairs, sections = case.settings.chunk_rows, pairs_of(nodes), []
    is_mlp = case.workload.scope == "mlp"
    if is_mlp and chunk_rows and chunk_rows >= case.workload.tokens:
        chunk_rows = None
    shards = [pair_shards(case, pair, range(case.devices)) for pair in pairs]
    # Each rank keeps the residual of its own rows only, so all sums must be fused, among the same ranks.
    fused = (
        bool(chunk_rows)
        and case.devices > 1
        and all(
            len(own) == case.devices and 0 < FusedAllReduce.fusable(pair.rest, None) == len(pair.rest)
            for pair, own in zip(pairs, shards, strict=True)
        )
    )
    for pair, own in zip(pairs, shards, strict=True):
        placed = [Placed(pair.first + pair.summing, own)]
        if pair.rest:
            placed.append(Placed(pair.rest, stream="collective" if chunk_rows else "main", with_sum=fused))
        sections.append(
            Section(tuple(placed), chunk_rows, "rooted" if is_mlp and chunk_rows else "collective")
        )
    return sections


def overlap_options(case: Case) -> Options:
    """A decoder's sums have half a layer to hide behind, so a few chunks are enough."""
    if case.workload.scope == "mlp":
        return chunk_options(case)
    sizes = (ceil_div(case.workload.tokens, 128 * count) * 128 for count in (2, 3, 4))
    return {"chunk_rows": tuple(dict.fromkeys(sizes)), **expert_options(case)}


TP = Strategy("tp", place, expert_options, needs_devices)
TP_OVERLAP = Strategy("tp_overlap", place, overlap_options, needs_devices)
