"""Orders work between the ranks' streams, by words in one another's memory. Events can't cross processes."""

from collections.abc import Iterable

from ctaflow.runtime.cuda.handles import Enqueue, Flag, Matrix, Memory, Stream
from ctaflow.runtime.ranks.world import Need, World

MOST_LANES = 4096
"""The most streams that all devices of a plan may have together."""
_WAKING_BYTES = 2**18
"""A copy of this size spreads over all of a GPU's links."""


class Flags:
    """Holds, on every rank, a word for each stream of a plan and a barrier's word for each rank.

    A stream's word rises during a run, and the rank that holds it clears it afterwards. So the values are the
    same in every run, and can be part of a CUDA graph.
    """

    def __init__(self, world: World) -> None:
        assert world.rank is not None
        self._driver, self._rank, ranks = world.driver, world.rank, range(len(world.devices))
        sizes = 4 * MOST_LANES, 4 * len(ranks), _WAKING_BYTES
        memories = world.allocate([Need(rank, size) for rank in ranks for size in sizes])
        self._lanes, self._arrivals, self._waking = (memories[first :: len(sizes)] for first in range(3))
        self._peers, self._barriers = [rank for rank in ranks if rank != self._rank], 0
        self._driver.fill(self._lanes[self._rank])
        self._driver.fill(self._arrivals[self._rank])
        world.gather(None)

    def signal(
        self, stream: Stream, raised: Iterable[tuple[int, int, int]], awaited: Iterable[tuple[int, int]]
    ) -> Enqueue:
        """Prepares a command that raises flags of (rank, lane, value), and awaits some of (lane, value)."""
        own = self._lanes[self._rank]
        return self._driver.signal(
            stream,
            [_flag(self._lanes[rank], lane, value) for rank, lane, value in raised],
            [_flag(own, lane, value) for lane, value in awaited],
        )

    def clear(self, stream: Stream) -> None:
        """Enqueues the clearing of this rank's words. It must lie between two runs."""
        self._driver.clear(stream, self._lanes[self._rank])

    def barrier(self, stream: Stream) -> None:
        """Holds the stream until every rank's stream has reached the same barrier."""
        self._barriers += 1
        arrived = [_flag(self._arrivals[peer], self._rank, self._barriers) for peer in self._peers]
        awaited = [_flag(self._arrivals[self._rank], peer, self._barriers) for peer in self._peers]
        self._driver.signal(stream, arrived, awaited)()

    def wake_links(self, stream: Stream) -> None:
        """Enqueues a copy to every peer. NVLink sleeps after 50 ms, and waking it takes up to 250 µs."""
        views = [Matrix.over(memory, 1, _WAKING_BYTES, 1) for memory in self._waking]
        for peer in self._peers:
            self._driver.copy(stream, views[peer], views[self._rank])()


def _flag(words: Memory, index: int, value: int) -> Flag:
    return Flag(words.address + 4 * index, value)
