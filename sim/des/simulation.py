"""Runs a Plan's launches in the order that their streams and dependencies allow."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

import simpy

from ctaflow.sim.collector import collection_paused
from ctaflow.sim.des.critical_path import START, Milestone, later, terms_us
from ctaflow.sim.des.jumping import SimulatedRun, over_periods, round_the_ring
from ctaflow.sim.des.layer_ends import LayerEnds
from ctaflow.sim.des.stage import Stage
from ctaflow.sim.des.untiled import CollectiveRunner, CopyRunner, KernelRunner
from ctaflow.sim.des.world import Process, World
from ctaflow.sim.errors import StallError
from ctaflow.sim.geometry import Span
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.operation import Copy, Kernel, Operation, for_kind
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.launches import Launch, awaited_elsewhere, check_size, launches_of
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.plan.ring import Ring


class _Runner(Protocol):
    """Simulates the launches of one operation."""

    def run(self, cause: Milestone, rows: Span) -> Process: ...


_RUNNERS: Mapping[type[Operation], Callable[[World, Any], _Runner]] = {
    Kernel: KernelRunner,
    Tiled: Stage,
    Copy: CopyRunner,
    Collective: CollectiveRunner,
}


# Events and milestones form no cycles, and walking them takes a quarter of a long simulation's time.
@collection_paused()
def simulate(
    plan: Plan | Ring,
    system: System,
    timing: Timing,
    *,
    trace: bool = False,
    launch_ended: Callable[[], None] | None = None,
) -> Estimate:
    """Simulates every launch, and then jumps over any layers that are left out.

    A trace has only the launches that were simulated. Raises `StallError` if the run ends with work undone.
    """
    worlds, runs = [], []
    for sample in plan.samples:
        check_size(sample, recorded=trace)
        worlds.append(World(sample, system, trace=trace))
        runs.append(_run(worlds[-1], timing, launch_ended))
    if isinstance(plan, Ring):
        rested = round_the_ring(plan, runs)
    elif plan.period:
        rested = over_periods(runs[0], plan.period, system.launch.event_us, system.launch.issue_us(timing))
    else:
        rested = runs[0].rested
    estimate = rested.under(system, timing, plan)
    if recorder := worlds[0].recorder:
        return replace(estimate, trace=recorder.trace(estimate.latency_us / rested.latency_us))
    return estimate


def _run(world: World, timing: Timing, launch_ended: Callable[[], None] | None) -> SimulatedRun:
    plan, host = world.plan, _Host(world, timing, launch_ended)
    terms = terms_us(plan, host.run(), world.occupancy)
    terms["launches"] += float(
        world.system.launch.once_us(len(plan.devices), timing, plan.workload.batch.all_tokens)
    )
    return SimulatedRun(plan, Estimate(terms, max(chip.energy_uj for chip in world.chips)), host.layer_ends)


def _awaited(launches: list[Launch]) -> list[list[int]]:
    """Returns the launches that each launch follows: its `after`, and any still running on its streams.

    A launch that overlaps follows only the one just ahead of it on its stream.
    """
    awaited = []
    running: dict[tuple[int, str], list[int]] = defaultdict(list)
    for position, (op, _, after, overlaps) in enumerate(launches):
        streams = [running[device, op.stream] for device in op.devices]
        awaited.append(streams[0][-1:] if overlaps else sorted({*after, *chain.from_iterable(streams)}))
        for stream in streams:
            if not overlaps:
                stream.clear()
            stream.append(position)
    return awaited


class _Host:
    """Starts each launch in a process, once all that it waits for has ended."""

    def __init__(self, world: World, timing: Timing, launch_ended: Callable[[], None] | None) -> None:
        launches = launches_of(world.plan)
        self._world, self._launches, self._launch_ended = world, launches, launch_ended
        self.layer_ends = LayerEnds(world, launches)
        self._runners = {
            name: for_kind(_RUNNERS, op)(world, op) for name, op in world.plan.operations.items()
        }
        self._stages = {name: runner for name, runner in self._runners.items() if isinstance(runner, Stage)}
        for stage in self._stages.values():
            stage.connect(self._stages)
        self._issue_us = float(world.system.launch.issue_us(timing))
        self._elsewhere = {
            name: awaited_elsewhere(world.plan, op) for name, op in world.plan.operations.items()
        }
        self._ends: dict[int, Milestone] = {}
        self._begun: set[int] = set()

        awaited = _awaited(launches)
        self._causes: list[Milestone] = [
            ((position + 1) * self._issue_us, "launches", START) for position in range(len(launches))
        ]
        """For each launch, the latest milestone so far among those that it waits for."""
        self._pending = [len(earlier) for earlier in awaited]
        self._followers: dict[tuple[int, bool], list[int]] = defaultdict(list)
        """The launches that wait for each launch: under True until it is resident, else until it ends."""
        for position, (launch, earlier) in enumerate(zip(launches, awaited, strict=True)):
            for other in earlier:
                self._followers[other, launch.overlaps].append(position)

    def run(self) -> Milestone:
        """Runs the simulation, and returns the milestone at which the last launch ends."""
        self._start(position for position, pending in enumerate(self._pending) if not pending)
        self._world.env.run()
        if len(self._ends) < len(self._launches):
            raise self._stall()
        return max(self._ends.values(), key=lambda milestone: milestone[0], default=START)

    def _launch_in_turn(self, position: int) -> Generator[simpy.Event, Any, None]:
        """Runs a launch. If its end makes just one other ready, that runs in the same process, and so on."""
        ready = [position]
        while len(ready) == 1:
            yield from self._launch(position := ready[0])
            ready = self._released(position, False, self._ends[position])
        self._start(ready)

    def _launch(self, position: int) -> Generator[simpy.Event, Any, None]:
        world, launch, cause = self._world, self._launches[position], self._causes[position]
        op = launch.operation
        yield world.until(cause[0] + self._delay_us(launch))
        start: Milestone = (world.env.now, "launches", cause)
        self._begun.add(position)
        if launch.overlaps or (position, True) in self._followers:
            ending = self._stages[op.name].run(start, launch.rows, partial(self._resident, position))
        else:
            ending = self._runners[op.name].run(start, launch.rows)
        self._ends[position] = yield from ending
        if world.recorder:
            world.recorder.launch(op, start[0], world.env.now)
        self.layer_ends.launch_ended(launch, self._ends[position])
        if self._launch_ended:
            self._launch_ended()

    def _resident(self, position: int, cause: Milestone) -> None:
        self._start(self._released(position, True, cause))

    def _start(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._world.env.process(self._launch_in_turn(position))

    def _released(self, position: int, resident: bool, cause: Milestone) -> list[int]:
        """Tells a launch's followers that it is resident or has ended, and returns those that are ready."""
        ready = []
        for follower in self._followers.get((position, resident), ()):
            self._causes[follower] = later(self._causes[follower], cause)
            self._pending[follower] -= 1
            if not self._pending[follower]:
                ready.append(follower)
        return ready

    def _delay_us(self, launch: Launch) -> float:
        """Returns the time from when a launch's last dependency ends until the launch starts.

        A wait on another stream costs a CUDA event, even if that stream's work ended long ago.
        """
        op, costs = launch.operation, self._world.system.launch
        elsewhere = self._elsewhere[op.name]
        crosses = elsewhere and any(self._launches[each].operation.name in elsewhere for each in launch.after)
        return (0.0 if isinstance(op, Copy) else costs.gap_us) + (costs.event_us if crosses else 0.0)

    def _stall(self) -> StallError:
        """Returns the error for a stalled run, which names the first launch that began and never ended.

        Only a tiled operation can do that.
        """
        position = min(self._begun.difference(self._ends))
        stuck = self._stages[self._launches[position].operation.name].stuck()
        return StallError(
            f"the simulation stopped with work undone: {stuck}, which it never gets. A producer must "
            "make every tile that its consumers read, and must not be launched behind them on one stream"
        )
