"""What becomes of a computed tile: it is stored, across a link if need be, and then signalled."""

from functools import lru_cache, partial

import simpy

from ctaflow.sim.des.critical_path import START, Milestone
from ctaflow.sim.des.fabric import Flow
from ctaflow.sim.des.queues import Release, Scoreboard
from ctaflow.sim.des.world import World
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.dependencies import InEdge


class TileStores:
    def __init__(self, world: World, op: Tiled) -> None:
        plan, system, step_rows = world.plan, world.system, world.plan.workload.rows
        self._world, self._op, self._recorder = world, op, world.recorder
        rows = op.share.rows(step_rows)
        held = [(target.device, target.share.rows(step_rows)) for target in plan.linked_targets(op, system)]
        self.flows = [self._row_flows(top, held) for top in range(*rows, op.tile_shape[0])]
        """For each row of tiles, the flows that carry its tiles to other devices."""
        self.term = "io" if op.for_io else "link"
        self.last_signal = START
        self._scoreboards: list[Scoreboard] = []
        # The tiles of one wave wait for the same events, so they can share one condition too.
        self._all_of = lru_cache(maxsize=2)(world.env.all_of)
        self._latency_us = max((flow.latency_us for flows in self.flows for flow in flows), default=0.0)
        self._bytes = float(op.sent_tile_bytes(rows))
        share = system.protocol.classical_store_share if op.kernel == "classical" else 1.0
        self._link_bytes = self._bytes / share
        buffered = float(op.store_buffer_bytes(system)) / max(float(op.tile_bytes(rows)), 1.0)
        self._unbuffered_bytes = self._link_bytes - buffered * self._bytes

        self.idle_signal_us, self.busy_signal_us = (
            float(costs.store_us + (costs.fence_us if plan.signals(op) else 0.0))
            for costs in (
                op.handover(system, plan.signalled(op), self._latency_us, busy) for busy in (False, True)
            )
        )

    def _row_flows(self, top: int, held: list[tuple[int, Span]]) -> tuple[Flow, ...]:
        """Returns the flows to the devices that hold any rows of the tiles which start at row `top`."""
        bottom = top + self._op.tile_shape[0]
        targets = [device for device, (start, stop) in held if start < bottom and top < stop > start]
        return self._world.fabric.flows(
            self._op.device, targets, "sm", multicasts=not self._op.stores_stripes
        )

    def connect(self, edge: InEdge, consumer: Tiled, release: Release) -> Scoreboard:
        """Adds and returns the scoreboard through which this producer's tiles release a consumer's."""
        costs = self._op.handover(self._world.system, consumer, self._latency_us)
        # A classical CTA pays its prologue whether or not it had to wait.
        delay_us = costs.visibility_us + (0.0 if consumer.kernel == "classical" else costs.prologue_us)
        self._scoreboards.append(Scoreboard(edge, release, float(delay_us)))
        return self._scoreboards[-1]

    def send(self, flows: tuple[Flow, ...], tile: int, signal_us: float, cause: Milestone) -> simpy.Event:
        """Sends a tile over its links. The event fires once it has drained, and it is then signalled."""
        if len(flows) == 1:
            drained = flows[0].lane.serve(self._link_bytes)
        else:
            drained = self._all([flow.lane.serve(self._link_bytes) for flow in flows])
        drained.callbacks.append(partial(self._drained, flows, tile, signal_us, cause))
        return drained

    def buffered(self, flows: tuple[Flow, ...]) -> simpy.Event | None:
        """Returns an event for when the unsent rest of a tile fits in its SM's store buffer.

        Returns None if the whole tile fits.
        """
        if self._unbuffered_bytes <= 0:
            return None
        return self._all([flow.lane.after(self._unbuffered_bytes) for flow in flows])

    def signal(self, tile: int, signal_us: float, cause: Milestone) -> None:
        """Counts a tile on its consumers' scoreboards, `signal_us` after its last byte has left its SM."""
        if (signalled_us := cause[0] + signal_us) > self.last_signal[0]:
            self.last_signal = signalled_us, "fences", cause
        for scoreboard in self._scoreboards:
            scoreboard.count(tile, signalled_us, cause)
        if self._recorder:
            self._recorder.signalled(self._op, tile, signalled_us)

    def signal_unseen(self, tiles: list[int]) -> None:
        """Counts tiles as if they had always been there. No consumer may look until they are complete."""
        for scoreboard in self._scoreboards:
            scoreboard.count_unseen(tiles)

    def _drained(
        self, flows: tuple[Flow, ...], tile: int, signal_us: float, sent: Milestone, _: object
    ) -> None:
        now_us = self._world.env.now
        self.signal(tile, signal_us, (now_us, self.term, sent))
        if recorder := self._recorder:
            for flow in flows:
                recorder.transfer(self._op, self._op.device, flow.targets, sent[0], now_us, self._bytes)

    def _all(self, events: list[simpy.Event]) -> simpy.Event:
        return events[0] if len(events) == 1 else self._all_of(tuple(events))
