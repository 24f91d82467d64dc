"""The flags of a GEMM that starts a tile on the first K ranges of its row."""

from collections.abc import Generator

import simpy

from ctaflow.sim.des.critical_path import START, Milestone, later
from ctaflow.sim.des.sharing import SAME_TIME_US
from ctaflow.sim.plan.dependencies import TileDependencies


class RangeFlags:
    def __init__(self, env: simpy.Environment, dependencies: TileDependencies, columns: int) -> None:
        """`columns` is the number of the GEMM's tiles in a row."""
        self._env, self._columns = env, columns
        self.count = len(dependencies.range_ends)
        """Of the ranges in a row."""
        ends = (0, *dependencies.range_ends) if dependencies.waits is None else ()
        self.shares = [end / ends[-1] for end in ends]
        """For a GEMM: of K, in the first so many ranges."""
        self.needed = None if dependencies.waits is None else dependencies.waits[..., 3].max(axis=1).tolist()
        """For each tile that needs all its input: how many of its row's ranges. Earlier rows' come first."""
        self._seen: list[Milestone | None] = [None] * dependencies.groups
        self._missing = [self.count] * (dependencies.groups // self.count)
        self._latest = [START] * len(self._missing)
        self._ready = [0] * len(self._missing)
        """For each row, how many of its first ranges some tile has seen."""
        self._wakers: dict[int, simpy.Event] = {}

    def release(self, flag: int, seen: Milestone) -> None:
        row = flag // self.count
        self._seen[flag] = seen
        self._missing[row] -= 1
        if seen[0] > self._latest[row][0]:
            self._latest[row] = seen
        if self._wakers and flag in self._wakers:
            self._wake(flag, seen)

    def is_whole(self, tile: int, now_us: float) -> bool:
        """Whether the tile's row exists. That is the steady state, and needs no look at its flags."""
        row = tile // self._columns
        return not self._missing[row] and self._latest[row][0] <= now_us

    def await_more(
        self, tile: int, done: int, milestone: Milestone
    ) -> Generator[simpy.Event, object, tuple[int, Milestone]]:
        """Waits until the tile's row has more than `done` ranges. Returns how many, and since when."""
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
        """A tile that isn't ready, and the flag that it waits for."""
        flag = self._seen.index(None)
        return flag // self.count * self._columns, flag

    def _visible(self, flag: int) -> bool:
        seen = self._seen[flag]
        return seen is not None and seen[0] <= self._env.now + SAME_TIME_US

    def _wake(self, flag: int, seen: Milestone) -> None:
        timer = self._env.timeout(max(seen[0] - self._env.now, 0.0))
        timer.callbacks.append(lambda ended: self._wakers.pop(flag).trigger(ended))
