"""Context parallelism: every device holds all the weights, and works on a share of the rows.

Under a causal mask later rows cost more, so their shares are shorter. Keys and values go only onward.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise

from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Share, Span
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.plan.placement import Placed, Section, Shard, by_rows
from ctaflow.sim.strategies.experts import dispatched
from ctaflow.sim.strategies.strategy import Options, Strategy, needs_devices

_ROW_STEP = 16


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    workload, devices = case.workload, case.devices
    shards = (
        by_rows(range(devices)) if workload.scope == "mlp" else _balanced(workload.whole_model(), devices)
    )
    sections = []
    for is_sharded, run in groupby(
        nodes, lambda node: bool(case.settings.expert_split) and isinstance(node, Experts)
    ):
        own = tuple(run)
        if is_sharded and isinstance(own[0], Experts):
            sections.append(dispatched(case, own[0], shards))
        else:
            sections.append(Section((Placed(own, shards),)))
    return sections


def options(case: Case) -> Options:
    """Experts are sharded only if that is asked for."""
    return {"expert_split": (None,)} if case.workload.has_experts else {}


@lru_cache(maxsize=8)
def _balanced(whole: Workload, devices: int) -> tuple[Shard, ...]:
    """Shares with equal FLOP, in the whole model, so that they are the same for any number of its layers."""
    assert whole.decoder is not None
    tokens, graph, counts = whole.tokens, whole.graph, Counter(whole.decoder.layers)
    blocks = dict(zip(whole.decoder.layers, graph.blocks, strict=True))
    nodes = [(1, node) for node in graph.tail]
    nodes += [(count, node) for layer, count in counts.items() for node in blocks[layer]]
    parts = max(tokens // _ROW_STEP, devices)

    def flop(length: int) -> int:
        return sum(count * node.flop(Span(0, tokens * length // parts)) for count, node in nodes)

    edges = [0]
    for device in range(1, devices):
        edge = bisect_left(range(parts), flop(parts) * device / devices, key=flop)
        edges.append(min(max(edge, edges[-1] + 1), parts - devices + device))
    spans = pairwise([*edges, parts])
    return tuple(
        Shard(device, Share(start, parts, stop - start)) for device, (start, stop) in enumerate(spans)
    )


def redundant(case: Case) -> str | None:
    workload = case.workload
    if workload.scope == "mlp":
        return needs_devices(case) or "it needs the whole model on every GPU, and only an MLP is known"
    return needs_devices(case)


CONTEXT = Strategy("context", place, options, redundant, replicates_weights=True)
