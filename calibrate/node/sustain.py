"""Keeps many exercises going at once from one thread, and takes their settled rates."""

import time
from collections import deque
from dataclasses import replace

from ctaflow.calibrate.node.exercises import Exercise
from ctaflow.calibrate.node.machine import Reading
from ctaflow.runtime.cuda.handles import Event
from ctaflow.sim.errors import HardwareError

HANG_S = 20.0
"""A batch takes milliseconds, so one that hasn't ended after this long has hung."""
_IN_FLIGHT = 2
"""With two batches queued, the GPU works on one while the host replaces the one that has ended."""


class Runner:
    """Keeps one exercise's batches queued on the GPU, and notes the time at which each ends."""

    def __init__(self, exercise: Exercise) -> None:
        self.exercise, self._driver = exercise, exercise.checker.driver
        self.fault: str | None = None
        self._events = [self._driver.event(exercise.checker.stream.gpu) for _ in range(_IN_FLIGHT)]
        self._in_flight: deque[tuple[Event, float]] = deque()
        self._ends: list[float] = []

    def advance(self, end: float) -> bool:
        """Collects a finished batch and queues more, without blocking. Returns whether any are in flight.

        Queuing stops at `end`, a time on the host's monotonic clock, once there are enough batches for a
        rate.
        """
        try:
            self._collect()
            while len(self._in_flight) < _IN_FLIGHT and (
                time.monotonic() < end or self._queued < 2 * _IN_FLIGHT
            ):
                done = self._events[self._queued % _IN_FLIGHT]
                self.exercise.enqueue(self._queued, done)
                self._in_flight.append((done, time.monotonic()))
        except (HardwareError, RuntimeError) as error:  # CuPy's launches raise RuntimeError.
            self.fault = str(error)
        return bool(self._in_flight) and not self.fault

    @property
    def _queued(self) -> int:
        return len(self._ends) + len(self._in_flight)

    def _collect(self) -> None:
        if not self._in_flight:
            return
        done, queued_at = self._in_flight[0]
        if self._driver.has_passed(done):
            self._in_flight.popleft()
            self._ends.append(time.monotonic())
        elif time.monotonic() - queued_at > HANG_S:
            raise HardwareError(f"it hung: a batch of a few milliseconds had not ended after {HANG_S:g} s")

    def reading(self, sensed: Reading) -> Reading:
        """Adds to `sensed` the wrong words, and the rate over the second half, when the GPU is hot."""
        if self.fault:
            return Reading(fault=self.fault)
        settled = self._ends[len(self._ends) // 2 :]
        rate = self.exercise.work * (len(settled) - 1) / (settled[-1] - settled[0])
        try:
            return replace(sensed, rate=rate, wrong_words=self.exercise.checker.wrong_words())
        except HardwareError as error:  # Another load has faulted since this one ended.
            return Reading(skipped=f"its bits could not be read back: {error}")
