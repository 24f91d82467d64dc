"""Records when each launch and each CTA of a run started and ended."""

import functools
import time
from bisect import bisect_left
from dataclasses import replace

import numpy as np

from ctaflow.runtime.cuda.handles import Enqueue, Event
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.execution.runs import StreamRun
from ctaflow.runtime.execution.schedule import Step
from ctaflow.runtime.measurement.timing import Stopwatch
from ctaflow.runtime.measurement.trial import REST_S
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.trace import LAUNCH, Trace

_START, _END = 0, 1


def record_trace(executor: Executor, *, gated: bool) -> tuple[Trace, dict[str, float]]:
    """Returns a rested run's trace, and each tiled operation's median cycles in a tile's main loop.

    The run is on streams, with events around each launch, so it is a few µs a launch slower than a timed one.
    """
    tokens, stages = executor.plan.workload.tokens, executor.make_stages(trace=True)
    marks = _Marks(run := executor.bind(tokens, stages))
    stopwatch = Stopwatch(executor.driver, run.streams, deadline_s=executor.deadline_s)
    stopwatch.time(marks.enqueue, gated=False)
    time.sleep(REST_S)
    stopwatch.time(marks.enqueue, gated=gated)
    stages.check()
    trace = stages.trace(tokens, marks.first_starts_us())
    launches = np.array([row for step in run.steps for row in marks.spans(step, trace)], LAUNCH)
    cycles = {name: float(np.median(tiles)) for name, tiles in stages.tile_cycles(tokens).items()}
    return replace(trace, launches=launches), cycles


class _Marks:
    """Adds timed events around every launch of a run, and an origin on each GPU, as GPUs share no timer."""

    def __init__(self, run: StreamRun) -> None:
        self._run, self._driver = run, run.driver
        firsts = {stream.gpu: stream for stream in reversed(run.streams)}
        self._origins = {gpu: (stream, run.driver.event(gpu, timed=True)) for gpu, stream in firsts.items()}
        self._spans = {
            part: [run.driver.event(part.stream.gpu, timed=True) for _ in (_START, _END)]
            for step in run.steps
            for part in step.parts
        }
        # An event between two launches would keep them from overlapping.
        self._overlapping = {step.launch.operation.name for step in run.steps if step.launch.overlaps}
        work: list[list[Enqueue]] = [
            [
                *([] if step.launch.overlaps else [functools.partial(self._mark, step, _START)]),
                *launches,
                *(
                    []
                    if step.launch.operation.name in self._overlapping
                    else [functools.partial(self._mark, step, _END)]
                ),
            ]
            for step, launches in zip(run.steps, run.work, strict=True)
        ]
        self._marked = StreamRun(run.driver, run.steps, work)

    def enqueue(self) -> None:
        for stream, origin in self._origins.values():
            self._driver.record(stream, origin)
        self._marked.enqueue()

    def first_starts_us(self) -> dict[str, float]:
        marked = (step for step in reversed(self._run.steps) if not step.launch.overlaps)
        return {
            s.launch.operation.name: self._since_origin_us(self._spans[s.parts[0]][_START]) for s in marked
        }

    def spans(self, step: Step, trace: Trace) -> list[tuple[int, int, float, float]]:
        """Returns the step's rows of `Trace.launches`. Overlapping launches are timed by their CTAs."""
        op, rows = step.launch.operation, step.launch.rows
        number = trace.operations.index(op.name)
        if isinstance(op, Tiled) and op.name in self._overlapping:
            first = bisect_left(trace.ctas["operation"], number)
            top, bottom = (first + op.grid_rows(Span(0, row)) * op.grid_columns for row in rows)
            ctas = trace.ctas[top:bottom]
            return [(number, op.device, ctas["taken_us"].min(), ctas["signalled_us"].max())]
        return [
            (number, device, self._since_origin_us(start), self._since_origin_us(end))
            for part in step.parts
            for start, end in [self._spans[part]]
            for device in part.runs_on
        ]

    def _mark(self, step: Step, which: int) -> None:
        for part in step.parts:
            self._driver.record(part.stream, self._spans[part][which])

    def _since_origin_us(self, event: Event) -> float:
        return max(self._driver.elapsed_us(self._origins[event.gpu][1], event), 0.0)
