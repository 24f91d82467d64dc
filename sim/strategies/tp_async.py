"""Asynchronous tensor parallelism, as in PyTorch: rows are sharded between the pairs of layers.

Copy engines gather the next share of rows while a GEMM runs on the last, and scatter partial sums likewise.
Experts get their rows by an all-to-all, as share by share they would read their weights again for each.
"""

from collections.abc import Callable, Sequence

from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Share
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.graph.node import Node
from ctaflow.sim.plan.placement import Placed, Section, Shard, by_rows
from ctaflow.sim.strategies.experts import dispatched, expert_options
from ctaflow.sim.strategies.splitting import equal_shards
from ctaflow.sim.strategies.stages import pairs_of
from ctaflow.sim.strategies.strategy import Strategy, needs_devices

_MOST_DEVICES = 16


def place(case: Case, nodes: Sequence[Node]) -> list[Section]:
    sections, rows_are_sharded = list[Section](), case.layout == "sharded"
    for pair in pairs_of(nodes):
        if pair.summing and isinstance(experts := pair.summing[0], Experts):
            rows = sections[-1].placed[-1].shards
            before, after = (Section((Placed(each, rows),)) for each in (pair.first, pair.rest))
            sections += [before, dispatched(case, experts, rows), after]
            continue
        shards = equal_shards(pair.axis, range(case.devices))
        # Each device starts with the rows that it has, and ends with those that it keeps.
        gathering, scattering = (_share_by_share(shards, turns) for turns in (lambda j: -j, lambda j: j + 1))
        placed = [
            Placed(pair.first[:1], gathering if rows_are_sharded else shards),
            Placed(pair.first[1:], shards),
            Placed(pair.summing, scattering),
            Placed(pair.rest, by_rows(range(len(shards)))),
        ]
        sections.append(Section(tuple(each for each in placed if each.nodes), transport="async"))
        rows_are_sharded = True
    return sections


def _share_by_share(shards: Sequence[Shard], offset: Callable[[int], int]) -> tuple[Shard, ...]:
    """In turn j, rank r works on share `r + offset(j)`, so that no two ranks use one port."""
    ranks = len(shards)
    return tuple(
        shard._replace(share=Share((rank + offset(turn)) % ranks, ranks))
        for turn in range(ranks)
        for rank, shard in enumerate(shards)
    )


def redundant(case: Case) -> str | None:
    if case.devices > _MOST_DEVICES:
        return f"each device would launch {case.devices} small GEMMs for every layer"
    return needs_devices(case)


TP_ASYNC = Strategy("tp_async", place, expert_options, redundant)
