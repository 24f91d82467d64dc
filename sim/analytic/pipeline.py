"""Tiled operations that feed one another: the longest path through a fixed number of marked rows.

A stage takes equal tiles in order. So it has done row j at the latest of, over all rows i up to j, the
arrival of row i plus its own time for rows i to j. That maximum lies near the first rows if the stage is
slower than what feeds it, and near the last if it is faster, so a few marks at both ends stand for all rows.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ctaflow.sim.analytic.cases import anywhere, hashable, latest, per_case
from ctaflow.sim.analytic.marks import (
    group_rows,
    marked_rows,
    marked_waves,
    pairs_of,
    queue_band,
    queue_range,
)
from ctaflow.sim.analytic.outputs import sends_of, tile_usage
from ctaflow.sim.analytic.pace import Pace, paces_of
from ctaflow.sim.analytic.ports import Usage
from ctaflow.sim.analytic.terms import Terms
from ctaflow.sim.analytic.timeline import Activity, Timeline
from ctaflow.sim.arrays import Floats, Quantity, choose, larger, smaller
from ctaflow.sim.hardware.link import Port
from ctaflow.sim.hardware.tiles import kernel_of
from ctaflow.sim.operations import Tiled


class _Stage(NamedTuple):
    op: Tiled
    pace: Pace
    first_us: Quantity
    """When it takes its first tile."""
    end_us: Quantity
    visible_us: Floats
    """When a consumer's queue has each mark."""
    slowest_us: Quantity
    """The longest that this stage or one ahead of it is busy."""
    overhead: Terms
    """What a tile's way to this stage costs besides the kernels' work."""


def add_pipeline(timeline: Timeline, ops: Sequence[Tiled]) -> None:
    usages = [tile_usage(timeline, op) for op in ops]
    paces = paces_of(timeline, ops, sends_of(timeline, ops, usages))
    pipeline = _Pipeline(timeline, marked_rows(timeline.plan, timeline.tokens, ops), usages)
    for op, pace, usage, crossed in zip(
        ops, paces, usages, _crossed(timeline, ops, paces, usages), strict=True
    ):
        pipeline.add(op, pace, usage, crossed)
    _charge(timeline, list(pipeline.stages.values()))


def _crossed(
    timeline: Timeline, ops: Sequence[Tiled], paces: Sequence[Pace], usages: Sequence[Usage]
) -> Iterator[Quantity]:
    """For each operation, the share of the time in which other stages fill one of its ports."""
    users: dict[Port, list[tuple[Tiled, Pace, float]]] = defaultdict(list)
    for op, pace, usage in zip(ops, paces, usages, strict=True):
        for port, tiles in usage.items():
            users[port].append((op, pace, tiles))
    span_us = latest(pace.busy_us for pace in paces)
    for op, usage in zip(ops, usages, strict=True):
        tensor, streams = op.targets[0].buffer.tensor, timeline.streams[op.name]
        yield latest(
            sum(
                tiles * other.grid_rows(timeline.tokens) * pace.output.wire_us / span_us
                for other, pace, tiles in users[port]
                if other.targets[0].buffer.tensor != tensor and timeline.streams[other.name] != streams
            )
            for port in usage
            # A port that it fills half as much as another, or less, has room for a second sender.
            if 2 * usage[port] > max(usage.values())
        )


class _Pipeline:
    def __init__(self, timeline: Timeline, marks: Floats, usages: Sequence[Usage]) -> None:
        self._timeline, self._marks = timeline, marks
        ports = (port for usage in usages for port in usage)
        self._earlier_us = {port: timeline.ports.pending_us(port, timeline.frontier_us) for port in ports}
        """What transfers of earlier phases still need of each port."""
        self.stages: dict[str, _Stage] = {}
        self._spans_us: dict[Hashable, Floats] = {}
        self._known_waves: dict[Hashable, tuple[Floats, Floats]] = {}
        self._pairs = pairs_of(len(marks))

    def add(self, op: Tiled, pace: Pace, usage: Usage, crossed: Quantity) -> None:
        timeline, launch, output = self._timeline, self._timeline.system.launch, pace.output
        producers = [self.stages[name] for name in timeline.plan.producers[op.name]]
        timeline.issued = timeline.issued + 1
        delay_us = launch.gap_us + launch.event_us * timeline.waits_across_streams(op)
        start_us = timeline.ready_us(op) + delay_us + kernel_of(timeline.system, op).start_us
        slowest_us = latest([pace.busy_us, *(stage.slowest_us for stage in producers)])
        between_us = self._between_us(op, pace, slowest_us)
        if producers:
            fed_us = (
                reduce(np.maximum, [self._fed_us(op, pace, stage) for stage in producers]) + output.poll_us
            )
            arrival_us = np.maximum(fed_us, start_us)
            first_us = per_case(arrival_us[0])
            signalled_us = self._pairs.latest(arrival_us, between_us)
        else:
            first_us, signalled_us = start_us, start_us + between_us

        sent_us = per_case(signalled_us[-1]) - output.signal_us
        held_us = self._held_us(op, pace, usage, crossed, first_us, sent_us) if usage else 0.0
        if anywhere(held_us > 0):
            # A port that is full holds back each row in proportion to those ahead of it.
            signalled_us = signalled_us + (held_us / timeline.tokens) * (self._marks + 1)
        end_us = sent_us + held_us + output.signal_us
        timeline.finish(op, end_us)
        timeline.record(op.device, Activity(first_us, sent_us + held_us, pace.load))

        overhead = _overhead(pace, producers, larger(start_us - timeline.frontier_us, 0.0))
        overhead = overhead.plus(Terms.of_transfer(op, held_us))
        visible_us = signalled_us + output.visibility_us
        self.stages[op.name] = _Stage(op, pace, first_us, end_us, visible_us, slowest_us, overhead)

    def _fed_us(self, op: Tiled, pace: Pace, producer: _Stage) -> Quantity:
        """For each mark, the start from which its tiles could run without waiting for this producer.

        A tile that starts by K ranges needs each of the producer's waves only by the time that it gets there.
        """
        if not op.starts_by_ranges:
            return producer.visible_us
        source, made = op.sources[0].columns, producer.op.targets[0].columns
        leads_us, shares = self._waves(producer, group_rows(self._timeline.plan, op))
        column_us = pace.first_wave_us / source.size
        slack_us = (leads_us + shares * (made.size * column_us)).min(axis=0)
        return producer.visible_us - (slack_us + (made.start - source.start) * column_us)

    def _waves(self, producer: _Stage, needed_rows: int) -> tuple[Floats, Floats]:
        """By wave and mark: its lead over the last wave, and the share of the columns ahead of it."""
        timeline, pace = self._timeline, producer.pace
        if (pace, needed_rows) not in self._known_waves:
            ahead, shares, through = marked_waves(
                timeline.plan, producer.op, timeline.tokens, self._marks, needed_rows
            )
            own_us = pace.between_us(ahead, np.minimum(ahead + pace.sms, through), pace.sms)
            leads_us = np.maximum(pace.between_us(ahead, through, pace.sms) - own_us, 0.0)
            self._known_waves[pace, needed_rows] = leads_us, shares
        return self._known_waves[pace, needed_rows]

    def _held_us(
        self, op: Tiled, pace: Pace, usage: Usage, crossed: Quantity, first_us: Quantity, sent_us: Quantity
    ) -> Quantity:
        """What other traffic on its ports adds to a stage that would else run between these times."""
        timeline = self._timeline
        # While another tensor fills a port, the stage's waits for the link take twice as long.
        stalled_us = pace.terms.link + pace.terms.io
        doubled = smaller(latest(self._earlier_us[port] for port in usage) / pace.busy_us + crossed, 1.0)
        end_us = larger(sent_us, smaller(first_us + pace.busy_us, sent_us) + stalled_us * doubled)
        column_us = op.grid_rows(timeline.tokens) * pace.output.wire_us
        return timeline.ports.carry(usage, column_us, first_us + pace.lone_us, end_us) - sent_us

    def _between_us(self, op: Tiled, pace: Pace, slowest_us: Quantity) -> Floats:
        plan = self._timeline.plan
        consumers = (plan.operations[name] for name in plan.consumers[op.name])
        needed_rows = next((group_rows(plan, other) for other in consumers if isinstance(other, Tiled)), 1)
        # A stage that is fed slowly has SMs idle, but never fewer at work than tiles arrive together.
        together = queue_band(plan, op) * op.grid_columns
        occupancy = smaller(larger(op.sms * pace.busy_us / slowest_us, together), op.sms)
        key = pace, needed_rows, hashable(occupancy)
        if key not in self._spans_us:
            ahead, through = queue_range(plan, op, self._timeline.tokens, self._marks, needed_rows)
            between_us = partial(pace.between_us, occupancy=occupancy)
            if plan.producers[op.name]:
                self._spans_us[key] = self._pairs.apply(between_us, ahead, through)
            else:
                self._spans_us[key] = between_us(ahead[:1], through)  # A source has all rows from the start.
        return self._spans_us[key]


def _overhead(pace: Pace, producers: Sequence[_Stage], launch_us: Quantity) -> Terms:
    if not producers:
        return Terms(launches=launch_us)
    source, output = producers[-1], producers[-1].pace.output
    burst_us = smaller(source.pace.tiles, output.burst) * output.send_us
    handover_us = output.signal_us + output.visibility_us + pace.output.poll_us
    return source.overhead.plus(Terms(link=burst_us, fences=handover_us))


def _charge(timeline: Timeline, stages: Sequence[_Stage]) -> None:
    """The slowest stage's own time is the steady state. What no overhead explains is ramp and drain."""
    begin_us = timeline.frontier_us
    steady, steady_us, lead_us, overhead = Terms(), 0.0, 0.0, Terms()
    for stage in stages:
        if anywhere(later := timeline.advance(stage.end_us) > 0):
            overhead = overhead.replaced(later, stage.overhead.plus(stage.pace.tail))
        if anywhere(slower := stage.pace.busy_us >= steady_us):
            steady, steady_us = (
                steady.replaced(slower, stage.pace.terms),
                larger(steady_us, stage.pace.busy_us),
            )
            lead_us = choose(slower, stage.first_us - begin_us - stage.overhead.total_us, lead_us)

    span_us = timeline.frontier_us - begin_us
    steady_us = smaller(steady_us, span_us)
    overhead_us = smaller(overhead.total_us, span_us - steady_us)
    timeline.charge(steady.stretched(steady_us))
    timeline.charge(overhead.stretched(overhead_us))
    timeline.charge(Terms.of_ends(span_us - steady_us - overhead_us, lead_us))
