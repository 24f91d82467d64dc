"""What it costs a tiled operation to pass its tiles on: bursts on the link, fences and signals."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ctaflow.sim.analytic.marks import group_rows
from ctaflow.sim.analytic.ports import Usage, fullest
from ctaflow.sim.analytic.timeline import Timeline
from ctaflow.sim.arrays import Floats, Quantity, larger, smaller
from ctaflow.sim.geometry import Share
from ctaflow.sim.hardware.tiles import handover, store_buffer_bytes, tile_bytes
from ctaflow.sim.operations import Tiled


class Sends(NamedTuple):
    burst: float
    """Tiles that it starts, and so sends, at one time."""
    all_rows: float
    """Tiles that its fullest port carries for each one of its own. Zero if they stay on the GPU."""
    first_rows: float
    last_rows: float
    """The same for the first and the last rows, which differ only if the output is sharded."""
    alone: float
    """The same if the other pieces of its stage sent nothing."""
    stagger_us: Quantity
    """How long after the first of those pieces the host starts the last."""


def sends_of(timeline: Timeline, ops: Sequence[Tiled], usages: Sequence[Usage]) -> list[Sends]:
    """`usages` are those of `tile_usage` with its default weight."""
    first = last = every = _carried(ops, usages)
    if any(op.targets[0].share.parts > 1 for op in ops):
        first = _carried(ops, [tile_usage(timeline, op, lambda s: s.part == 0) for op in ops])
        last = _carried(ops, [tile_usage(timeline, op, lambda s: s.part == s.parts - 1) for op in ops])
    alone = [
        max(usage.values(), default=0.0) / op.grid_columns for op, usage in zip(ops, usages, strict=True)
    ]
    return list(map(Sends, _bursts(timeline, ops), every, first, last, alone, _staggers_us(timeline, ops)))


def _staggers_us(timeline: Timeline, ops: Sequence[Tiled]) -> list[Quantity]:
    """Only a first stage waits for the host, and only as far as earlier phases don't outlast the host."""
    sources = [op.name for op in ops if not timeline.plan.producers[op.name]]
    late_us = (timeline.issued + len(sources)) * timeline.issue_us - timeline.frontier_us
    stagger_us = smaller(larger(late_us, 0.0), (len(sources) - 1) * timeline.issue_us)
    return [stagger_us if op.name in sources else 0.0 for op in ops]


def tile_usage(
    timeline: Timeline, op: Tiled, weight: Callable[[Share], float] = lambda s: 1 / s.parts
) -> Usage:
    """In tiles for each row of them, if a target with some share of the rows gets this weight of them."""
    amounts = ((target.device, op.grid_columns * weight(target.share)) for target in op.targets)
    return timeline.ports.usage(op.device, amounts, stores=True)


def _carried(ops: Sequence[Tiled], usages: Sequence[Usage]) -> list[float]:
    """The pieces of one stage end their waves, and so send, together."""
    senders: dict[str, list[Usage]] = defaultdict(list)
    for op, usage in zip(ops, usages, strict=True):
        senders[op.targets[0].buffer.tensor].append(usage)
    return [
        fullest(usage, senders[op.targets[0].buffer.tensor]) / op.grid_columns
        for op, usage in zip(ops, usages, strict=True)
    ]


def _bursts(timeline: Timeline, ops: Sequence[Tiled]) -> list[float]:
    """A stage starts the tiles of all rows that reach it together, as far as it has SMs for them."""
    bursts = []
    finished_rows: dict[str, float] = {}
    for op in ops:
        rows_a_tile, group = op.tile_shape[0] / op.grid_columns, group_rows(timeline.plan, op)
        producers = timeline.plan.producers[op.name]
        # Behind a producer on its own stream, a stage finds its rows waiting, as a source does.
        waiting = not producers or any(
            timeline.streams[name] == timeline.streams[op.name] for name in producers
        )
        arriving = math.inf if waiting else max(finished_rows[name] for name in producers)
        bursts.append(min(max(arriving, group) / rows_a_tile, op.sms))
        finished_rows[op.name] = max(bursts[-1] * rows_a_tile, group)
    return bursts


class Output:
    """The costs for a stage whose full wave takes `wave_us` to compute."""

    def __init__(self, timeline: Timeline, op: Tiled, sends: Sends, wave_us: Quantity) -> None:
        system, route, classical = timeline.system, timeline.ports.route, op.kernel == "classical"
        link_bytes = tile_bytes(timeline.plan, op, timeline.tokens)
        link_bytes = link_bytes / (system.protocol.classical_store_share if classical else 1)
        self._sms, self.burst = op.sms, sends.burst
        self.wire_us = link_bytes / route.store_bytes_per_us if route else 0.0
        """One tile through a free port."""
        # A wave that spans several shares of the rows spreads over their targets.
        wave_rows = op.sms / op.grid_columns * op.tile_shape[0]
        spread = 1 - smaller(timeline.tokens / op.targets[0].share.parts / wave_rows, 1.0)
        # Of the shares, one stays on the device.
        parts = op.targets[0].share.parts
        in_turn = max(max(sends.first_rows, sends.last_rows) * (1 - 1 / parts), sends.all_rows)
        self.send_us, last_us = (
            (focused + spread * (sends.all_rows - focused)) * self.wire_us
            for focused in (in_turn, sends.last_rows)
        )
        # Pieces that start apart have the port to themselves for that much of a burst.
        apart_us = sends.stagger_us / smaller(op.grid_rows(timeline.tokens) * op.grid_columns, op.sms)
        self._passing_us, self.last_send_us = (
            larger(us - apart_us, smaller(us, sends.alone * self.wire_us)) for us in (self.send_us, last_us)
        )

        latency_us = route.latency_us if route and sends.all_rows else 0.0
        idle = handover(system, timeline.plan, op, latency_us)
        busy = idle if classical else handover(system, timeline.plan, op, latency_us, busy=True)
        signals = timeline.plan.signals(op)
        self.signal_us = idle.store_us + idle.fence_us * signals
        self._busy_signal_us = busy.store_us + busy.fence_us * signals
        self.visibility_us = idle.visibility_us

        self.poll_us = 0.0 if classical else idle.prologue_us
        """Paid only by an SM that waits for its tile."""
        self.prologue_us = system.protocol.classical_cta_us + idle.prologue_us if classical else 0.0
        """Paid by every tile."""
        self.held_us = self.prologue_us + self.signal_us if classical else 0.0
        """A classical CTA holds its SM from its prologue until it has signalled."""
        unbuffered = 1.0 if classical else larger(1 - store_buffer_bytes(system, op) / link_bytes, 0.0)
        backlog_us = op.sms * self.send_us - wave_us - self.held_us
        # The busier the link, the more a burst runs into the next and merges with it.
        merging = op.sms * self.send_us / (op.sms * self.send_us + wave_us + self.held_us)
        burst = sends.burst + (op.sms - sends.burst) * merging
        self.stall_us = larger(burst * self.send_us * unbuffered, backlog_us)
        """Each wave: until the rest of a tile fits in its SM's buffer, or longer if the link falls behind."""

    def passing_on_us(self, own: Floats, left: Floats) -> Quantity:
        """What a wave adds to its computing until its first `own` tiles are signalled, of `left` in all."""
        signal_us = (left > self._sms) * (self._busy_signal_us - self.signal_us) + (
            self.prologue_us + self.signal_us
        )
        send_us = (own == left) * (self.last_send_us - self._passing_us) + self._passing_us
        return np.minimum(np.maximum(own, self.burst), left) * send_us + signal_us
