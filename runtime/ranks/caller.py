"""The caller's side of the ranks: it sends them requests, passes their messages on, and watches them."""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar, cast

from ctaflow.runtime.cuda.driver import WAIT_S, Driver
from ctaflow.runtime.ranks.channel import Channel, Message, Reply, Request
from ctaflow.runtime.ranks.processes import RankProcesses
from ctaflow.runtime.ranks.world import Progress, SharedWorld
from ctaflow.sim.errors import CtaflowError, HardwareError, StallError
from ctaflow.sim.hardware.device import Device

T = TypeVar("T")

PATIENCE_S = 2 * WAIT_S
"""How long all ranks may be silent, besides the time that they may wait for a run."""
_GRACE_S = 3.0
"""How long the other ranks get to report a stall that one of them has reported."""


class Ranks(SharedWorld):
    """The ranks of some devices, and the caller's World. Any failure or interrupt ends all of them."""

    def __init__(self, driver: Driver, devices: Sequence[Device]) -> None:
        super().__init__(driver, devices)
        self.processes = RankProcesses(self.devices)
        weakref.finalize(self, self.processes.kill)
        self.numbers = itertools.count(1)
        """The source of numbers for the objects that the ranks keep."""
        self._lock, self._dropped = threading.RLock(), list[int]()
        self._depth, self._patience_s = 0, PATIENCE_S
        self._answer: Callable[[Any], object] | None = None
        self._errors: dict[int, CtaflowError] = {}
        self._failure: CtaflowError | None = None
        for channel in self.processes.channels:
            channel.socket.settimeout(PATIENCE_S)
        with self.talking():
            self.send((driver, self.devices))

    @contextlib.contextmanager
    def talking(
        self,
        run_s: float = 0,
        answer: Callable[[Any], object] | None = None,
        progress: Progress | None = None,
    ) -> Iterator[None]:
        """Surrounds one exchange with the ranks, in which a run may take them up to `run_s`.

        `answer` answers their questions. If the exchange doesn't finish, it ends the ranks.
        """
        with self._lock:
            self.check()
            self._patience_s, self._answer, self._progress = PATIENCE_S + run_s, answer, progress
            self._depth += 1
            try:
                yield
                while self._dropped:
                    self.send(Request(self._dropped.pop(), None))
            except BaseException:
                self.processes.kill()
                raise
            finally:
                self._depth, self._answer, self._progress = self._depth - 1, None, None

    def check(self) -> None:
        """Raises the error that ended the ranks, if they have ended."""
        if not self.processes.are_running:
            raise self._failed()

    def drop(self, number: int) -> None:
        """Has the ranks drop an object. The garbage collector may call it in the middle of an exchange."""
        self._dropped.append(number)
        if self._lock.acquire(blocking=False):
            with contextlib.suppress(CtaflowError), contextlib.ExitStack() as stack:
                stack.callback(self._lock.release)
                if not self._depth:
                    stack.enter_context(self.talking())

    def send(self, value: object) -> None:
        message = Message(value)
        for rank, channel in enumerate(self.processes.channels):
            with self._watching(rank):
                channel.send(message)

    def gather(self, value: T) -> list[T]:
        """Takes part in the ranks' next `gather`, without adding a value of its own."""
        values = [reply.value for reply in self._replies()]
        self.send(values)
        return values

    def results(self) -> list[Any]:
        """Passes the ranks' messages on until they have finished a request, and returns their results."""
        while (replies := self._replies())[0].kind == "gather":
            self.send([reply.value for reply in replies])
        return [reply.value for reply in replies]

    def _replies(self) -> list[Reply]:
        """Waits for each rank's next result or `gather`, and serves its other messages in the meantime."""
        pending = {channel: rank for rank, channel in enumerate(self.processes.channels)}
        replies: dict[int, Reply] = {}
        while pending:
            if not (ready := _readable(pending, self._patience_s)):
                raise self._failed(hung=list(pending.values()))
            rank = pending[channel := ready[0]]
            with self._watching(rank):
                reply: Reply = channel.receive()
            if reply.kind == "error":
                self._errors[rank] = reply.value
                del pending[channel]
                raise self._failed(hung=_silent(pending) if isinstance(reply.value, StallError) else ())
            if reply.kind == "question" and self._answer:
                answer = Message(self._answer(reply.value))
                with self._watching(rank):
                    channel.send(answer)
            elif reply.kind != "progress":
                replies[pending.pop(channel)] = reply
            elif rank == len(self.devices) - 1:
                self.progress(*reply.value)
        assert len({reply.kind for reply in replies.values()}) == 1, "the ranks are out of step"
        return [replies[rank] for rank in sorted(replies)]

    @contextlib.contextmanager
    def _watching(self, rank: int) -> Iterator[None]:
        """Turns a failure of a rank's socket into the error that explains it."""
        try:
            yield
        except TimeoutError:
            raise self._failed(hung=[rank]) from None
        except (EOFError, OSError):
            raise self._failed(lost=rank) from None

    def _failed(self, *, hung: Sequence[int] = (), lost: int | None = None) -> CtaflowError:
        """Ends the ranks, reads the errors that they left in their sockets, and returns the cause."""
        if self._failure is None:
            self.processes.kill(hung=hung, lost=lost)
            for rank, channel in enumerate(self.processes.channels):
                with contextlib.suppress(EOFError, OSError), channel.socket:
                    channel.socket.setblocking(False)
                    while (reply := channel.receive()).kind != "error":
                        pass
                    self._errors[rank] = reply.value
            self._failure = self.processes.failure(self._errors)
        return self._failure


def _readable(channels: dict[Channel, int], timeout_s: float) -> list[Channel]:
    return cast(list[Channel], wait(cast(Any, channels), timeout_s))


def _silent(channels: dict[Channel, int]) -> list[int]:
    """Returns those of the ranks that have still said nothing after a short grace."""
    deadline_s = time.monotonic() + _GRACE_S
    while channels and (ready := _readable(channels, max(deadline_s - time.monotonic(), 0))):
        channels = {channel: rank for channel, rank in channels.items() if channel not in ready}
    return list(channels.values())


_spare: list[Ranks] = []
"""The ranks that were used last. Starting ranks takes seconds, so the next case on their devices has them."""


def ranks_for(driver: Driver, devices: Sequence[Device], *, alone: bool = False) -> Ranks:
    """Returns ranks for these devices. With `alone` no later case shares them, and so none can end them."""
    is_exclusive = any(driver.attribute(device.gpu, "COMPUTE_MODE") for device in devices)
    if is_exclusive and alone:
        raise HardwareError(
            "these GPUs admit one process each, and a prepared case needs the first for its caller and for a "
            "rank. Use the default compute mode (`nvidia-smi -c DEFAULT`)"
        )
    fits = [
        r for r in _spare if (r.driver, r.devices) == (driver, tuple(devices)) and r.processes.are_running
    ]
    _spare.clear()
    ranks = fits[0] if fits else Ranks(driver, devices)
    if not (alone or is_exclusive):
        keep_spare(ranks)
    return ranks


def keep_spare(ranks: Ranks) -> None:
    _spare[:] = [ranks]
