"""Starts a prepared case's runs in the caller's stream, whether they run in this process or in ranks.

Between ranks and their caller, a call has a number. The caller's stream lets it go by writing that number
to pinned host memory, and then waits there until every rank has written it back.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.handles import Flag, Stream
from ctaflow.runtime.execution.executor import Executor, Start
from ctaflow.runtime.execution.loading import Loading, host
from ctaflow.runtime.launchers.control import Control
from ctaflow.runtime.ranks.caller import Ranks, keep_spare
from ctaflow.runtime.ranks.flags import Flags
from ctaflow.runtime.ranks.hosting import Local, Remote
from ctaflow.sim.errors import StallError

_WATCH_EVERY_S = 0.2


class HasExecutors(Protocol):
    executors: Sequence[Executor]


T = TypeVar("T", bound=HasExecutors)


class Calls(Generic[T]):
    """Loads a case for calls. Each process that drives devices has an object from `make`."""

    def __init__(self, loading: Loading, make: Callable[[list[Executor]], T]) -> None:
        self.driver, self.plan = loading.driver, loading.job.plans[0]
        self.gpu, self._deadline_s = self.plan.devices[0].gpu, loading.job.deadline_s
        self.host, memory = host(loading, make, for_calls=True)
        assert memory
        self.buffers, self.control = memory.buffers, memory.control
        self._count = np.zeros(1, np.uint32)
        if isinstance(self.host, Remote):
            watch = _Watch(self.host.ranks, self.control, self._count, self._deadline_s)
            weakref.finalize(self, watch.end).atexit = False

    def starter(self, get: Callable[..., Start], *arguments: object) -> Start:
        """Returns a function that starts the run which `get(object, *arguments)` gives in each process."""
        if isinstance(self.host, Local):
            return get(self.host.subject, *arguments)
        driver, remote, control, count, gpu = self.driver, self.host, self.control, self._count, self.gpu

        def start(handle: int) -> None:
            number = int(count[0] + np.uint32(1))
            remote.post(_start_in_rank, number, get, arguments)
            count[0] = number
            ends = [Flag(address, number) for address in control.done_addresses]
            driver.signal(Stream(gpu, handle), [Flag(control.go_address, number)], ends)()

        return start

    def wait(self, handle: int) -> None:
        """Waits for a stream in which runs were started. It raises if one stalled, or if a rank failed."""
        self.driver.wait(Stream(self.gpu, handle), 2 * self._deadline_s)
        if self.control.abort_flag[0] and (error := self.host.call(_recover)):
            raise error


def _start_in_rank(subject: HasExecutors, number: int, get: Callable[..., Start], arguments: Any) -> None:
    start, context = get(subject, *arguments), subject.executors[0].context
    driver, world, control = context.driver, context.world, context.control
    assert world.rank is not None
    home = home_stream(driver, world.gpu)
    control.hosts[world.rank] += 1
    driver.wait_value(home, control.go_address, number)
    start(home.handle)
    world.service(Flags).clear(home)
    driver.write_value(home, control.done_addresses[world.rank], number)
    control.hosts[world.rank] += 1


def _recover(subject: HasExecutors) -> StallError | None:
    """Resets the protocol after a stall, and returns the error. The abort flag stops every plan's stages."""
    error = next(filter(None, (executor.stages.recover() for executor in subject.executors)), None)
    for executor in subject.executors if error else ():
        executor.stages.reset()
    return error


class _Watch:
    """Frees the caller's stream if a rank dies or hangs, as a stream's wait for a word has no deadline."""

    def __init__(self, ranks: Ranks, control: Control, count: Any, deadline_s: float) -> None:
        self._ranks, self._control, self._count, self._deadline_s = ranks, control, count, deadline_s
        self._ended = threading.Event()
        threading.Thread(target=self._watch, name="ctaflow's ranks", daemon=True).start()

    def end(self) -> None:
        self._ended.set()
        keep_spare(self._ranks)

    def _watch(self) -> None:
        control, processes, seen, still_s = self._control, self._ranks.processes, list[int](), 0.0
        while not self._ended.wait(_WATCH_EVERY_S):
            done, (go,) = control.done.tolist(), control.go
            still_s, seen = still_s + _WATCH_EVERY_S if done == seen and min(done) < go else 0.0, done
            if still_s > self._deadline_s or not processes.are_running:
                # The rank whose host has come least far holds up the others.
                states = list(zip(control.hosts.tolist(), done, strict=True))
                hung = [rank for rank, state in enumerate(states) if state == min(states)]
                control.abort_flag[0], control.done[:] = 1, self._count[0]
                processes.kill(hung=hung if processes.are_running else ())
