"""Turns the simulator's intakes and feeds into the tables that `protocol.cuh` reads. It needs no GPU.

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
from ctaflow.sim.operations import Tiled
from ctaflow.sim.plan.dependencies import Feed, Intake, intake, sink
from ctaflow.sim.plan.plan import Plan


@dataclass(frozen=True)
class Outlet:
    """A producer's way to one consumer."""

    consumer: str | None
    """None for a lone stage. It signals into its own inbox, which it never reads, being a source."""
    producer_tiles: Ints
    edges: NDArray[np.void]
    """One for each of `producer_tiles`, with counters numbered by group."""
    groups: int
    leads: bool


@dataclass(frozen=True)
class Wiring:
    """One stage's tables, for one token count."""

    op: Tiled
    intake: Intake
    outlets: list[Outlet] = field(default_factory=list)

    @property
    def tile_count(self) -> int:
        return len(self.intake.tiles)

    @property
    def queued(self) -> bool:
        """Whether producers fill its queue. If not, it takes its tiles in their planned order."""
        return bool(self.intake.feeds) and not self.range_flags

    @property
    def static_rounds(self) -> int:
        """Rounds of tiles that are assigned by CTA index. A short tile would wait for the first atomic."""
        return 2 if self.op.starts_by_ranges else 1

    @property
    def range_flags(self) -> int:
        return self.intake.groups if self.intake.range_ends else 0

    @property
    def inbox_words(self) -> int:
        return self.range_flags or self.flag(max(len(self.intake.feeds), 1), 0)

    @property
    def scoreboard_words(self) -> int:
        """For each consumer, the tail of its queue and then a counter for each of its groups."""
        return sum(outlet.groups + 1 for outlet in self.outlets)

    def flag(self, feed: int, group: int) -> int:
        """Where in the inbox a producer other than the lead signals a group."""
        return self.tile_count + (feed - 1) * self.intake.groups + group

    def joins(self) -> tuple[Ints, Ints]:
        """For each tile, the flags that it waits for, as offsets and places in the inbox."""
        group = np.empty(self.tile_count, np.int64)
        group[self.intake.tiles] = _owners(self.intake.offsets)
        fed = np.stack([feed.counts[group] > 0 for feed in self.intake.feeds[1:]], axis=1)
        tile, other = np.nonzero(fed)
        first_flags = np.array([self.flag(feed, 0) for feed in range(1, len(self.intake.feeds))])
        return _offsets(tile, self.tile_count), first_flags[other] + group[tile]

    def dependency_array(self, addresses: Sequence[tuple[int, int]]) -> tuple[Ints, NDArray[np.void]]:
        """For each tile, its edges towards all consumers, given each outlet's inbox and doorbell."""
        parts, tail = [], 0
        for outlet, (inbox, doorbell) in zip(self.outlets, addresses, strict=True):
            edges = outlet.edges.copy()
            edges["inbox"], edges["doorbell"], edges["tail"] = inbox, doorbell, tail
            edges["counter"] += tail + 1
            tail += outlet.groups + 1
            parts.append(edges)
        tile = np.concatenate([outlet.producer_tiles for outlet in self.outlets])
        return _offsets(tile, self.tile_count), np.concatenate(parts)[np.argsort(tile, kind="stable")]


def wire(plan: Plan, tokens: int) -> dict[str, Wiring]:
    """The tables of every tiled operation, upstream first."""
    tiled = (op for op in plan.operations.values() if isinstance(op, Tiled))
    wirings = {op.name: Wiring(op, intake(plan, op, tokens)) for op in tiled}
    for name, wiring in wirings.items():
        for index, feed in enumerate(wiring.intake.feeds):
            producer = wirings[feed.producer]
            producer.outlets.append(_outlet(producer.op, wiring, index, name))
        if plan.signals(wiring.op) and not plan.consumers[name]:
            wiring.outlets.append(_outlet(wiring.op, Wiring(wiring.op, sink(wiring.op, tokens)), 0, None))
    return wirings


def _outlet(producer: Tiled, consumer: Wiring, index: int, name: str | None) -> Outlet:
    feed, offsets = consumer.intake.feeds[index], consumer.intake.offsets
    tile, group = _owners(feed.offsets), feed.groups
    fills = index == 0 and consumer.queued
    if fills:
        unfed = np.flatnonzero(feed.counts == 0)
        tile = np.concatenate((tile, _level_with(producer, feed, consumer, unfed)))
        group = np.concatenate((group, unfed))
    edges = np.zeros(len(group), EDGE)
    edges["counter"], edges["needed"] = group, np.maximum(feed.counts[group], 1)
    if fills:
        edges["first"], edges["size"] = offsets[group], np.diff(offsets)[group]
        edges["capacity"] = consumer.tile_count
    elif ends := consumer.intake.range_ends:
        edges["first"], edges["capacity"] = group, np.array(ends)[group % len(ends)]
    else:
        edges["first"] = consumer.flag(index, 0) + group
    return Outlet(name, tile, edges, consumer.intake.groups, leads=index == 0)


def _level_with(lead: Tiled, feed: Feed, consumer: Wiring, groups: Ints) -> Ints:
    """The lead's tiles that queue the groups which read nothing of it: those that end the same rows."""
    first_tiles = consumer.intake.tiles[consumer.intake.offsets[groups]]
    top = first_tiles // consumer.op.grid_columns * consumer.op.tile_shape[0]
    return np.minimum((top // lead.tile_shape[0] + 1) * lead.grid_columns, len(feed.offsets) - 1) - 1


def _owners(offsets: Ints) -> Ints:
    """For each entry of a CSR array, its row."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _offsets(owners: Ints, rows: int) -> Ints:
    return np.concatenate(([0], np.cumsum(np.bincount(owners, minlength=rows))))
