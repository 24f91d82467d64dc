"""The stopwatch behind every measurement: CUDA events around work that starts and ends on one stream."""

import functools
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from ctaflow.runtime.cuda import small_kernels
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import WAIT_S, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Event, Stream
from ctaflow.runtime.execution.runs import Branches
from ctaflow.runtime.ranks.flags import Flags
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.collector import collection_paused

GATE_S = 0.5
"""The longest that the gate stays closed, in case the host is itself blocked, as under a profiler."""


class Stopwatch:
    """Times what is enqueued on `streams`, from a common start to the last one's end.

    A gate holds the start until the host has queued everything, so the host's speed doesn't count. Run new
    work once without it: a first call may load a module, and that waits for the gate.

    Ranks time their work together. Each run starts at a barrier behind their gates, and takes the longest of
    their times.
    """

    def __init__(self, world: World, streams: Iterable[Stream], *, deadline_s: float = WAIT_S) -> None:
        self._world, self._driver, self._deadline_s = world, (driver := world.driver), deadline_s
        self._home = home_stream(driver, world.gpu)
        self._flags = None if world.rank is None else world.service(Flags)
        self._branches = Branches(driver, streams)
        self._gate = _gate(driver, self._home)
        self._marks: list[Event] = []
        self.gate_expired = False
        """Whether a gate has ever timed out, so that the host's time got into a result."""

    def open_gate(self) -> None:
        """Opens the gate early, for work that is too long to be queued behind it in full."""
        self._gate.open()

    def time(self, work: Enqueue, *, gated: bool = True) -> float:
        """Returns the microseconds that one run takes."""
        return self.time_series(work, 1, ahead=1 if gated else None)[0]

    def time_series(self, work: Enqueue, count: int, *, ahead: int | None) -> list[float]:
        """Returns the microseconds of each of `count` runs in a row. `ahead` are queued behind the gate.

        If `ahead` is 0, the gate opens just before the first launch, so the host's time for the launches
        counts and its time for the stopwatch's own events doesn't. If it is None, there is no gate.
        """
        driver, home, gate = self._driver, self._home, self._gate
        self._marks += [driver.event(home.gpu, timed=True) for _ in range(count + 1 - len(self._marks))]

        def open_and_work() -> None:
            gate.open()
            work()

        with driver.on(home.gpu), collection_paused():
            try:
                if ahead is not None:
                    gate.close()
                for index in range(count):
                    self._meet(is_first=index == 0)
                    self._branches.run(home, self._marks[index], open_and_work if index == ahead else work)
                driver.record(home, self._marks[count])
                if self._flags:
                    self._flags.clear(home)
            finally:
                gate.open()
            driver.wait(home, self._deadline_s * count)
            self.gate_expired |= ahead is not None and gate.expired
            own_us = [driver.elapsed_us(start, stop) for start, stop in pairwise(self._marks[: count + 1])]
        return [max(times_us) for times_us in zip(*self._world.gather(own_us), strict=True)]

    def _meet(self, *, is_first: bool) -> None:
        """Enqueues what ranks do between two runs: they clear their flags or wake the links, and meet."""
        if self._flags:
            (self._flags.wake_links if is_first else self._flags.clear)(self._home)
            self._flags.barrier(self._home)
            if not is_first:
                self._world.progress()


class _Gate:
    """A kernel that spins until the host opens it. With a fixed delay, a slow host's time would count."""

    def __init__(self, driver: Driver, stream: Stream) -> None:
        memory = driver.allocate_host(8)
        self._words = driver.host_view(memory, np.uint32)
        kernel = small_kernels.load_kernel(driver, stream.gpu, "harness.cu", "hold")
        self._hold = driver.launch(stream, kernel, 1, 1, (np.uint64(memory.address), np.uint64(GATE_S * 1e9)))

    def close(self) -> None:
        self._words[:] = 0
        self._hold()

    def open(self) -> None:
        self._words[0] = 1

    @property
    def expired(self) -> bool:
        return bool(self._words[1])


@functools.cache
def _gate(driver: Driver, stream: Stream) -> _Gate:
    return _Gate(driver, stream)
