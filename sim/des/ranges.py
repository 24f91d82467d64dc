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
        ends = (0, *dependencies.range_ends) if dependencies.waits is None else range(self.count + 1)
        self._shares = [end / ends[-1] for end in ends]
        """For a GEMM, the fraction of K that lies in the first n ranges, by n."""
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

    def is_whole(self, row: int) -> bool:
        """Whether all ranges of a row of tiles are ready, as they are in the steady state."""
        return not self._missing[row] and self._latest[row][0] <= self._env.now

    def waker(self, row: int, done: int) -> simpy.Event | None:
        """Returns an event for when over `done` ranges of a row are ready, or None if they already are."""
        if done < self._ready[row]:
            return None
        flag = row * self.count + done
        if (seen := self._seen[flag]) and seen[0] <= self._env.now + SAME_TIME_US:
            return None
        if flag not in self._wakers:
            self._wakers[flag] = simpy.Event(self._env)
            if seen:
                self._wake(flag, seen)
        return self._wakers[flag]

    def take(self, row: int, done: int, milestone: Milestone) -> tuple[int, float, Milestone]:
        """Takes the ready ranges of a row that follow the first `done`, of which there must be some.

        Returns how many of its ranges are then done, the share of K that was taken, and when it was there.
        """
        flags, first, ready = self._seen, row * self.count, self._ready[row]
        now_us = self._env.now + SAME_TIME_US
        while ready < self.count and (seen := flags[first + ready]) and seen[0] <= now_us:
            ready += 1
        self._ready[row] = ready
        return ready, self._shares[ready] - self._shares[done], later(milestone, flags[first + done] or START)

    def await_needed(self, tile: int, milestone: Milestone) -> Generator[simpy.Event, object, Milestone]:
        """Waits for all the ranges that a tile needs, in a kernel that can't start on some of them."""
        assert self.needed is not None
        row, done = tile // self._columns, 0
        while done < self.needed[tile]:
            if waker := self.waker(row, done):
                yield waker
            done, _, milestone = self.take(row, done, milestone)
        return milestone

    def forget(self, rows: range) -> None:
        """Frees the milestones of rows whose tiles are all done, since each holds a chain of causes."""
        self._seen[rows.start * self.count : rows.stop * self.count] = [START] * (len(rows) * self.count)

    def first_missing(self) -> tuple[int, int]:
        """Returns a tile that isn't ready and the flag that it waits for, to explain a stall."""
        flag = self._seen.index(None)
        return flag // self.count * self._columns, flag

    def _wake(self, flag: int, seen: Milestone) -> None:
        timer = self._env.timeout(max(seen[0] - self._env.now, 0.0))
        timer.callbacks.append(lambda ended: self._wakers.pop(flag).trigger(ended))
