"""The CTAs of one launch of a tiled operation. Each is a SimPy process that takes tile after tile."""

import math
from collections.abc import Callable, Generator
from typing import Any

import simpy

from ctaflow.sim.des.chip import KernelLane
from ctaflow.sim.des.critical_path import Milestone, later, worked
from ctaflow.sim.des.queues import WorkQueue
from ctaflow.sim.des.ranges import RangeFlags
from ctaflow.sim.des.stores import Computed, TileStores
from ctaflow.sim.des.world import Process, World
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.tiled import Tiled

_Computing = Generator[simpy.Event, Any, tuple[Computed, Milestone]]


class Grid:
    """The CTAs of one launch, which take tiles from `queue`, compute them and hand them to `stores`."""

    def __init__(
        self,
        world: World,
        op: Tiled,
        rows: Span,
        lane: KernelLane,
        queue: WorkQueue,
        flags: RangeFlags | None,
        stores: TileStores,
    ) -> None:
        self._world, self._env, self._op, self._columns = world, world.env, op, op.grid_columns
        self._lane, self._queue, self._flags, self._stores = lane, queue, flags, stores
        self._shares = dict(
            enumerate(
                op.tile_shares(world.plan.site(op, world.system), rows).tolist(),
                rows.start // op.tile_shape[0],
            )
        )
        self._start_us = float(op.parameters(world.system).start_us)
        self._epilogue_share = float(op.epilogue_cycles(world.system)) / lane.demand(1.0).cycles
        self._first_us, self._busy_us = math.inf, [0.0] * world.plan.devices[op.device].sms

    def run(self, cause: Milestone) -> Generator[simpy.Event, Any, None]:
        """Runs a launch whose CTAs all start at once."""
        world, op, env = self._world, self._op, self._env
        yield env.timeout(self._start_us)
        started = (env.now, "launches", cause)
        cta = self._classical_ctas if op.kernel == "classical" else self._persistent_cta
        with world.holding(op.device, op.sms) as sms:
            yield env.all_of([env.process(cta(sm, started)) for sm in sms])
        world.occupy(op.name, self._first_us, max(self._busy_us))

    def run_on_free_sms(
        self, cause: Milestone, resident: Callable[[Milestone], None]
    ) -> Generator[simpy.Event, Any, None]:
        """Runs a launch whose CTAs each start when a CTA of an earlier launch leaves its SM.

        A CTA's index decides its first tile. `resident` is called once every CTA has an SM.
        """
        world, op, queue = self._world, self._op, self._queue
        first_tiles = [queue.take() for _ in range(min(queue.unclaimed, op.sms))][::-1]
        relaunch_us = float(op.parameters(world.system).relaunch_us)
        running, ended = len(first_tiles), self._env.event()
        timers: dict[float, simpy.Event] = {}

        def cta(sm: int, freed: Milestone) -> Process:
            nonlocal running
            first = first_tiles.pop()
            if not first_tiles:
                resident(later(cause, freed))
            start_us = max(freed[0] + relaunch_us, cause[0] + self._start_us, self._env.now)
            # SMs that came free together share one timer.
            if start_us not in timers:
                timers[start_us] = world.until(start_us)
            yield timers[start_us]
            last = yield from self._persistent_cta(sm, (start_us, "launches", later(cause, freed)), first)
            if not (running := running - 1):
                ended.succeed()
            return last[0] + self._stores.idle_signal_us, "fences", last  # The CTA exits after its signal.

        world.sm_queues[op.device].submit(cta, running)
        yield ended
        world.occupy(op.name, self._first_us, sum(self._busy_us) / op.sms)

    def _persistent_cta(
        self, sm: int, milestone: Milestone, first: tuple[int, Milestone] | None = None
    ) -> Process:
        """Runs one CTA that computes tile after tile, starting with `first` if that is given.

        Other warps poll, store and signal, so only missing input or a full link stalls the main loop.
        """
        env, queue, flags, stores = self._env, self._queue, self._flags, self._stores
        draining: simpy.Event | None = None
        while first or queue.unclaimed:
            (tile, ready), first = first or queue.take() or (yield queue.poll()), None
            if ready[0] > milestone[0]:
                milestone = ready
            if flags is None or flags.is_whole(tile, env.now):
                computed, milestone = yield from self._compute(tile, sm, milestone[0], milestone)
            else:
                computed, milestone = yield from self._compute_by_ranges(flags, tile, sm, milestone)
            signal_us = stores.busy_signal_us if queue.unclaimed else stores.idle_signal_us
            flows = stores.flows[tile // self._columns]
            if not flows:
                stores.signal(computed, signal_us, milestone)
                continue
            if draining is not None and not draining.processed:
                yield draining
                milestone = (env.now, stores.term, milestone)
            draining = stores.send(flows, computed, signal_us, milestone)
            if buffered := stores.buffered(flows):
                yield buffered
                milestone = (env.now, stores.term, milestone)
        if draining is not None and not draining.processed:
            yield draining
            milestone = (env.now, stores.term, milestone)
        return milestone

    def _classical_ctas(self, sm: int, milestone: Milestone) -> Process:
        """Runs one SM's CTAs in turn. Each has one tile, and holds the SM from its prologue to its signal."""
        env, system, queue, stores = self._env, self._world.system, self._queue, self._stores
        polling_us = self._op.handover(system, self._op, 0.0).prologue_us
        prologue_us = float(system.protocol.classical_cta_us + polling_us)
        while queue.unclaimed:
            tile, ready = queue.take() or (yield queue.poll())
            taken = later(milestone, ready)
            yield env.timeout(prologue_us)
            computed, milestone = yield from self._compute(tile, sm, taken[0], (env.now, "fences", taken))
            if flows := stores.flows[tile // self._columns]:
                yield stores.send(flows, computed, stores.idle_signal_us, milestone)
                milestone = (env.now, stores.term, milestone)
            else:
                stores.signal(computed, stores.idle_signal_us, milestone)
            yield env.timeout(stores.idle_signal_us)
            milestone = (env.now, "fences", milestone)
        return milestone

    def _compute_by_ranges(self, flags: RangeFlags, tile: int, sm: int, milestone: Milestone) -> _Computing:
        """Computes a tile whose input is still arriving.

        A GEMM works on the K ranges that are ready, and then waits for more. Any other kernel first waits for
        all the ranges that the tile needs.
        """
        done, start_us = 0, math.inf
        if flags.needed:
            while done < flags.needed[tile]:
                done, milestone = yield from flags.await_more(tile, done, milestone)
            return (yield from self._compute(tile, sm, milestone[0], milestone))
        while True:
            ready, milestone = yield from flags.await_more(tile, done, milestone)
            start_us, share = min(start_us, milestone[0]), flags.shares[ready] - flags.shares[done]
            (*_, loop_end_us), milestone = yield from self._compute(tile, sm, milestone[0], milestone, share)
            if (done := ready) == flags.count:
                return (tile, sm, start_us, start_us, loop_end_us), milestone

    def _compute(
        self, tile: int, sm: int, taken_us: float, cause: Milestone, share: float = 1.0
    ) -> _Computing:
        """Computes `share` of a tile on an SM. Returns the tile's times and the milestone at its end."""
        lane, start_us = self._lane, cause[0]
        done = lane.serve(share * self._shares[tile // self._columns])
        compute_us, clocked_us = lane.compute_us, lane.clocked_us
        if start_us < self._first_us:
            self._first_us = start_us
        yield done
        end_us = self._env.now
        self._busy_us[sm] += end_us - start_us
        epilogue = self._epilogue_share / share if self._epilogue_share < share else 1.0
        ended = worked(
            cause, end_us, self._op.name, lane.compute_us - compute_us, lane.clocked_us - clocked_us
        )
        return (tile, sm, taken_us, start_us, end_us - (end_us - start_us) * epilogue), ended
