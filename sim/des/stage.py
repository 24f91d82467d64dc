"""A tiled operation: one process for each of its SMs."""

import math
from collections.abc import Generator, Mapping

import simpy

from ctaflow.sim.des.chip import KernelLane
from ctaflow.sim.des.critical_path import Step, later, worked
from ctaflow.sim.des.machine import Machine, Process
from ctaflow.sim.des.outlet import Computed, Outlet
from ctaflow.sim.des.queues import Scoreboard, WorkQueue
from ctaflow.sim.des.ranges import RangeFlags
from ctaflow.sim.hardware.tiles import epilogue_cycles, handover, kernel_of, tile_work
from ctaflow.sim.operations import Tiled
from ctaflow.sim.plan.dependencies import intake


class Stage:
    def __init__(self, machine: Machine, op: Tiled) -> None:
        plan, system, tokens = machine.plan, machine.system, machine.plan.workload.tokens
        self._machine, self._op, self._columns = machine, op, op.grid_columns
        dependencies = intake(plan, op, tokens)
        self._queue = WorkQueue(machine.env, dependencies)
        self._flags = (
            RangeFlags(machine.env, dependencies, self._columns) if dependencies.range_ends else None
        )
        self.outlet = Outlet(machine, op)
        self._feeds = dependencies.feeds
        self._scoreboards: list[Scoreboard] = []
        self._lane = KernelLane(
            machine.chips[op.device],
            op.device,
            op.sms,
            lambda crowd: tile_work(system, plan, op, tokens, crowd=crowd),
        )
        self._epilogue_share = float(epilogue_cycles(system, op)) / self._lane.demand(1.0).cycles
        self._first_us, self._busy_us = math.inf, [0.0] * plan.devices[op.device].sms

    def connect(self, stages: Mapping[str, "Stage"]) -> None:
        """Gives each of its producers a scoreboard that fills its queue, or raises its flags."""
        release = (self._flags or self._queue).release
        for feed in self._feeds:
            self._scoreboards.append(stages[feed.producer].outlet.connect(feed, self._op, release))

    def run(self, cause: Step) -> Process:
        machine, op, env = self._machine, self._op, self._machine.env
        yield env.timeout(kernel_of(machine.system, op).start_us)
        started = (env.now, "launches", cause)
        sm = self._classical_sm if op.kernel == "classical" else self._persistent_sm
        with machine.holding(op.device, op.sms) as sms:
            yield env.all_of([env.process(sm(index, started)) for index in sms])
        machine.occupy(op.name, self._first_us, max(self._busy_us))
        yield machine.until(self.outlet.last_signal[0])
        return self.outlet.last_signal

    def _persistent_sm(self, sm: int, step: Step) -> Process:
        """Other warps poll, store and signal, so only a link that can't take its tiles holds it up."""
        env, queue, flags, outlet = self._machine.env, self._queue, self._flags, self.outlet
        draining: simpy.Event | None = None
        while queue.unclaimed:
            tile, ready = queue.take() or (yield queue.poll())
            step = later(step, ready)
            if flags is None or flags.is_whole(tile, env.now):
                computed, step = yield from self._compute(tile, sm, step[0], step)
            else:
                computed, step = yield from self._compute_by_ranges(flags, tile, sm, step)
            signal_us = outlet.busy_signal_us if queue.unclaimed else outlet.idle_signal_us
            flows = outlet.flows[tile // self._columns]
            if not flows:
                outlet.signal(computed, signal_us, step)
                continue
            if draining is not None and not draining.processed:
                yield draining
                step = (env.now, outlet.term, step)
            draining = outlet.send(flows, computed, signal_us, step)
            if buffered := outlet.buffered(flows):
                yield buffered
                step = (env.now, outlet.term, step)
        if draining is not None:
            yield draining
        return step

    def _classical_sm(self, sm: int, step: Step) -> Process:
        """Each tile is a CTA of its own, which holds the SM from its prologue until it has signalled."""
        env, system, queue, outlet = self._machine.env, self._machine.system, self._queue, self.outlet
        prologue_us = float(
            system.protocol.classical_cta_us + handover(system, self._machine.plan, self._op).prologue_us
        )
        while queue.unclaimed:
            tile, ready = queue.take() or (yield queue.poll())
            step = later(step, ready)
            yield env.timeout(prologue_us)
            computed, step = yield from self._compute(tile, sm, step[0], (env.now, "fences", step))
            if flows := outlet.flows[tile // self._columns]:
                yield outlet.send(flows, computed, outlet.idle_signal_us, step)
                step = (env.now, outlet.term, step)
            else:
                outlet.signal(computed, outlet.idle_signal_us, step)
            yield env.timeout(outlet.idle_signal_us)
            step = (env.now, "fences", step)
        return step

    def _compute_by_ranges(
        self, flags: RangeFlags, tile: int, sm: int, step: Step
    ) -> Generator[simpy.Event, object, tuple[Computed, Step]]:
        """Works on as much of K as exists, and waits for more."""
        done, start_us = 0, math.inf
        while True:
            ready, step = yield from flags.await_more(tile, done, step)
            start_us, share = min(start_us, step[0]), flags.shares[ready] - flags.shares[done]
            (*_, loop_end_us), step = yield from self._compute(tile, sm, step[0], step, share)
            if (done := ready) == flags.count:
                return (tile, sm, start_us, start_us, loop_end_us), step

    def _compute(
        self, tile: int, sm: int, taken_us: float, cause: Step, share: float = 1.0
    ) -> Generator[simpy.Event, object, tuple[Computed, Step]]:
        lane, start_us = self._lane, cause[0]
        done = lane.serve(share)
        compute_us, clocked_us = lane.compute_us, lane.clocked_us
        if start_us < self._first_us:
            self._first_us = start_us
        yield done
        end_us = self._machine.env.now
        self._busy_us[sm] += end_us - start_us
        loop_end_us = end_us - (end_us - start_us) * min(self._epilogue_share / share, 1.0)
        step = worked(
            cause, end_us, self._op.name, lane.compute_us - compute_us, lane.clocked_us - clocked_us
        )
        return (tile, sm, taken_us, start_us, loop_end_us), step

    def stuck(self) -> str:
        """Of a stage that never ended: its first CTA that isn't ready, and what that waits for."""
        tile, group = (self._flags or self._queue).first_missing()
        row, column = divmod(tile, self._columns)
        missing = (
            f"{n} of the tiles of {board.producer!r}"
            for board in self._scoreboards
            if (n := board.counts[group])
        )
        return (
            f"CTA {tile} (tile row {row}, column {column}) of {self._op.name!r} on device {self._op.device} "
            f"waits for {' and '.join(missing)}"
        )
