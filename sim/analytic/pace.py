"""The pace of each tiled operation: how long its SMs take for a number of tiles."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ctaflow.sim.analytic.cases import hashable
from ctaflow.sim.analytic.marks import queue_band
from ctaflow.sim.analytic.neighbours import Neighbour, company, neighbours_of, residents_of, wave_among
from ctaflow.sim.analytic.outputs import Output, Sends
from ctaflow.sim.analytic.terms import Terms
from ctaflow.sim.analytic.timeline import Timeline
from ctaflow.sim.arrays import Floats, Quantity, ceil_div, larger, smaller
from ctaflow.sim.hardware.tiles import signal_steps, tile_work
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.operations import Tiled, TiledGemm

_PROBED_SHARE = 0.75
"""A wave's time is taken to be linear in its tiles, through a full wave and one this full."""


class Pace:
    def __init__(
        self,
        timeline: Timeline,
        op: Tiled,
        sends: Sends,
        tile: Work,
        neighbours: Sequence[tuple[Neighbour, Work]],
    ) -> None:
        """`tile` is its own among its neighbours, and each of those comes with its tile too."""
        self.sms = op.sms
        self.tiles = op.grid_rows(timeline.tokens) * op.grid_columns
        others = [(work, neighbour.mean_sms) for neighbour, work in neighbours]
        wave, probed, lone = (
            wave_among(timeline, op, tile, sms, others) for sms in (op.sms, op.sms * _PROBED_SHARE, 1)
        )
        self._wave_us, self.lone_us = wave.total_us, lone.total_us
        self._relief_us = (wave.total_us - probed.total_us) / (op.sms * (1 - _PROBED_SHARE))
        """What each idle SM takes off a wave, as the others get its power and its HBM bandwidth."""
        self.first_wave_us = self._last_wave_us(smaller(self.tiles, op.sms))
        self._neighbours = [neighbour for neighbour, _ in neighbours]
        self._alone = timeline.elapsed(_tile(timeline, op, 1.0)[1], op.device, op.sms) if neighbours else wave
        self.output = output = Output(timeline, op, sends, wave.total_us)

        full_waves = ceil_div(self.tiles, op.sms) - 1
        last_wave = self.tiles - full_waves * op.sms

        running_us, compute_us = (
            full_waves * wave.total_us + self._last_wave_us(last_wave),
            (full_waves + 1) * wave.compute_us,
        )
        slowed = Terms(0.0, wave.lost_clock_us, wave.waiting_us).stretched(
            larger(running_us - compute_us, 0.0)
        )
        stalled = Terms.of_transfer(op, full_waves * output.stall_us)
        fences_us = full_waves * output.held_us + output.prologue_us
        self.terms = slowed.plus(stalled)._replace(compute=compute_us, fences=fences_us)
        """Of all its tiles, if it never waits for one."""
        self.busy_us = self.terms.total_us
        self.tail = Terms.of_transfer(op, last_wave * output.last_send_us)._replace(fences=output.signal_us)
        """From then until it has ended."""

        one = timeline.load(tile, wave)
        own_share = op.sms / (op.sms + sum(sms for _, sms in others))
        cycles = one.cycles * running_us / wave.total_us * own_share
        self.load = one.times(self.tiles)._replace(running_us=running_us, cycles=cycles)

    def between_us(self, ahead: Floats, through: Floats, occupancy: Quantity) -> Quantity:
        """From when the queue has the tiles behind the first `ahead` until the first `through` are signalled.

        Tiles further back join the last of those waves, up to `occupancy`.
        """
        full_waves = np.ceil((through - ahead) / self.sms) - 1
        left = self.tiles - (ahead + full_waves * self.sms)
        own = left - (self.tiles - through)
        last_us = self._last_wave_us(np.minimum(np.maximum(own, occupancy), left))
        wave_us = self._wave_us
        if self._neighbours:
            shared = 1 - self._alone.total_us / wave_us
            scale = 1 + shared * (company(self._neighbours, ahead / self.tiles, through / self.tiles) - 1)
            wave_us, last_us = wave_us * scale, np.maximum(last_us * scale, self._alone.compute_us)
        last_us = last_us + self.output.passing_on_us(own, left)
        return last_us + full_waves * (wave_us + (self.output.stall_us + self.output.held_us))

    def _last_wave_us(self, tiles: Quantity) -> Quantity:
        return larger(self._wave_us - (self.sms - tiles) * self._relief_us, self.lone_us)


def paces_of(timeline: Timeline, ops: Sequence[Tiled], sends: Sequence[Sends]) -> list[Pace]:
    """Operations that do the same in the same surroundings get the same object."""
    neighbours: Mapping[str, Sequence[Neighbour]] = {op.name: () for op in ops}
    if any((residents := residents_of(timeline, ops)).values()):
        waves_us = [_rough_wave_us(timeline, op, residents[op.name]) for op in ops]
        neighbours = neighbours_of(timeline, ops, residents, waves_us)
    keys, tiles = {}, {}
    for op in ops:
        crowd = 1 + sum(other.mean_sms for other in neighbours[op.name]) / op.sms
        keys[op.name], tiles[op.name] = _tile(timeline, op, crowd)

    paces = []
    for op, sent in zip(ops, sends, strict=True):
        # Partitions are timed as if each were alone, so only stages on a whole GPU load one another here.
        others = [] if timeline.partitioned else neighbours[op.name]
        around = tuple((keys[other.op.name], *map(hashable, other[1:])) for other in others)
        signal = timeline.plan.signals(op), signal_steps(timeline.plan, op)
        role = *map(hashable, sent), signal, op.for_io, op.targets[0].share.parts
        beside = [(other, tiles[other.op.name]) for other in others]
        paces.append(
            timeline.once((keys[op.name], around, role), Pace, timeline, op, sent, tiles[op.name], beside)
        )
    return paces


def _rough_wave_us(timeline: Timeline, op: Tiled, residents: Sequence[Tiled]) -> Quantity:
    """If all the others on its GPU ran, and did as it does."""
    sms = op.sms + sum(other.sms for other in residents)
    return timeline.elapsed(_tile(timeline, op, sms / op.sms)[1], op.device, sms).total_us


def _tile(timeline: Timeline, op: Tiled, crowd: Quantity) -> tuple[Hashable, Work]:
    """The work of one tile, and a key that is equal for operations whose tiles cost the same."""
    plan = timeline.plan
    shape: Hashable = op.name
    if isinstance(op, TiledGemm):
        shape = op.n, op.k, op.gated, op.activation, op.tile, op.cluster, op.kernel, op.sms
    key = shape, queue_band(plan, op), bool(plan.producers[op.name]), timeline.kind_of(op), hashable(crowd)
    return key, timeline.once(key, _tile_work, timeline, op, crowd)


def _tile_work(timeline: Timeline, op: Tiled, crowd: Quantity) -> Work:
    return tile_work(timeline.system, timeline.plan, op, timeline.tokens, crowd=crowd)
