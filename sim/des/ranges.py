"""The flags that let a GEMM start a tile as soon as the first K ranges of its input are ready."""

from collections.abc import Generator

import simpy

from ctaflow.sim.des.critical_path import START, Milestone, later
from ctaflow.sim.des.sharing import SAME_TIME_US
from ctaflow.sim.plan.dependencies import TileDependencies


class RangeFlags:
    """A consumer's flags: one for each K range of each row of tiles."""

    def __init__(self, env: simpy.Environment, dependencies: TileDependencies, columns: int) -> None:
        """`columns` is the number of the GEMM's tiles in a row."""
        self._env, self._columns = env, columns
        self.count = len(dependencies.range_ends)
        """The number of K ranges in a row of tiles."""
        ends = (0, *dependencies.range_ends) if dependencies.waits is None else ()
        self.shares = [end / ends[-1] for end in ends]
        """For a GEMM, `shares[n]` is the fraction of K that lies in the first n ranges."""
        self.needed = None if dependencies.waits is None else dependencies.waits[..., 3].max(axis=1).tolist()
        """For a kernel that needs all its input at once, how many ranges of its row each tile waits for.

        The ranges of earlier rows are taken to arrive before those. It is None for a GEMM.
        """
        self._seen: list[Milestone | None] = [None] * dependencies.groups
        self._missing = [self.count] * (dependencies.groups // self.count)
        self._latest = [START] * len(self._missing)
        self._ready = [0] * len(self._missing)
        """For each row of tiles, the number of leading ranges that some tile has seen to be ready."""
        self._wakers: dict[int, simpy.Event] = {}

    def release(self, flag: int, seen: Milestone) -> None:
        """Raises a flag ahead of time. The consumer sees it from the time of `seen`."""
        row = flag // self.count
        self._seen[flag] = seen
        self._missing[row] -= 1
        if seen[0] > self._latest[row][0]:
            self._latest[row] = seen
        if self._wakers and flag in self._wakers:
            self._wake(flag, seen)

    def is_whole(self, tile: int, now_us: float) -> bool:
        """Whether all ranges of the tile's row are ready, as they are in the steady state."""
        row = tile // self._columns
        return not self._missing[row] and self._latest[row][0] <= now_us

    def await_more(
        self, tile: int, done: int, milestone: Milestone
    ) -> Generator[simpy.Event, object, tuple[int, Milestone]]:
        """Waits until over `done` ranges of the tile's row are ready. Returns how many, and since when."""
        row = tile // self._columns
        first = row * self.count
        flag = first + done
        if done >= self._ready[row] and not self._visible(flag):
            if flag not in self._wakers:
                self._wakers[flag] = simpy.Event(self._env)
                if seen := self._seen[flag]:
                    self._wake(flag, seen)
            yield self._wakers[flag]
        milestone = later(milestone, self._seen[flag] or START)
        while self._ready[row] < self.count and self._visible(first + self._ready[row]):
            self._ready[row] += 1
        return self._ready[row], milestone

    def first_missing(self) -> tuple[int, int]:
        """Returns a tile that isn't ready and the flag that it waits for, to explain a stall."""
        flag = self._seen.index(None)
        return flag // self.count * self._columns, flag

    def _visible(self, flag: int) -> bool:
        seen = self._seen[flag]
        return seen is not None and seen[0] <= self._env.now + SAME_TIME_US

    def _wake(self, flag: int, seen: Milestone) -> None:
        timer = self._env.timeout(max(seen[0] - self._env.now, 0.0))
        timer.callbacks.append(lambda ended: self._wakers.pop(flag).trigger(ended))
