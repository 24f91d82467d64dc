"""The cost of a sum by tiles, which runs beside the GEMM that feeds it and the launch that follows it.

The feeding GEMM counts only the time for which it holds a mean SM, and the sum's cost is the rest. If the
sum's reader follows it, that starts on the first rows, and later rows stay about as far behind through all
launches. If the next band follows, that loses only the sum's SMs, unless the links set the pace.
"""

from collections.abc import Iterator
from functools import cached_property, reduce

import numpy as np

from ctaflow.sim.analytic.bands import gain_ahead_of_library, window_gain
from ctaflow.sim.analytic.costs import Cost, Costs
from ctaflow.sim.analytic.energy import Energy
from ctaflow.sim.analytic.links import Sending
from ctaflow.sim.analytic.waves import Waves
from ctaflow.sim.arrays import Floats, Quantity, anywhere, ceil_div, choose, larger, smaller
from ctaflow.sim.geometry import STRIPE_PERIOD, Span
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.plan import Plan

_FIRST_WAVE_WAIT, _CROWDING_WAIT = 0.4, 1.5  # Chosen to agree with the simulator.
"""These scale the share of a sum's rows for which its readers hold their SMs without work."""
_REMOTE_WAIT = 0.5  # Chosen to agree with the simulator.
"""A reader on another device has all its SMs from the start, and so waits only this share as long."""
_HELD_SHARE = 0.85  # Chosen to agree with the simulator.
"""A reader loses this share of the time for which the sum and its GEMM hold SMs beside it."""


class _Sum:
    """The times of a sum on one band, counted from the start of the GEMM that feeds it."""

    def __init__(self, costs: Costs, op: Tiled, rows: Span) -> None:
        plan, system, levels = costs.plan, costs.system, costs.levels
        self._plan = plan
        feeding = [plan.tiled[name] for name in plan.producers[op.name]] or [op]
        own = next((each for each in feeding if each.device == op.device), feeding[0])
        self.gemm = gemm = costs.once(Waves, own, rows)
        self._op, self._sms, self.rows = op, plan.devices[op.device].sms, op.grid_rows(rows)
        self._width = smaller(self.rows * op.grid_columns, op.sms)
        work, sharers = op.tile_work(costs.site(op), rows), costs.contention(op, op.sms)
        self._wave = costs.computing(op, work, sharers, self._width)

        sending = costs.sending.get(op.name, Sending())
        self._row_link = levels.transfer(op, sending.row_us * rows.size / self.rows)
        self.link = levels.transfer(op, (sending.row_us + gemm.sending.row_us) * rows.size)
        """The time for which the stores of both kernels occupy the ports."""
        hbm_bytes = gemm.total.energy.hbm_bytes + self.energy(gemm.total.work).hbm_bytes
        self._hbm = levels(waiting=sharers * hbm_bytes / system.gpu.hbm_bytes_per_us)
        into = own.handover(system, op, gemm.sending.latency_us)
        out = op.handover(system, plan.signalled(op), sending.latency_us)
        signal_us = sum(out) if plan.consumers[op.name] else out.store_us
        self._fences = levels(fences=into.visibility_us + into.prologue_us + signal_us)
        self._starting_and_signalling = levels(launches=system.launch.relaunch_us, fences=signal_us)

        self._is_beside = smaller(gemm.tiles, own.sms) + op.sms <= self._sms
        first_band = gemm.time(smaller(gemm.band_tiles, gemm.tiles), gemm.tiles)
        self.start = choose(self._is_beside, first_band, gemm.total.time)
        """When the sum has its SMs and its first rows."""

    def busy(self, rows: Quantity) -> Floats:
        """Returns the time in which the sum works through this many rows of its grid."""
        waves = rows * self._op.grid_columns / self._width
        time: Floats = np.maximum(waves * self._wave.time, rows * self._row_link)
        return time

    def latency(self, rows: Quantity) -> Floats:
        """Returns the time until the readers have this many rows that reached the sum together."""
        columns, wave = self._op.grid_columns, self._wave.time
        last_burst = self._row_link * smaller(self._width / columns, rows)
        computing = ceil_div(rows * columns, self._width) * wave + last_burst
        time: Floats = self._fences + np.maximum(computing, wave + rows * self._row_link)
        return time

    @cached_property
    def end(self) -> Floats:
        """The time at which the readers have all rows."""
        gemm, op = self.gemm, self.gemm.op
        early_rows = (ceil_div(gemm.tiles, op.sms) - 1) * op.sms // gemm.band_tiles * op.band
        ends = (
            self.start + self.latency(self.rows),
            gemm.total.time + self.latency(self.rows - early_rows),
            np.minimum(gemm.full.time, gemm.total.work) + self.link + self._fences,
            self._hbm + self._fences,
        )
        return reduce(np.maximum, ends)

    def wait_of(self, reader: Waves, *, is_local: bool) -> Floats:
        """Returns how long a reader that follows the sum is held up, once the GEMM has left it the SMs.

        A reader of one wave that hands on tiles lets later rows stay behind. Any other needs the last row in
        time for its last wave.
        """
        first, end = self.start + self.latency(1), self.end
        awaited = self._awaited_share(reader) * (1 if is_local else _REMOTE_WAIT)
        begun = first + awaited * np.maximum(end - first, 0.0)
        begun = begun + _HELD_SHARE * is_local * (reader.tiles > reader.op.sms) * self._held_after(begun, end)
        is_staggered = bool(self._plan.consumers[reader.op.name]) & (reader.tiles <= reader.op.sms)
        last = end - is_staggered * self.busy(self.rows - 1) - (reader.total.work - reader.last_wave)
        time: Floats = np.maximum(begun, last) - self._early_stores() - self.gemm.holding
        return time

    def _held_after(self, start: Floats, end: Floats) -> Floats:
        """Returns how long the sum and its GEMM hold a mean SM from `start` until the sum's `end`."""
        summing, multiplying = (np.maximum(each - start, 0.0) for each in (end, end - self.latency(1)))
        time: Floats = (summing * self._width + self._is_beside * multiplying * self.gemm.width) / self._sms
        return time

    def _awaited_share(self, reader: Waves) -> Quantity:
        """Returns the share of the rows that arrive while waiting CTAs keep all work off the SMs.

        A reader of several waves waits for the rows of its first wave. Behind a reader of one wave, the next
        GEMM that feeds a sum gets no SM until the launches ahead of it are down to one wave.
        """
        sms = reader.op.sms
        ahead = sum(
            op.grid_rows(reader.rows) * op.grid_columns for op in _up_to_next_sum(self._plan, reader.op)
        )
        crowding = _CROWDING_WAIT * larger(1 - sms / ahead, 0.0)
        return choose(reader.tiles > sms, _FIRST_WAVE_WAIT * sms / reader.tiles, crowding)

    def _early_stores(self) -> Quantity:
        """Returns the part of a one-wave GEMM's stores and signals that the first rows don't wait for.

        Our causal attention lets early rows get ahead, and nothing in a layer makes them wait for later ones.
        With tiles of a fitted height no row gets ahead, since each tile straddles two rows of the sum's grid.
        """
        gemm, tiled = self.gemm, self._plan.tiled.values()
        if all(op.reads_whole_rows for op in tiled) or gemm.op.tile_shape[0] != STRIPE_PERIOD:
            return 0.0
        return (gemm.tiles <= gemm.op.sms) * (gemm.total.time - gemm.total.work) * (1 - 1 / self.rows) / 2

    def after_its_gemm(self) -> tuple[Quantity, Floats]:
        """Returns the SMs that are free once the GEMM has ended, and for how long the sum goes on after that.

        A GEMM beside its sum shares the link with it, and so ends only just ahead of the sum's last row.
        """
        gemm_end = np.maximum(self.gemm.total.time, self._is_beside * (self.end - self.latency(1)))
        return self._sms - self._width, self.end - gemm_end

    def holding(self) -> Floats:
        """Returns how long the sum holds a mean SM of its device, from each CTA's start to its last signal.

        Beside its GEMM it also waits there. That matters as far as the two leave no SMs to later launches.
        """
        busy, full = self.busy(self.rows), smaller((self.gemm.tiles + self._width) / self._sms, 1)
        waiting = self._is_beside * full * np.maximum(self.end - self._fences - busy, 0)
        # CTAs that don't all fit beside the GEMM's last wave keep later launches out until that wave ends.
        gemm = self.gemm
        overflows = (gemm.tiles - 1) % gemm.op.sms + 1 + self._width > self._sms
        blocking = overflows * np.maximum(gemm.total.work - gemm.holding, 0)
        time: Floats = (self._starting_and_signalling + busy + waiting) * self._width / self._sms + blocking
        return time

    def energy(self, running: Floats) -> Energy:
        """Returns the Energy of all tiles, if they add the time `running`. Waiting SMs draw nothing."""
        wave, waves = self._wave.energy, self.rows * self._op.grid_columns / self._width
        running_us = smaller(running[-1], waves * wave.running_us)
        cycles = wave.cycles * running_us / wave.running_us
        return Energy(wave.work_nj * waves, cycles, running_us, wave.hbm_bytes * waves)


def _up_to_next_sum(plan: Plan, op: Tiled) -> Iterator[Tiled]:
    """Yields an operation and its readers in turn on its device, short of the GEMM that feeds a sum."""
    yield op
    for reader in map(plan.tiled.__getitem__, plan.consumers[op.name]):
        if reader.device == op.device and not reader.stores_stripes:
            yield from _up_to_next_sum(plan, reader)


def sum_cost(costs: Costs, op: Tiled, rows: Span) -> Cost:
    """Returns the cost of a sum's launch on one band."""
    plan, own, stream = costs.plan, _Sum(costs, op, rows), costs.streams[op.device, op.stream]
    holding = own.holding()
    time = np.maximum(own.end - own.gemm.holding, holding)
    others = [plan.tiled[name] for name in stream if name in plan.tiled]
    hidden = sum(costs.once(Waves, each, rows).holding for each in others if not each.flags_whole_rows)
    lost = np.minimum(np.maximum(holding, own.link - hidden), time)
    free, lead = own.after_its_gemm()
    if (early := gain_ahead_of_library(costs, op, rows, free, np.minimum(lead, time))) is not None:
        lost = np.maximum(lost, time - early)
    if readers := [plan.tiled[name] for name in plan.consumers[op.name]]:
        reader = next((each for each in readers if each.device == op.device), readers[0])
        is_local = reader.device == op.device
        waited = np.maximum(own.wait_of(costs.once(Waves, reader, rows), is_local=is_local), holding)
        follows = is_local & ((reader.name in stream) | (rows.size >= costs.rows))
        time, lost = choose(follows | (not is_local), waited, time), choose(follows, waited, lost)
    sm_us = holding[-1] * plan.devices[op.device].sms
    cost = Cost(time, costs.levels.zero, own.energy(lost), sm_us, slack=time - lost)
    has_next_band = rows.size < costs.rows
    if op.name != stream[-1] or not plan.workload.decoder or not anywhere(has_next_band):
        return cost
    sums = sum(each.flags_whole_rows for each in others)
    gain = window_gain(costs, op, rows, cost, sum_cost, least_period=sums * own.link)
    return cost._replace(slack=cost.slack + has_next_band * gain)
