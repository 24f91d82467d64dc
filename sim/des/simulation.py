"""Runs a Plan's launches in the order that their streams and dependencies allow."""

from collections.abc import Generator
from typing import Any

import simpy

from ctaflow.sim.case import Timing
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.des.critical_path import START, Step, later, terms_us
from ctaflow.sim.des.machine import Machine, Process
from ctaflow.sim.des.stage import Stage
from ctaflow.sim.des.untiled import CopyEngine, Exchange, Kernel
from ctaflow.sim.errors import StallError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.operations import Collective, Copy, Tiled
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.plan import Launch, Plan


def simulate(plan: Plan, system: System, timing: Timing, *, trace: bool = False) -> Estimate:
    """Raises `StallError` if the run ends with work undone."""
    launches = plan.launches()
    machine = Machine(plan, system, trace=trace)
    last = _Host(machine, launches, timing).run()

    terms = terms_us(plan, last, machine.occupancy)
    terms["launches"] += float(system.launch.once_us(plan))
    rested_us = sum(terms.values())
    energy_uj = max(chip.energy_uj for chip in machine.chips)
    throttled_us = float(system.power.throttled_us(timing, rested_us, energy_uj))
    terms["lost_clock"] += throttled_us
    return Estimate(terms, machine.recorder.trace(1 + throttled_us / rested_us) if machine.recorder else None)


def _awaited(launches: list[Launch]) -> list[list[int]]:
    """For each launch, those that must end first: its `after`, and the last one on each of its streams."""
    awaited = []
    latest: dict[tuple[int, str], int] = {}
    for position, launch in enumerate(launches):
        streams = [(device, launch.operation.stream) for device in launch.operation.devices]
        awaited.append(sorted({*launch.after, *(latest[stream] for stream in streams if stream in latest)}))
        latest.update(dict.fromkeys(streams, position))
    return awaited


class _Host:
    """Starts each launch as a process of its own, once all that it waits for has ended."""

    def __init__(self, machine: Machine, launches: list[Launch], timing: Timing) -> None:
        self._machine, self._launches = machine, launches
        tiled = (op for op in machine.plan.operations.values() if isinstance(op, Tiled))
        self._stages = {op.name: Stage(machine, op) for op in tiled}
        for stage in self._stages.values():
            stage.connect(self._stages)
        self._runners: dict[tuple[str, int], Kernel | CopyEngine | Exchange] = {}
        self._issue_us = float(machine.system.launch.issue_us(timing))
        self._ends: dict[int, Step] = {}
        self._begun: set[int] = set()

        self._awaited = _awaited(launches)
        self._pending = [len(awaited) for awaited in self._awaited]
        self._followers: list[list[int]] = [[] for _ in launches]
        for position, awaited in enumerate(self._awaited):
            for earlier in awaited:
                self._followers[earlier].append(position)

    def run(self) -> Step:
        """The step with which the last launch ends."""
        env = self._machine.env
        for position, pending in enumerate(self._pending):
            if not pending:
                env.process(self._launch(position))
        # Events and steps form no cycles, and walking them takes a quarter of a long simulation's time.
        with collection_paused():
            env.run()
        if len(self._ends) < len(self._launches):
            raise self._stall()
        return max(self._ends.values(), key=lambda step: step[0], default=START)

    def _launch(self, position: int) -> Generator[simpy.Event, Any, None]:
        machine, launch = self._machine, self._launches[position]
        cause = self._cause(position)
        yield machine.until(cause[0] + self._delay_us(launch))
        start: Step = (machine.env.now, "launches", cause)
        self._begun.add(position)
        self._ends[position] = yield from self._execute(launch, start)
        if machine.recorder:
            machine.recorder.launch(launch.operation, start[0], machine.env.now)
        for follower in self._followers[position]:
            self._pending[follower] -= 1
            if not self._pending[follower]:
                machine.env.process(self._launch(follower))

    def _cause(self, position: int) -> Step:
        """The last of all that a launch waits for."""
        cause: Step = ((position + 1) * self._issue_us, "launches", START)
        for earlier in self._awaited[position]:
            cause = later(cause, self._ends[earlier])
        return cause

    def _delay_us(self, launch: Launch) -> float:
        """From when all that it waits for has ended. A wait on another stream costs even if long over."""
        op, costs = launch.operation, self._machine.system.launch
        others = (self._launches[earlier].operation for earlier in launch.after)
        crosses = any(
            other.stream != op.stream or set(other.devices).isdisjoint(op.devices) for other in others
        )
        return (0.0 if isinstance(op, Copy) else costs.gap_us) + (costs.event_us if crosses else 0.0)

    def _execute(self, launch: Launch, start: Step) -> Process:
        op, rows = launch.operation, launch.rows
        if isinstance(op, Tiled):
            return self._stages[op.name].run(start)
        key = op.name, rows.size
        if key not in self._runners:
            if isinstance(op, Copy):
                self._runners[key] = CopyEngine(self._machine, op)
            elif isinstance(op, Collective):
                self._runners[key] = Exchange(self._machine, op, rows.size)
            else:
                self._runners[key] = Kernel(self._machine, op, rows.size)
        return self._runners[key].run(start, rows)

    def _stall(self) -> StallError:
        """Only a tiled operation can begin and never end, and the first such one holds up the rest."""
        position = min(self._begun.difference(self._ends))
        stuck = self._stages[self._launches[position].operation.name].stuck()
        return StallError(
            f"the simulation stopped with work undone: {stuck}, which it never gets. A producer must "
            "make every tile that its consumers read, and must not be launched behind them on one stream"
        )
