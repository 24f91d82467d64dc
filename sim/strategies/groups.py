"""Carries what was placed on the first group over to other groups."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ctaflow.sim.plan.placement import Placed, Shard
from ctaflow.sim.strategies.layout import Layout


def on_group(layout: Layout, placed: Iterable[Placed], group: int) -> list[Placed]:
    """Moves the nodes from the first group to another one."""
    offset = group * layout.size
    return [
        replace(each, shards=tuple(shard._replace(device=offset + shard.device) for shard in each.shards))
        for each in placed
    ]


def on_every_group(layout: Layout, shards: Sequence[Shard]) -> tuple[Shard, ...]:
    """Gives every group that has rows the first group's shards, on its own rows."""
    return tuple(
        shard._replace(device=group * layout.size + shard.device, share=rows.own, history=rows.history)
        for group, rows in enumerate(layout.rows)
        for shard in shards
    )


def row_pieces(layout: Layout, ranks: int) -> tuple[Shard, ...]:
    """Cuts each group's rows among its first `ranks` devices, as sequence parallelism does."""
    return tuple(
        Shard(group * layout.size + rank, piece)
        for group, rows in enumerate(layout.rows)
        for rank, piece in enumerate(rows.own.pieces(ranks))
    )
