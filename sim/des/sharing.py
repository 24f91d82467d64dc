"""Rates that are shared fairly, with a virtual clock for each class of jobs.

The jobs of a lane advance at one rate, so they end in a known order whatever that rate does. A change of load
then costs one timer for the whole pool, and no job is ever rescheduled.
"""

import heapq
import math
from typing import Generic, TypeVar

import simpy
from simpy.events import EventPriority

AFTER_ALL_ELSE = EventPriority(2)
"""Behind SimPy's own two priorities."""
SAME_TIME_US = 1e-6
"""Jobs that end this close together end at once, so that rounding can't split a wave."""


class Ending(simpy.Event):
    """Of jobs that end together. Its pool processes it at once, to save a trip through SimPy's queue."""

    jobs = 0
    _ok, _value = True, None


class Lane:
    """Jobs that all advance at `rate` units a microsecond. Its pool sets that rate."""

    def __init__(self, pool: "Pool[Lane]") -> None:
        self.pool = pool
        self.jobs = 0
        self.rate = 0.0
        self.progress = 0.0
        self.ends: list[float] = []
        """A heap of the progress at which each event fires."""
        self._events: dict[float, Ending] = {}

    def serve(self, amount: float, jobs: int = 1) -> simpy.Event:
        """Starts a job. The event fires at its end, and is shared with all that end with it."""
        pool = self.pool
        if not pool.changed:
            pool.begin_change()
        end = self.progress + amount
        event = self._events.get(end)
        if event is None:
            if not self.ends:
                pool.lanes.append(self)
            event = self._events[end] = Ending(pool.env)
            heapq.heappush(self.ends, end)
        event.jobs += jobs
        self.jobs += jobs
        return event

    def after(self, amount: float) -> simpy.Event:
        """An event that fires once each job has advanced by `amount`. It adds no load."""
        return self.serve(amount, jobs=0)

    def pop_due(self, due: list[Ending]) -> None:
        ends, reached = self.ends, self.progress + self.rate * SAME_TIME_US
        while ends and ends[0] <= reached:
            due.append(event := self._events.pop(heapq.heappop(ends)))
            self.jobs -= event.jobs
        if not ends:
            self.pool.lanes.remove(self)


LaneT = TypeVar("LaneT", bound=Lane, covariant=True)


class Pool(Generic[LaneT]):
    """Lanes that compete. A kind of hardware supplies `divide`."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env = env
        self.lanes: list[LaneT] = []
        """Those with jobs."""
        self.changed = False
        self._advanced_us = 0.0
        self._timer: simpy.Event | None = None

    def divide(self) -> None:
        """Sets the rate of every lane in `lanes`."""
        raise NotImplementedError

    def advance(self, elapsed_us: float) -> None:
        for lane in self.lanes:
            lane.progress += lane.rate * elapsed_us

    def begin_change(self) -> None:
        """Brings the lanes up to now. Rates are set again once, after all else that happens now."""
        self._catch_up()
        self._settle_last()

    def _catch_up(self) -> None:
        now = self.env.now
        self.advance(now - self._advanced_us)
        self._advanced_us, self._timer, self.changed = now, None, True

    def _settle_last(self) -> None:
        settled = Ending(self.env)
        settled.callbacks.append(self._settle)
        self.env.schedule(settled, AFTER_ALL_ELSE)

    def _settle(self, _: object = None) -> None:
        self.changed = False
        self.divide()
        wait_us = math.inf
        for lane in self.lanes:
            if (own_us := (lane.ends[0] - lane.progress) / lane.rate) < wait_us:
                wait_us = own_us
        if self.lanes:
            # Late in a long run, a shorter wait than the spacing of floats would never move the clock.
            least_us = math.ulp(self._advanced_us)
            self._timer = simpy.Timeout(self.env, wait_us if wait_us > least_us else least_us)
            self._timer.callbacks.append(self._ring)

    def _ring(self, timer: simpy.Event) -> None:
        if timer is not self._timer:
            return
        self._catch_up()
        due: list[Ending] = []
        for lane in tuple(self.lanes):
            lane.pop_due(due)
        for event in due:
            callbacks, event.callbacks = event.callbacks, None  # type: ignore[assignment]
            for callback in callbacks:
                callback(event)
        if self.env.peek() > self._advanced_us:
            self._settle()
        else:
            self._settle_last()
