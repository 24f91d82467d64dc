"""Times single runs of a loaded Plan on random input, and checks its result."""

import math
import time

from ctaflow.runtime.cuda.handles import Enqueue
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.execution.runs import Graphs, StreamRun, as_graphs
from ctaflow.runtime.measurement.checking import worst_error
from ctaflow.runtime.measurement.inputs import fill_input
from ctaflow.runtime.measurement.timing import Stopwatch
from ctaflow.sim.hardware.timing import Timing

REST_S = 0.02
_REST_PER_RUN, _LONGEST_REST_S = 3, 0.3
"""A long run earns a longer rest. On an H200, runs of 25 ms that are 20 ms apart bring on the power limit."""
SETTLE_S = 0.6
"""How long a looped case runs without a pause. The sustained power limit sets in within the first third."""
_QUEUE_COMMANDS = 400
"""How many commands safely fit behind the gate. The driver blocks the host once a stream's queue is full."""
_LONGEST_SERIES = 20_000


class TimingTrial:
    _rested_at_s = 0.0
    """When the GPUs will have rested enough. All trials share it, as they warm the same GPUs."""

    def __init__(self, executor: Executor, timing: Timing) -> None:
        self.executor, self.timing = executor, timing
        self._driver, self._plan = executor.driver, executor.plan
        self._tokens = self._plan.workload.tokens
        self._run = run = executor.bind(self._tokens)
        self.launcher: StreamRun | Graphs = as_graphs(self._plan, run) if self._queued else run
        self._work: Enqueue = self._enqueue_queued if self._queued else self._enqueue_eagerly
        self.host_us: list[float] = []
        """The host's mean time for a launch, in each eager run so far."""
        self.queueing_us = math.inf
        """The least time that the host has taken to queue a run."""
        self._gated_steps = run.steps_within(_QUEUE_COMMANDS)
        self.stopwatch = Stopwatch(self._driver, self.launcher.streams, deadline_s=self.executor.deadline_s)
        fill_input(executor)
        self._time(1, ahead=None)

    @property
    def _queued(self) -> bool:
        return self.timing.launch == "queued"

    def rested_us(self) -> float:
        self._rest()
        return self._time(1, ahead=int(self._queued))[0]

    def looped_us(self) -> list[float]:
        """Times `repeats` runs in a row, or enough for the clock to settle, starting from rest."""
        count = self.timing.repeats or min(math.ceil(SETTLE_S * 1e6 / self.rested_us()) + 8, _LONGEST_SERIES)
        self._rest()
        if not self._queued:  # An eager caller waits for each result, so each run pays for its launches.
            return [self._time(1, ahead=0)[0] for _ in range(count)]
        ahead, samples = max(_QUEUE_COMMANDS // self._run.commands, 1), list[float]()
        while len(samples) < count:
            samples += self._time(min(count - len(samples), _LONGEST_SERIES), ahead=ahead)
        return samples

    def error(self) -> float:
        """Runs once on buffers that are filled with NaN, and returns the error against the reference."""
        self.executor.buffers.poison()
        fill_input(self.executor)
        self._time(1, ahead=None)
        return worst_error(self.executor)

    def _enqueue_queued(self) -> None:
        """Enqueues a run. One that is too long for the driver's queues opens the gate part of the way in."""
        run, began = self.launcher, time.perf_counter()
        if isinstance(run, Graphs) or not self.outruns_gate:
            run.enqueue()
            self.queueing_us = min(self.queueing_us, (time.perf_counter() - began) * 1e6)
            return
        for position in range(len(run.steps)):
            if position == self._gated_steps:
                whole_us = (time.perf_counter() - began) * 1e6 * len(run.steps) / position
                self.queueing_us = min(self.queueing_us, whole_us)
                self.stopwatch.open_gate()
            run.enqueue_step(position)

    @property
    def outruns_gate(self) -> bool:
        return self._queued and self.launcher is self._run and self._gated_steps < len(self._run.steps)

    @property
    def is_long_graph(self) -> bool:
        """Whether the run is a graph that may fill the driver's queue, and so make the gate time out."""
        return isinstance(self.launcher, Graphs) and self._gated_steps < len(self._run.steps)

    def _enqueue_eagerly(self) -> None:
        """Enqueues a run while the clock is running, at no more than one launch every `launch_us`."""
        began, count, pace_s = time.perf_counter(), len(self._run.steps), (self.timing.launch_us or 0) / 1e6
        for position in range(count):
            _spin_until(began + (position + 1) * pace_s)
            self._run.enqueue_step(position)
        self.host_us.append((time.perf_counter() - began) / count * 1e6)

    def _rest(self) -> None:
        rest_s = max(REST_S, TimingTrial._rested_at_s - time.perf_counter())
        if self._queued:
            time.sleep(rest_s)
        else:  # A core that has slept takes several times as long over its next launches.
            _spin_until(time.perf_counter() + rest_s)

    def _time(self, count: int, *, ahead: int | None) -> list[float]:
        samples = self.stopwatch.time_series(self._work, count, ahead=ahead)
        TimingTrial._rested_at_s = time.perf_counter() + min(
            _REST_PER_RUN * sum(samples) / 1e6, _LONGEST_REST_S
        )
        self.executor.stages.check()
        return samples


def _spin_until(moment_s: float) -> None:
    while time.perf_counter() < moment_s:
        pass
