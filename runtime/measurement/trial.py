"""A Plan made ready for timing, on random input: its samples and its check."""

import math
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda import small_kernels
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.handles import BF16_BYTES, Enqueue, Matrix
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.execution.runs import Graphs, Run, as_graphs
from ctaflow.runtime.measurement.reference import download, reference, sample_rows
from ctaflow.runtime.measurement.timing import Stopwatch
from ctaflow.sim.hardware.timing import Timing

REST_S = 0.02
_REST_PER_RUN, _LONGEST_REST_S = 3, 0.3
"""A long run earns a longer rest. On an H200, runs of 25 ms that are 20 ms apart bring on the power limit."""
SETTLE_S = 0.6
"""Of runs with no pause. The sustained power limit sets in within the first third."""
_QUEUE_COMMANDS = 400
"""What safely fits behind the gate. The driver blocks the host once a stream's queue is full."""
_LONGEST_SERIES = 20_000
_INPUT_SEED = 0


class Trial:
    _rested_at_s = 0.0
    """Of the class, as trials that take turns warm the same GPUs."""

    def __init__(self, executor: Executor, timing: Timing) -> None:
        self.executor, self.timing = executor, timing
        self._driver, self._plan = executor.driver, executor.plan
        self._tokens = self._plan.workload.tokens
        self._run = run = executor.bind(self._tokens)
        self.launcher: Run | Graphs = as_graphs(self._plan, run) if self._queued else run
        self._work: Enqueue = self.launcher.enqueue if self._queued else self._enqueue_eagerly
        self.host_us: list[float] = []
        """For each eager run, the host's mean time for a launch."""
        self.stopwatch = Stopwatch(self._driver, self.launcher.streams, deadline_s=self.executor.deadline_s)
        self._fill_input()
        self._time(1, ahead=None)

    @property
    def _queued(self) -> bool:
        return self.timing.launch == "queued"

    def rested_us(self) -> float:
        self._rest()
        return self._time(1, ahead=int(self._queued))[0]

    def looped_us(self) -> list[float]:
        """`repeats` runs in a row, or as many as it takes to settle, starting from rest."""
        count = self.timing.repeats or min(math.ceil(SETTLE_S * 1e6 / self.rested_us()) + 8, _LONGEST_SERIES)
        self._rest()
        if not self._queued:  # An eager caller waits for each result, so each run pays for its launches.
            return [self._time(1, ahead=0)[0] for _ in range(count)]
        ahead, samples = max(_QUEUE_COMMANDS // self._run.commands, 1), list[float]()
        while len(samples) < count:
            samples += self._time(min(count - len(samples), _LONGEST_SERIES), ahead=ahead)
        return samples

    def error(self) -> float:
        """The worst relative error of any part of the output, after a run on poisoned buffers.

        The reference covers a sample of a large workload's rows. A NaN counts wherever it is.
        """
        self.executor.buffers.poison()
        self._fill_input()
        self._time(1, ahead=None)
        rows, gpu = sample_rows(self._plan.workload), self._plan.devices[0].gpu
        expected = reference(self.executor.parameters, gpu, self._whole_input(gpu)[rows].astype(np.float64))
        errors = []
        for region in self._plan.outputs:
            if not (held := region.share.rows(self._tokens)).size:
                continue
            output = download(self._driver, self.executor.buffers.view(region, held))
            if _has_nan(output.view(np.uint16)):
                return math.nan
            if (inside := (held.start <= rows) & (rows < held.stop)).any():
                wanted = expected[inside, slice(*region.columns)]
                difference = output[rows[inside] - held.start].astype(np.float64) - wanted
                errors.append(np.linalg.norm(difference) / (np.linalg.norm(wanted) or 1.0))
        return float(np.max(errors))

    def _enqueue_eagerly(self) -> None:
        """With `launch_us`, as a host would that takes that long for each launch, if this one is as fast."""
        began, count, pace_s = time.perf_counter(), len(self._run.steps), (self.timing.launch_us or 0) / 1e6
        for position in range(count):
            _spin_until(began + (position + 1) * pace_s)
            self._run.enqueue_step(position)
        self.host_us.append((time.perf_counter() - began) / count * 1e6)

    def _rest(self) -> None:
        rest_s = max(REST_S, Trial._rested_at_s - time.perf_counter())
        if self._queued:
            time.sleep(rest_s)
        else:  # A core that has slept takes several times as long over its next launches.
            _spin_until(time.perf_counter() + rest_s)

    def _time(self, count: int, *, ahead: int | None) -> list[float]:
        samples = self.stopwatch.time_series(self._work, count, ahead=ahead)
        Trial._rested_at_s = time.perf_counter() + min(_REST_PER_RUN * sum(samples) / 1e6, _LONGEST_REST_S)
        self.executor.stages.check()
        return samples

    def _fill_input(self) -> None:
        for region in self._plan.inputs:
            if (rows := region.share.rows(self._tokens)).size:
                view, gpu = self.executor.buffers.view(region, rows), self._plan.devices[region.device].gpu
                self._fill(gpu, view, (rows.start, region.columns.start))

    def _whole_input(self, gpu: int) -> NDArray[Any]:
        """Made afresh, so that a run that overwrites its input cannot pass."""
        width = self._plan.workload.dims[0]
        whole = Matrix.over(
            self._driver.allocate(gpu, self._tokens * width * BF16_BYTES), self._tokens, width
        )
        self._fill(gpu, whole, (0, 0))
        return download(self._driver, whole)

    def _fill(self, gpu: int, target: Matrix, corner: tuple[int, int]) -> None:
        stream = home_stream(self._driver, gpu)
        small_kernels.fill_normal(self._driver, stream, target, corner, _INPUT_SEED, 1.0)()
        self._driver.wait(stream)


def _spin_until(moment_s: float) -> None:
    while time.perf_counter() < moment_s:
        pass


def _has_nan(bits: NDArray[Any]) -> bool:
    """Or an infinity: the exponent's bits are all set."""
    return bool((bits & 0x7FFF).max() >= 0x7F80)
