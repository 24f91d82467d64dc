"""The protocol's two structures: a consumer's work queue, and a producer's scoreboard."""

from collections import deque
from collections.abc import Callable
from copy import copy
from functools import lru_cache, partial
from itertools import repeat
from typing import TypeAlias

import numpy as np
import simpy

from ctaflow.sim.arrays import Ints
from ctaflow.sim.des.critical_path import START, Milestone, later
from ctaflow.sim.plan.dependencies import InEdge, TileDependencies

Release: TypeAlias = Callable[[int, Milestone], None]
"""Tells a consumer that one producer has finished its part of a group of tiles.

It is called ahead of time, with the milestone at which the consumer will see that.
"""


@lru_cache(maxsize=256)
def _ready_entries(tiles: bytes) -> list[tuple[int, Milestone]]:
    """Returns the queue's entries for tiles that are ready from the start. Equal layers share them."""
    return list(zip(np.frombuffer(tiles, np.int64).tolist(), repeat(START)))


class WorkQueue:
    """A consumer's tiles that are ready to start, each with the milestone that made it ready."""

    __slots__ = ("_dependencies", "_pollers", "awaited", "entries", "env", "unclaimed")

    def __init__(self, env: simpy.Environment, dependencies: TileDependencies) -> None:
        self.env = env
        self.entries: deque[tuple[int, Milestone]] = deque()
        self.unclaimed = len(dependencies.tiles)
        """The number of tiles that no SM has taken or is waiting for."""
        self._pollers: deque[simpy.Event] = deque()
        self._dependencies = dependencies
        self.awaited = [0] * (len(dependencies.offsets) - 1)
        """For each group, the number of producers that have yet to release it."""
        for edge in () if dependencies.range_ends else dependencies.in_edges:
            for group in edge.counts.nonzero()[0].tolist():
                self.awaited[group] += 1
        for group, producers in enumerate(self.awaited):
            if not producers:
                self.entries.extend(_ready_entries(self.tiles(group).tobytes()))

    def tiles(self, group: int) -> Ints:
        offsets = self._dependencies.offsets
        return self._dependencies.tiles[offsets[group] : offsets[group + 1]]

    def split(self, count: int) -> "WorkQueue":
        """Moves the next `count` tiles, which must be ready, into a new queue for one band's launch."""
        band = copy(self)
        band.entries, band.unclaimed = deque([self.entries.popleft() for _ in range(count)]), count
        return band

    def repeat_last(self, count: int, times: int) -> list[int]:
        """Queues the last `count` tiles so many more times, and returns them. All tiles must be ready."""
        last = list(self.entries)[-count:]
        self.entries.extend(last * times)
        self.unclaimed += len(last) * times
        return [tile for tile, _ in last]

    def take(self) -> tuple[int, Milestone] | None:
        """Claims and returns the next tile. If no tile is ready it returns None, and the SM must `poll`."""
        self.unclaimed -= 1
        return self.entries.popleft() if self.entries else None

    def take_ready(self, count: int) -> list[int]:
        """Claims and returns the next `count` tiles, which must be ready."""
        self.unclaimed -= count
        return [self.entries.popleft()[0] for _ in range(count)]

    def poll(self) -> simpy.Event:
        """Returns an event that fires with the tile that an SM has claimed, once that tile is ready."""
        self._pollers.append(event := simpy.Event(self.env))
        return event

    def release(self, group: int, seen: Milestone) -> None:
        timer = self.env.timeout(max(seen[0] - self.env.now, 0.0))
        timer.callbacks.append(partial(self._arrive, group, seen))

    def first_missing(self) -> tuple[int, int]:
        """Returns a tile that isn't ready and the group that it waits for, to explain a stall."""
        group = next(group for group, producers in enumerate(self.awaited) if producers)
        return int(self.tiles(group)[0]), group

    def _arrive(self, group: int, cause: Milestone, _: simpy.Event) -> None:
        self.awaited[group] -= 1
        if not self.awaited[group]:
            for tile in self.tiles(group).tolist():
                if self._pollers:
                    self._pollers.popleft().succeed((tile, cause))
                else:
                    self.entries.append((tile, cause))


class Scoreboard:
    """One producer's counters towards one consumer."""

    def __init__(self, edge: InEdge, release: Release, delay_us: float) -> None:
        """`delay_us` runs from when a counter reaches zero until a polling consumer could start."""
        self.producer = edge.producer
        self.counts: list[int] = edge.counts.tolist()
        # Views index about as fast as lists, and leave the garbage collector nothing to walk.
        self._offsets, self._groups = edge.offsets.data, edge.groups.data
        self._release, self._delay_us = release, delay_us
        self._latest = [START] * len(self.counts)
        self._is_direct = max(self.counts, default=0) == 1 and bool((np.diff(edge.offsets) == 1).all())
        """Whether each tile is a group of its own, as the tiles that make a GEMM's K ranges are."""

    def count(self, tile: int, signalled_us: float, stored: Milestone) -> None:
        """Counts a tile towards its groups, and releases any group that is then complete.

        This happens ahead of `signalled_us`, so that only a group's last tile needs a timer.
        """
        counts, seen = self.counts, (signalled_us + self._delay_us, "fences", stored)
        if self._is_direct:
            counts[group := self._groups[tile]] = 0
            self._release(group, seen)
            return
        for group in self._groups[self._offsets[tile] : self._offsets[tile + 1]]:
            counts[group] -= 1
            self._latest[group] = later(seen, self._latest[group])
            if not counts[group]:
                self._release(group, self._latest[group])
                self._latest[group] = START  # This frees the milestone's chain of causes.

    def count_unseen(self, tiles: list[int]) -> None:
        """Counts tiles that are complete before the consumer starts, so that their times don't matter."""
        for tile in tiles:
            if self._is_direct:
                self.counts[group := self._groups[tile]] = 0
                self._release(group, START)
            else:
                self.count(tile, 0.0, START)
