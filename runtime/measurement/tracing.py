"""Records when each launch and each CTA of a run started and ended."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.handles import Enqueue, Event
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.execution.runs import Run
from ctaflow.runtime.execution.schedule import Step
from ctaflow.runtime.measurement.timing import Stopwatch
from ctaflow.runtime.measurement.trial import REST_S
from ctaflow.sim.plan.trace import LAUNCH, Trace

_START, _END = 0, 1


def record_trace(executor: Executor, *, gated: bool) -> tuple[Trace, dict[str, float]]:
    """A rested run's trace, and each tiled operation's median cycles in a tile's main loop.

    The run is on streams, with events around each launch, so it is a few µs a launch slower than a timed one.
    """
    tokens, stages = executor.plan.workload.tokens, executor.make_stages(trace=True)
    marks = _Marks(run := executor.bind(tokens, stages))
    stopwatch = Stopwatch(executor.driver, run.streams, deadline_s=executor.deadline_s)
    stopwatch.time(marks.enqueue, gated=False)
    time.sleep(REST_S)
    stopwatch.time(marks.enqueue, gated=gated)
    stages.check()
    names = tuple(executor.plan.operations)
    launches = marks.launches(names)
    trace = stages.trace(tokens, {names[row["operation"]]: float(row["start_us"]) for row in launches})
    cycles = {name: float(np.median(tiles)) for name, tiles in stages.tile_cycles(tokens).items()}
    return replace(trace, launches=launches), cycles


class _Marks:
    """Timed events around every part of a run, and at its start on each GPU, as GPUs share no timer."""

    def __init__(self, run: Run) -> None:
        self._run, self._driver = run, run.driver
        firsts = {stream.gpu: stream for stream in reversed(run.streams)}
        self._origins = {gpu: (stream, run.driver.event(gpu, timed=True)) for gpu, stream in firsts.items()}
        self._spans = {
            part: [run.driver.event(part.stream.gpu, timed=True) for _ in (_START, _END)]
            for step in run.steps
            for part in step.parts
        }
        work: list[list[Enqueue]] = [
            [
                functools.partial(self._mark, step, _START),
                *launches,
                functools.partial(self._mark, step, _END),
            ]
            for step, launches in zip(run.steps, run.work, strict=True)
        ]
        self._marked = Run(run.driver, run.steps, work)

    def enqueue(self) -> None:
        for stream, origin in self._origins.values():
            self._driver.record(stream, origin)
        self._marked.enqueue()

    def launches(self, operations: Sequence[str]) -> NDArray[np.void]:
        numbers, rows = {name: number for number, name in enumerate(operations)}, []
        for step in self._run.steps:
            for part in step.parts:
                span_us = [self._since_origin_us(event) for event in self._spans[part]]
                rows += [(numbers[step.launch.operation.name], device, *span_us) for device in part.runs_on]
        return np.array(rows, LAUNCH)

    def _mark(self, step: Step, which: int) -> None:
        for part in step.parts:
            self._driver.record(part.stream, self._spans[part][which])

    def _since_origin_us(self, event: Event) -> float:
        return max(self._driver.elapsed_us(self._origins[event.gpu][1], event), 0.0)
