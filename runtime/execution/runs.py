"""Enqueues a process's share of a run whose arguments are all packed: on streams, or as a CUDA graph."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Event, Stream
from ctaflow.runtime.execution.schedule import Signals, Step
from ctaflow.runtime.ranks.flags import Flags
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.ops.collective import Collective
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

    def __init__(self, world: World, steps: Sequence[Step], work: Sequence[Sequence[Enqueue]]) -> None:
        self.world, self.steps, self.work = world, steps, work
        self.streams = tuple(dict.fromkeys(step.stream for step in steps))
        self._ends = {other: world.driver.event(world.gpu) for step in steps for other in step.waits}
        self._commands = [self._with_waits(*each) for each in zip(steps, work, strict=True)]

    @property
    def commands(self) -> int:
        """The number of entries that one run puts in the driver's queues, events included."""
        return sum(map(len, self._commands)) + 3 * len(self.streams)

    def steps_within(self, commands: int) -> int:
        """Returns how many leading steps can be enqueued with at most `commands` entries in any stream."""
        queued: Counter[Stream] = Counter()
        for index, (step, own) in enumerate(zip(self.steps, self._commands, strict=True)):
            queued[step.stream] += len(own)
            if queued[step.stream] > commands:
                return max(index, 1)
        return len(self.steps)

    def enqueue(self) -> None:
        for index in range(len(self.steps)):
            self.enqueue_step(index)

    def enqueue_step(self, index: int) -> None:
        for command in self._commands[index]:
            command()

    def _with_waits(self, step: Step, launches: Sequence[Enqueue]) -> Sequence[Enqueue]:
        """Returns the step's launches, between the commands that order them with other streams."""
        driver, end = self.world.driver, self._ends.get(step)
        if not (step.waits or step.before or step.after or end):
            return launches
        return [
            *(functools.partial(driver.wait_event, step.stream, self._ends[other]) for other in step.waits),
            *(self._signal(step, signals) for signals in step.before),
            *launches,
            *([self._signal(step, step.after)] if step.after else []),
            *([functools.partial(driver.record, step.stream, end)] if end else []),
        ]

    def _signal(self, step: Step, signals: Signals) -> Enqueue:
        raised = ((rank, step.lane, value) for rank, value in signals.raised.items())
        return self.world.service(Flags).signal(step.stream, raised, signals.awaited.items())


class GraphRun:
    """A run as a CUDA graph."""

    def __init__(self, run: StreamRun) -> None:
        driver, gpu = run.world.driver, run.world.gpu
        home, branches, start = home_stream(driver, gpu), Branches(driver, run.streams), driver.event(gpu)
        self.streams = (home,)
        self.replay = driver.capture(home, lambda: branches.run(home, start, run.enqueue))
        """Launches the graph in the stream whose handle it is given."""

    def enqueue(self) -> None:
        self.replay(self.streams[0].handle)


def as_graph(plan: Plan, run: StreamRun) -> GraphRun | StreamRun:
    """Returns the run as a CUDA graph, or unchanged where a graph could hang.

    A graph may run its branches in any order, as it can't see the waits for flags. That is safe if all
    those waits lie on one branch. Streams are always safe, as the host launches upstream first.
    """
    if run.world.rank is None:
        is_safe = not any(_hands_over_bands(plan, phase) for phase in plan.phases)
    else:
        # NCCL needs all its ranks to capture a call, or none.
        is_safe = all(run.world.gather(len({s.stream for s in run.steps if _meets_peers(plan, s)}) <= 1))
    return GraphRun(run) if is_safe and run.steps else run


def _hands_over_bands(plan: Plan, phase: Phase) -> bool:
    fed = ((op, plan.operations[name]) for op in phase.operations for name in plan.producers[op.name])
    return bool(phase.chunk_rows) and any(op.device != producer.device for op, producer in fed)


def _meets_peers(plan: Plan, step: Step) -> bool:
    """Whether the step waits for another rank, or another rank for it."""
    op = step.launch.operation
    beside = (plan.operations[name] for name in (*plan.producers[op.name], *plan.consumers[op.name]))
    is_tiled = any(other.device != op.device for other in beside)
    return bool(step.before or step.after or is_tiled or isinstance(op, Collective))
