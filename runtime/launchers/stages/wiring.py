"""Turns the simulator's tile dependencies into the tables that `protocol.cuh` reads. It needs no GPU.

A consumer has one queue, whose tail must stay on one device. So its first producer, the *lead*, fills the
queue, and each of the others raises a flag for each group, which the consumer joins before it starts a tile.
A GEMM that starts by K ranges has no queue: every producer raises the flags of its own ranges.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.launchers.stages.structs import EDGE
from ctaflow.sim.arrays import Ints
from ctaflow.sim.geometry import ALL_ROWS
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.dependencies import InEdge, TileDependencies, lone_dependencies, tile_dependencies
from ctaflow.sim.plan.plan import Plan


@dataclass(frozen=True)
class OutEdge:
    """The edges by which a producer's tiles signal one consumer."""

    consumer: str | None
    """The consuming stage, or None for a lone stage. That signals into its own inbox, and never reads it."""
    producer_tiles: Ints
    edges: NDArray[np.void]
    """An `Edge` for each entry of `producer_tiles`. Its `counter` is still the group's number."""
    groups: int
    leads: bool


@dataclass(frozen=True)
class Wiring:
    """One stage's tables, for one token count."""

    op: Tiled
    dependencies: TileDependencies
    out_edges: list[OutEdge] = field(default_factory=list)

    @property
    def tile_count(self) -> int:
        return len(self.dependencies.tiles)

    @property
    def queued(self) -> bool:
        """Whether producers fill the stage's queue. If not, it takes its tiles in their planned order."""
        return bool(self.dependencies.in_edges) and not self.range_flags

    @property
    def serves_fewer_rows(self) -> bool:
        """Whether these tables also hold for a run that ends at an earlier row of tiles, but for its order.

        Flags belong to rows of tiles, whereas a queue's groups and its length depend on the number of rows.
        """
        shares = {self.op.share, *(region.share for region in (*self.op.sources, *self.op.targets))}
        queues = self.queued or any(out_edge.edges["size"].any() for out_edge in self.out_edges)
        return not queues and shares == {ALL_ROWS}

    @property
    def static_rounds(self) -> int:
        """How many tiles a CTA gets by its index. With only one, a short tile would wait for the atomic."""
        return 2 if self.op.starts_by_ranges else 1

    @property
    def range_flags(self) -> int:
        return self.dependencies.groups if self.dependencies.range_ends else 0

    @property
    def inbox_words(self) -> int:
        return self.range_flags or self.flag(max(len(self.dependencies.in_edges), 1), 0)

    @property
    def scoreboard_words(self) -> int:
        """The scoreboard's length: for each consumer, its queue's tail and then a counter for each group."""
        return sum(out_edge.groups + 1 for out_edge in self.out_edges)

    def flag(self, in_edge: int, group: int) -> int:
        """Returns the inbox index of the flag by which a producer other than the lead signals a group."""
        return self.tile_count + (in_edge - 1) * self.dependencies.groups + group

    def joins(self) -> tuple[Ints, Ints]:
        """Returns the inbox indices of the flags that each tile waits for, as CSR offsets and values."""
        group = np.empty(self.tile_count, np.int64)
        group[self.dependencies.tiles] = _owners(self.dependencies.offsets)
        fed = np.stack([in_edge.counts[group] > 0 for in_edge in self.dependencies.in_edges[1:]], axis=1)
        tile, other = np.nonzero(fed)
        first_flags = np.array(
            [self.flag(in_edge, 0) for in_edge in range(1, len(self.dependencies.in_edges))]
        )
        return _offsets(tile, self.tile_count), first_flags[other] + group[tile]

    def dependency_array(self, addresses: Sequence[tuple[int, int]]) -> tuple[Ints, NDArray[np.void]]:
        """Returns each tile's edges in CSR form, given each consumer's inbox and doorbell in `addresses`."""
        parts, tail = [], 0
        for out_edge, (inbox, doorbell) in zip(self.out_edges, addresses, strict=True):
            edges = out_edge.edges.copy()
            edges["inbox"], edges["doorbell"], edges["tail"] = inbox, doorbell, tail
            edges["counter"] += tail + 1
            tail += out_edge.groups + 1
            parts.append(edges)
        tile = np.concatenate([out_edge.producer_tiles for out_edge in self.out_edges])
        return _offsets(tile, self.tile_count), np.concatenate(parts)[np.argsort(tile, kind="stable")]


def wire(plan: Plan, tokens: int) -> dict[str, Wiring]:
    """Returns the wiring of every tiled operation, producers first."""
    wirings = {op.name: Wiring(op, tile_dependencies(plan, op, tokens)) for op in plan.tiled.values()}
    for name, wiring in wirings.items():
        for index, in_edge in enumerate(wiring.dependencies.in_edges):
            producer = wirings[in_edge.producer]
            producer.out_edges.append(_out_edge(producer.op, wiring, index, name))
        if plan.signals(wiring.op) and not plan.consumers[name]:
            wiring.out_edges.append(
                _out_edge(wiring.op, Wiring(wiring.op, lone_dependencies(wiring.op, tokens)), 0, None)
            )
    return wirings


def _out_edge(producer: Tiled, consumer: Wiring, index: int, name: str | None) -> OutEdge:
    in_edge, offsets = consumer.dependencies.in_edges[index], consumer.dependencies.offsets
    tile, group = _owners(in_edge.offsets), in_edge.groups
    fills = index == 0 and consumer.queued
    if fills:
        unfed = np.flatnonzero(in_edge.counts == 0)
        tile = np.concatenate((tile, _level_with(producer, in_edge, consumer, unfed)))
        group = np.concatenate((group, unfed))
    edges = np.zeros(len(group), EDGE)
    edges["counter"], edges["needed"] = group, np.maximum(in_edge.counts[group], 1)
    if fills:
        edges["first"], edges["size"] = offsets[group], np.diff(offsets)[group]
        edges["capacity"] = consumer.tile_count
    elif ends := consumer.dependencies.range_ends:
        edges["flag"], edges["range_end"] = group, np.array(ends)[group % len(ends)]
    else:
        edges["flag"] = consumer.flag(index, 0) + group
    return OutEdge(name, tile, edges, consumer.dependencies.groups, leads=index == 0)


def _level_with(lead: Tiled, in_edge: InEdge, consumer: Wiring, groups: Ints) -> Ints:
    """Picks a tile of the lead to queue each of these groups, which read none of the lead's output.

    Only the lead may fill the queue, so each group goes to the lead's last tile in the same rows.
    """
    first_tiles = consumer.dependencies.tiles[consumer.dependencies.offsets[groups]]
    top = first_tiles // consumer.op.grid_columns * consumer.op.tile_shape[0]
    return np.minimum((top // lead.tile_shape[0] + 1) * lead.grid_columns, len(in_edge.offsets) - 1) - 1


def _owners(offsets: Ints) -> Ints:
    """Returns the row of each entry of a CSR array."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _offsets(owners: Ints, rows: int) -> Ints:
    return np.concatenate(([0], np.cumsum(np.bincount(owners, minlength=rows))))
