"""Divides a step's rows among groups of devices: evenly in FLOP, or by whole requests."""

from bisect import bisect_left
from collections import Counter
from functools import lru_cache
from itertools import pairwise

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.geometry import ALL_ROWS, Share, Span
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.strategies.layout import RowShare

_ROW_STEP = 16


@lru_cache(maxsize=32)
def context_shares(workload: Workload, groups: int, size: int) -> tuple[RowShare, ...]:
    """Returns each group's rows under context parallelism, cut so that all groups have equal FLOP.

    Under a causal mask later rows cost more, so their shares are shorter. The FLOP are those of the whole
    model, so the shares are the same for any number of its layers. A decoder's shares each have at least
    `size` parts, so that every rank of a group can take a piece.
    """
    if workload.decoder is None:
        return tuple(RowShare(share, share) for share in ALL_ROWS.pieces(groups))
    batch, graph, counts = workload.batch, workload.whole_model().graph, Counter(workload.decoder.layers)
    blocks = dict(zip(workload.decoder.layers, graph.blocks, strict=True))
    nodes = [(1, node) for node in graph.tail]
    nodes += [(count, node) for layer, count in counts.items() for node in blocks[layer]]
    parts = max(batch.rows // _ROW_STEP, groups * size)

    def flop(length: int) -> int:
        rows = Span(0, batch.rows * length // parts)
        return sum(count * batch.total(node.flop, rows) for count, node in nodes)

    edges = [0]
    for group in range(1, groups):
        edge = bisect_left(range(parts), flop(parts) * group / groups, key=flop)
        edges.append(min(max(edge, edges[-1] + size), parts - (groups - group) * size))

    cut, shares = Share(0, parts, rounds_up=False), []
    for first, stop in pairwise([*edges, parts]):
        request = batch.rows * first // parts // batch.new_tokens
        history = cut.between(min(request * parts // batch.requests, first), stop)
        shares.append(RowShare(cut.between(first, stop), history))
    return tuple(shares)


def request_shares(requests: int, groups: int, size: int) -> tuple[RowShare, ...]:
    """Deals whole requests out to the groups. With too few requests, the last groups get no share."""
    busy, cut = min(groups, requests), Share(0, requests * size, rounds_up=False)
    edges = (ceil_div(requests * group, busy) * size for group in range(busy + 1))
    return tuple(RowShare(cut.between(*pair), cut.between(*pair)) for pair in pairwise(edges))
