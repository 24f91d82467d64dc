"""Enqueues a run whose arguments are all packed: as launches on streams, or as a CUDA graph for each GPU."""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Event, Stream
from ctaflow.runtime.execution.schedule import Step, StreamPart
from ctaflow.sim.plan.plan import Phase, Plan


class Branches:
    """Forks a set of streams from one stream, and joins them to it again."""

    def __init__(self, driver: Driver, streams: Iterable[Stream]) -> None:
        self._driver = driver
        self._ends = {stream: driver.event(stream.gpu) for stream in streams}

    def run(self, origin: Stream, start: Event, work: Enqueue) -> None:
        """Records `start` on the origin, forks the streams from there, calls `work`, and joins them."""
        driver, ends = self._driver, [item for item in self._ends.items() if item[0] != origin]
        driver.record(origin, start)
        for stream, _ in ends:
            driver.wait_event(stream, start)
        work()
        for stream, end in ends:
            driver.record(stream, end)
            driver.wait_event(origin, end)


class StreamRun:
    """A run as launches on streams. Producers are launched first, so it ends even if they are serialised."""

    def __init__(self, driver: Driver, steps: Sequence[Step], work: Sequence[Sequence[Enqueue]]) -> None:
        self.driver, self.steps, self.work = driver, steps, work
        self.streams = tuple(dict.fromkeys(part.stream for step in steps for part in step.parts))
        self._events: dict[StreamPart, dict[int, Event]] = defaultdict(dict)
        """Each part's end event, for each GPU that waits for the part.

        In a graph an event is either internal or external, so one can't serve both its own GPU and others.
        """
        for part in (part for step in steps for part in step.parts):
            for other in part.waits:
                self._events[other][part.stream.gpu] = driver.event(other.stream.gpu)

    @property
    def commands(self) -> int:
        """The number of entries that one run puts in the driver's queues, events included."""
        waits = sum(len(part.waits) for step in self.steps for part in step.parts)
        return sum(map(len, self.work)) + waits + len(self._events) + 3 * len(self.streams)

    def steps_within(self, commands: int) -> int:
        """Returns how many leading steps can be enqueued with at most `commands` entries in any stream."""
        queued: Counter[Stream] = Counter()
        for position, (step, launches) in enumerate(zip(self.steps, self.work, strict=True)):
            for part in step.parts:
                queued[part.stream] += len(launches) + len(part.waits) + (part in self._events)
                if queued[part.stream] > commands:
                    return max(position, 1)
        return len(self.steps)

    def enqueue(self) -> None:
        for position in range(len(self.steps)):
            self.enqueue_step(position)

    def enqueue_step(self, position: int, *, captured: bool = False) -> None:
        """Enqueues one step with its waits. If `captured`, events shared with other GPUs are external."""
        parts = self.steps[position].parts
        for part in parts:
            gpu = part.stream.gpu
            for other in part.waits:
                outside = captured and other.stream.gpu != gpu
                self.driver.wait_event(part.stream, self._events[other][gpu], external=outside)
        for launch in self.work[position]:
            launch()
        for part in parts:
            for gpu, event in self._events.get(part, {}).items():
                self.driver.record(part.stream, event, external=captured and gpu != part.stream.gpu)


class Graphs:
    """A run as one CUDA graph for each GPU. Graphs of several GPUs have not been run on hardware."""

    def __init__(self, run: StreamRun, gpus: Sequence[int]) -> None:
        self._run = run  # The run owns the memory that the graphs point at.
        self.streams = tuple(home_stream(run.driver, gpu) for gpu in gpus)
        self.replays = tuple(self._capture(stream) for stream in self.streams)
        """For each GPU, a function that launches its graph in the stream whose handle it is given."""

    def enqueue(self) -> None:
        for stream, replay in zip(self.streams, self.replays, strict=True):
            replay(stream.handle)

    def _capture(self, home: Stream) -> Callable[[int], None]:
        run, driver = self._run, self._run.driver
        branches, start = (
            Branches(driver, (s for s in run.streams if s.gpu == home.gpu)),
            driver.event(home.gpu),
        )

        def work() -> None:
            for position, step in enumerate(run.steps):
                if step.parts[0].stream.gpu == home.gpu:
                    run.enqueue_step(position, captured=True)

        return driver.capture(home, lambda: branches.run(home, start, work))


def as_graphs(plan: Plan, run: StreamRun) -> Graphs | StreamRun:
    """Returns the run as CUDA graphs, or unchanged where graphs could hang or wait for stale events.

    Three kinds of plan stay on streams:
    - Those with NCCL, which warns that graphs of several ranks can hang if one thread launches them.
    - Those whose GPUs wait for one another in a cycle. A graph waits for the latest record of an event that
      has been launched, so each GPU's graph must be launched after all that it waits for.
    - Those that pass bands between devices by flags alone. A graph doesn't know that order, so it could hang
      where launches are serialised.
    """
    if any(_hands_over_bands(plan, phase) for phase in plan.phases):
        return run
    upstream: dict[int, set[int]] = defaultdict(set)
    for step in run.steps:
        gpu, *others = {part.stream.gpu for part in step.parts}
        if others:
            return run
        waited = {other.stream.gpu for part in step.parts for other in part.waits}
        producers = (plan.operations[name] for name in plan.producers[step.launch.operation.name])
        upstream[gpu] |= (waited | {plan.devices[op.device].gpu for op in producers}) - {gpu}
    try:
        return Graphs(run, list(graphlib.TopologicalSorter(upstream).static_order()))
    except graphlib.CycleError:
        return run


def _hands_over_bands(plan: Plan, phase: Phase) -> bool:
    fed = ((op, plan.operations[name]) for op in phase.operations for name in plan.producers[op.name])
    return bool(phase.chunk_rows) and any(op.device != producer.device for op, producer in fed)
