"""Enqueues a replica's steps behind one another, in each process that drives its devices."""

import time
from collections.abc import Sequence

import numpy as np

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.handles import Event, Stream
from ctaflow.runtime.execution.executor import Executor, load_beside
from ctaflow.runtime.execution.job import Job
from ctaflow.runtime.execution.runs import StreamRun
from ctaflow.runtime.execution.steps import Steps
from ctaflow.runtime.launchers.packing import Packing
from ctaflow.runtime.measurement.inputs import fill_pasts
from ctaflow.runtime.ranks.flags import Flags


class Stepper:
    """Has up to `in_flight` steps on the GPUs, which take its sets of buffers in turn.

    Steps are numbered from 1. Once the first device is through with a step, its number is written to the
    control's `go`. Once this process's devices all are, it is written to the process's `done`.
    """

    def __init__(self, executors: Sequence[Executor], job: Job, in_flight: int) -> None:
        assert job.limits
        self.executors, first = executors, executors[0]
        self._world, self._driver, self._control = first.world, first.driver, first.context.control
        sets = [executors, *(load_beside(job, executors) for _ in range(in_flight - 1))]
        # Graphs of different steps would not keep their order on each device.
        self._steps = [Steps(own, job.limits.sizes, graphs=in_flight == 1) for own in sets]
        fill_pasts(first)
        workload = first.plan.workload
        self._ids = np.random.default_rng(0).integers(
            workload.graph.output.width, size=workload.rows, dtype=np.int32
        )
        self._home = home_stream(self._driver, self._world.gpu)
        self._uploads, self._event = self._driver.stream(self._world.gpu), self._driver.event(self._world.gpu)
        self._marks: list[Event] = []
        self._origin_s = 0.0

    def start_clock(self) -> None:
        """Forgets the steps so far, and ties the GPU's timer to the host's clock. The GPU must be idle."""
        self._marks = [self._driver.event(self._world.gpu, timed=True)]
        self._driver.record(self._home, self._marks[0])
        self._driver.wait(self._home)
        self._origin_s = time.perf_counter()

    def enqueue(self, number: int, packing: Packing) -> None:
        """Enqueues a step. The step that last had its buffers must be done on all devices."""
        driver, home, control = self._driver, self._home, self._control
        steps, ids = self._steps[number % len(self._steps)], self._ids[: packing.rows]
        if len(self._steps) == 1:
            steps.starter(packing, ids)(home.handle)
        else:
            self._enqueue_in_flight(number, steps.upload(self._uploads, packing, ids))
        self._marks.append(driver.event(self._world.gpu, timed=True))
        driver.record(home, self._marks[-1])
        if self._world.rank is not None:
            steps.executors[0].world.service(Flags).clear(home)
        driver.write_value(home, control.done_addresses[self._world.rank or 0], number)

    def ends_s(self) -> list[float]:
        """Returns when each step since `start_clock` ended on all devices, by `time.perf_counter`."""
        self._driver.wait(self._home, self.executors[0].deadline_s)
        origin, *ends = self._marks
        own = [self._origin_s + self._driver.elapsed_us(origin, end) / 1e6 for end in ends]
        by_process = self._world.gather(own)
        for steps in self._steps:
            for executor in steps.executors:
                executor.stages.check()
        return [max(each) for each in zip(*by_process, strict=True)]

    def _enqueue_in_flight(self, number: int, run: StreamRun) -> None:
        """Starts a run behind its upload and not behind the last step, and joins it to the home stream."""
        for stream in run.streams:
            self._follow(stream, self._uploads)
        run.enqueue()
        if self._world.drives(0):
            self._driver.write_value(self.executors[0].devices.stream(0), self._control.go_address, number)
        for stream in run.streams:
            self._follow(self._home, stream)

    def _follow(self, stream: Stream, earlier: Stream) -> None:
        self._driver.record(earlier, self._event)
        self._driver.wait_event(stream, self._event)
