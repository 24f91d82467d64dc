"""Times a launch of a tiled operation as waves of CTAs, each of which computes one tile on every SM."""

from functools import cached_property

import numpy as np

from ctaflow.sim.analytic.costs import Cost, Costs
from ctaflow.sim.analytic.energy import Energy
from ctaflow.sim.analytic.links import Sending
from ctaflow.sim.arrays import Floats, Quantity, anywhere, ceil_div, choose, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.split import WHOLE, Exchange
from ctaflow.sim.ops.tiled import Tiled, inequality


class Waves:
    """The pace of one tiled operation on some rows."""

    def __init__(self, costs: Costs, op: Tiled, rows: Span) -> None:
        system, levels, site = costs.system, costs.levels, costs.site(op)
        self.op, self.rows, self._costs = op, rows, costs
        self.tiles = op.grid_rows(rows) * op.grid_columns
        self.band_tiles = op.walked_band(site.fed) * op.grid_columns
        self.wave_rows = max(self.band_tiles, op.sms) / op.grid_columns * op.tile_shape[0]
        self.sending = costs.sending.get(op.name, Sending())

        self._split = op.split_in(site.batch, rows)
        self._is_split = self._split is not WHOLE and anywhere(self._split.tiles)
        self.width = smaller(self.tiles + self._split.extra_parts, op.sms)
        self._contention = contention = costs.contention(op, op.sms)
        self._work = work = op.tile_work(site, rows, contention)
        self.full = costs.computing(op, work, contention, self.width)
        self._lone = costs.computing(op, work, 1.0, larger((contention - 1) * self.width, 1)).time
        self._per_tile = (self.full.time - self._lone) / self.width

        # SMs end their tiles together, so a wave's stores share the port, and each SM waits for its own.
        self._tile_us = self.sending.row_us * rows.size / self.tiles
        self._idle_signal = self._signal(busy=False)
        if op.kernel == "classical":  # Its CTAs hold their SMs from the prologue until they have signalled.
            self._tile_us = self._tile_us / system.protocol.classical_store_share
            prologue_us = system.protocol.classical_cta_us + op.handover(system, op, 0.0).prologue_us
            self._prologue, self._busy_signal = levels(fences=prologue_us), self._idle_signal
            stall = levels.transfer(op, self._tile_us * self.width) + self._idle_signal
        else:
            self._prologue, self._busy_signal = levels.zero, self._signal(busy=True)
            burst_us = self._tile_us * self.width
            unbuffered = larger(1 - op.store_buffer_bytes(system) / op.tile_bytes(rows), 0)
            stall = levels.transfer(op, larger(burst_us * unbuffered, burst_us - self.full.time[-1]))
        self._period = self._prologue + self.full.time + stall

    def _signal(self, busy: bool) -> Floats:
        """Returns the time to store and signal a tile, on an SM that has a further tile if `busy`."""
        op, plan = self.op, self._costs.plan
        steps = op.handover(self._costs.system, plan.signalled(op), self.sending.latency_us, busy)
        return self._costs.levels(fences=steps.store_us + steps.fence_us * plan.signals(op))

    @cached_property
    def last_wave(self) -> Floats:
        """Returns the time of the last wave, which has a higher clock and more HBM if it is part-empty."""
        time: Floats = self._wave(self.tiles) - self._split_gain
        return time

    def _wave(self, tiles: Quantity) -> Floats:
        """Returns the time of the last wave of this many whole tiles."""
        time: Floats = self._lone + self._per_tile * ((tiles - 1) % self.op.sms + 1)
        return time

    @cached_property
    def _exchange(self) -> Exchange:
        return self.op.exchange(self._costs.system, self.rows, self._split)

    @cached_property
    def _split_gain(self) -> Quantity:
        """Returns the time that the last wave saves by splitting its tiles."""
        op, split = self.op, self._split
        if not self._is_split:
            return 0.0
        rounds, costs = split.rounds(op.sms), self._exchange
        working = ((rounds - 1) * self.full.time + self._wave(split.tiles * split.parts)) / split.parts
        exchanging = self._costs.levels(
            fences=rounds * costs.store_us + costs.visibility_us + costs.finish_us
        )
        return (split.tiles > 0) * (self._wave(self.tiles) - working - exchanging)

    @cached_property
    def partials_us(self) -> Quantity:
        """Returns how long a split tile's last part waits for the partials, if its parts start together."""
        if not self._is_split:
            return 0.0
        return (self._split.tiles > 0) * (self._exchange.store_us + self._exchange.visibility_us)

    @cached_property
    def tail(self) -> Quantity:
        """Returns how much later a launch of unequal tiles ends than whole waves of mean tiles would.

        Such a launch ends with its last column's longest tile, unless the tiles fill all SMs for longer.
        """
        op, tiles = self.op, self.tiles
        longest = op.longest_share(self._costs.site(op), self.rows)
        if not anywhere(longest > 1):
            return 0.0
        # These times are in units of a mean tile. When that tile starts, the other SMs are part-way through
        # theirs, and have on average the residual life of a length that is spread evenly about the mean.
        residual = (1 + (longest - 1) ** 2 / 3) / 2
        earlier = tiles - smaller(self.band_tiles // op.grid_columns, op.grid_rows(self.rows))
        start = (earlier >= op.sms) * larger(earlier / op.sms - residual, 0)
        end = larger(start + longest, tiles / op.sms)
        return inequality(longest) * (end / ceil_div(tiles, op.sms) - 1) * self.total.work

    def time(self, tiles: Quantity, left: Quantity) -> Floats:
        """Returns the time until the next `tiles` tiles are signalled, when `left` tiles remain in all."""
        sms = self.op.sms
        earlier = np.ceil(tiles / sms) - 1
        rest = left - earlier * sms
        last_wave = self._prologue + self._lone + self._idle_signal
        per_tile = self._per_tile + self._costs.levels.transfer(self.op, self._tile_us)
        busy = (rest > sms) * (self._busy_signal - self._idle_signal)
        time: Floats = earlier * self._period + np.minimum(rest, sms) * per_tile + (last_wave + busy)
        return time - (rest <= sms) * self._split_gain if self._is_split else time

    @cached_property
    def first_wave(self) -> Floats:
        """Returns the time in which the first tiles walk along K. Split tiles are quicker than whole ones."""
        adding_us = (self._split.tiles > 0) * self._exchange.finish_us if self._is_split else 0.0
        time: Floats = np.minimum(self.full.time, self.total.work - self._costs.levels(fences=adding_us))
        return time

    def done_with(self, ready: Quantity) -> Floats:
        """Returns how much of `first_wave` can pass while only this leading share of K is ready.

        Split tiles go through K in rounds. The parts of a round work side by side, so its last one decides.
        """
        split, is_split = self._split, self._split.tiles >= self.tiles
        rounds = choose(is_split, larger(split.rounds(self.op.sms), 1), 1)
        whole, begun = divmod(ready * rounds, 1)
        begun = larger(1 - choose(is_split, split.parts / rounds, 1) * (1 - begun), 0.0)
        time: Floats = self.first_wave * (whole + begun) / rounds
        return time

    @cached_property
    def leads(self) -> tuple[Floats, Floats]:
        """Returns how long before the last wave the first is signalled, and the last but one.

        A full wave's stores take longer than the last wave's, which shortens both.
        """
        first = np.maximum(self.total.time - self.time(self.width, self.tiles), 0.0)
        return first, np.maximum(first - larger(ceil_div(self.tiles, self.op.sms) - 2, 0) * self._period, 0.0)

    @cached_property
    def early_stores(self) -> Floats:
        """Returns the part of a decoder's last burst that is sent before the last row of tiles is computed.

        Causal attention lets earlier rows get ahead, so that about half of the stores have left by then.
        """
        rows = smaller(self.op.grid_rows(self.rows), self.band_tiles // self.op.grid_columns)
        burst_us = self._tile_us * ((self.tiles - 1) % self.op.sms + 1)
        return self._costs.levels.transfer(self.op, burst_us * (rows > 1) / 2)

    @cached_property
    def evenly(self) -> Floats:
        """Returns the time for all tiles, if other launches fill the SMs that the last wave leaves idle."""
        time: Floats = self.full.time * larger(self.tiles / self.op.sms, 1)
        return np.where(self._split.tiles > 0, self.total.work, time) if self._is_split else time

    @cached_property
    def idle(self) -> Floats:
        """Returns the time that the last wave leaves to its reader on a mean SM.

        The SMs of a split tile's earlier parts are free while its last part adds up the partials.
        """
        busy = choose(self._split.tiles > 0, self.full.time * self.tiles / self.op.sms, self.evenly)
        time: Floats = self.total.work - busy
        return time

    @cached_property
    def crowded_wave(self) -> Floats:
        """Returns the time of a wave, if tiles like these fill all the SMs."""
        return self._costs.computing(self.op, self._work, self._contention, self.op.sms).time

    @cached_property
    def crowded(self) -> Floats:
        """Returns how long the launch holds a mean SM, if other launches like it fill the other SMs.

        Each CTA also keeps its SM while it starts, and until it has stored and signalled its last tile. One
        with no tile of the last wave waits for a full wave's stores, or half as long once launches overlap.
        """
        levels, leaving = self._costs.levels, (self.tiles > self.op.sms) * (-self.tiles % self.op.sms)
        stall = self._period - self.full.time
        draining = np.maximum(levels.transfer(self.op, self._tile_us * leaving) - stall, 0.0) / 2
        starting = levels(launches=self._costs.system.launch.relaunch_us)
        ends = starting + self.total.time - self.total.work
        time: Floats = (self.crowded_wave * self.tiles + ends * self.width + draining * leaving) / self.op.sms
        return time

    @cached_property
    def holding(self) -> Floats:
        """Returns how long the tiles hold a mean SM of the device, with their waits for the link."""
        time: Floats = self._period * self.tiles / self._costs.plan.devices[self.op.device].sms
        return time

    @cached_property
    def total(self) -> Cost:
        """Returns the cost of all tiles, if their input is ready from the start."""
        work = (ceil_div(self.tiles, self.op.sms) - 1) * self.full.time + self.last_wave
        return Cost(
            self.time(self.tiles, self.tiles), work, self.energy(work), sm_us=self.full.time[-1] * self.tiles
        )

    def energy(self, running: Floats) -> Energy:
        """Returns the Energy of all tiles, if they take the time `running`."""
        wave = self.full.energy
        cycles = wave.cycles * running[-1] / wave.running_us
        waves = self.tiles / self.width
        return Energy(wave.work_nj * waves, cycles, running[-1], wave.hbm_bytes * waves)

    def tiles_around(self, marks: Span) -> Span:
        """Returns where the bands that hold each mark's rows start and end in the order of tiles."""
        band_rows = self.band_tiles // self.op.grid_columns * self.op.tile_shape[0]
        top, bottom = (np.maximum(row - self.rows.start, 0) for row in marks)
        first = np.minimum(np.floor(top / band_rows), (self.tiles - 1) // self.band_tiles) * self.band_tiles
        return Span(
            first, np.minimum(np.maximum(np.ceil(bottom / band_rows) * self.band_tiles, 1), self.tiles)
        )
