"""The cost of a tiled operation's launch on one band, which overlaps the launches before and after it.

A launch ends with a part-empty wave. Its reader or the next band's launches take the SMs that this leaves
free, and so win back some of its time.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from operator import add, and_

import numpy as np

from ctaflow.sim.analytic.costs import Cost, Costs
from ctaflow.sim.analytic.waves import Waves
from ctaflow.sim.arrays import Floats, Quantity, anywhere, ceil_div, choose, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.tiled import Tiled, inequality
from ctaflow.sim.plan.launches import Overlap
from ctaflow.sim.plan.plan import Plan

_CROWDING = 0.3  # Chosen to agree with the simulator.
"""A last wave beside the next band's launches is slowed by this share of what a full GPU would add."""
_EARLIER_BANDS = 4
"""Launches of up to this many earlier bands may still hold SMs. Counting more changes next to nothing."""


def band_cost(costs: Costs, op: Tiled, rows: Span) -> Cost:
    """Returns the cost of a tiled operation's launch on one band.

    The band's later launches hold SMs while they wait for input, and the next band gets the remaining SMs.
    """
    waves, kernel, launch = costs.once(Waves, op, rows), op.parameters(costs.system), costs.system.launch
    cost, overlap = waves.total, costs.overlaps[op.name]
    # A step's only band has no earlier one to start beside.
    is_early = overlap.is_early & (bool(costs.plan.producers[op.name]) | (rows.size < costs.rows))
    starting_us = choose(is_early, _relaunch_us(costs, waves, rows), launch.gap_us + kernel.start_us)
    time = cost.time + costs.levels(launches=starting_us)
    if costs.plan.signalled(op).flags_whole_rows:  # `sum_cost` adds what the last wave and its stores take.
        return Cost(time - cost.time + waves.holding, waves.evenly, waves.energy(waves.evenly), cost.sm_us)
    if op.feeds_links and _follows_attention(costs.plan, op):
        time = time - waves.early_stores
    # However launches overlap, the next band's stores have to wait for this band's.
    most_slack = time - costs.levels.transfer(op, rows.size * waves.sending.row_us)
    if not overlap.is_filled:
        return cost._replace(time=time + waves.tail, slack=np.minimum(most_slack, 0.0), leads=waves.leads)

    stream = [costs.plan.tiled.get(name) for name in costs.streams[op.device, op.stream]]
    consumers, work = costs.plan.consumers[op.name], cost.work
    won_back: Quantity
    if reader := next((each for each in stream if each and each.name in consumers), None):
        gain = _reader_gain(waves, costs.once(Waves, reader, rows), costs.overlaps[reader.name])
        time, work, most_slack, won_back = time - gain, work - gain, most_slack - gain, 0.0
    else:  # Only the next band can use the SMs that this launch leaves free, so this band gains nothing.
        time, work, most_slack = time + waves.tail, work + waves.tail, most_slack + waves.tail
        free, lead = op.sms - (waves.tiles - 1) % op.sms - 1, waves.last_wave + cost.time - cost.work
        if (won_back := gain_ahead_of_library(costs, op, rows, free, lead)) is None:
            narrow = _narrow_launches(costs, op, rows, stream)
            won_back = work - waves.evenly + np.minimum(waves.evenly, narrow)
    held = _held_share(costs, op, rows)
    if len(stream) == 1:  # Narrow bands then run side by side, and share the GPU's power and HBM.
        most_slack = np.minimum(most_slack, np.maximum(time - waves.crowded, 0.0))
    slack = np.minimum(time - held * (time - won_back), most_slack)
    if not reader:
        delay = _crowding_delay(costs, waves, rows, stream, slack)
        time, slack = time + delay, slack + delay
    if len(stream) > 1 and op is stream[-1]:
        slack = slack + window_gain(costs, op, rows, Cost(time, slack=slack))
    # Overlapping launches leave no gaps in which the clock could rest, and bands side by side share cycles.
    clocked = time - slack * (1 - rows.size / costs.rows)
    return Cost(
        time,
        held * (work - won_back),
        waves.energy(clocked),
        cost.sm_us,
        slack=slack,
        leads=waves.leads,
    )


def _crowding_delay(
    costs: Costs, waves: Waves, rows: Span, stream: Sequence[Tiled | None], slack: Floats
) -> Floats:
    """Returns how much longer a last wave takes, as the next band takes some of its power and HBM."""
    beside = np.clip(slack[-1] / waves.last_wave[-1], 0, 1)
    later_tiles = sum(op.grid_rows(Span(rows.stop, costs.rows)) * op.grid_columns for op in stream if op)
    filled = smaller(later_tiles / waves.op.sms, 1)
    delay: Floats = _CROWDING * beside * filled * np.maximum(waves.crowded_wave - waves.last_wave, 0.0)
    return delay


def window_gain(
    costs: Costs,
    last: Tiled,
    rows: Span,
    last_cost: Cost,
    sum_cost: Callable[[Costs, Tiled, Span], Cost] = band_cost,
    least_period: Quantity = 0.0,
) -> Quantity:
    """Returns the further slack of a band whose launches are all narrower than the device.

    A launch then runs at full speed once its CTAs fit beside those of earlier bands, which sets the period.
    `last` is the stream's last operation. `sum_cost` prices any sums by tiles ahead of it, and `least_period`
    is the time for which a band's transfers occupy the links.
    """
    names = costs.streams[last.device, last.stream]
    ops = [costs.plan.tiled[name] for name in names if name in costs.plan.tiled]
    widths = (op.grid_rows(rows) * op.grid_columns < op.sms for op in ops if not op.flags_whole_rows)
    is_narrow = reduce(and_, widths, True)
    if len(ops) < len(names) or not anywhere(is_narrow):
        return 0.0
    waves = [costs.once(Waves, op, rows) for op in ops]
    launches = [
        costs.once(sum_cost if op.flags_whole_rows else band_cost, op, rows, by_position=True)
        for op in ops[:-1]
    ] + [last_cost]
    ends = list(accumulate(each.time for each in launches))
    starts = [costs.levels.zero, *ends[:-1]]
    for index, own in enumerate(waves):
        # A sum's cost includes most of its GEMM's time, so that GEMM's end is set here.
        if own.op.stores_stripes and not own.op.flags_whole_rows:
            ends[index] = starts[index] + own.total.time
    fitting = _fitting_period(starts, ends, [each.width for each in waves], max(op.sms for op in ops))
    period = reduce(np.maximum, (fitting, sum(each.crowded for each in waves), least_period))
    return is_narrow * np.maximum(sum(each.time - each.slack for each in launches) - period, 0.0)


def _fitting_period(
    starts: Sequence[Floats], ends: Sequence[Floats], widths: Sequence[Quantity], sms: int
) -> Floats:
    """Returns the least time between bands at which each launch finds free SMs for its CTAs as it starts.

    CTAs get their SMs in order, so all launches of earlier bands hold theirs until they end.
    """
    start, end, width = np.split(np.stack(np.broadcast_arrays(*starts, *ends, *widths)), 3)
    # Each entry is the period below which one launch of an earlier band still runs when another starts.
    periods = np.concatenate([(end - start[:, None]) / (back + 1) for back in range(_EARLIER_BANDS)], axis=1)
    order = np.argsort(-periods, axis=1)
    held = np.take_along_axis(np.concatenate([width] * _EARLIER_BANDS)[None], order, axis=1).cumsum(axis=1)
    is_in_the_way = held + width[:, None] > sms
    period: Floats = (np.take_along_axis(periods, order, axis=1) * is_in_the_way).max(axis=(0, 1))
    return period


def _follows_attention(plan: Plan, op: Tiled) -> bool:
    """Whether an operation's input comes tile by tile from our attention, through any other stages."""
    while producers := plan.producers[op.name]:
        if not (op := plan.tiled[producers[0]]).reads_whole_rows:
            return plan.workload.decoder is not None
    return False


def _relaunch_us(costs: Costs, waves: Waves, rows: Span) -> Quantity:
    """Returns how long after its producer ends an overlapping launch starts to work.

    CTAs that fit beside the producer's last tiles are already waiting for their flags. The last CTAs to
    start have the last parts of any split tiles, which would otherwise have waited for the partials.
    """
    op, poll_us = waves.op, costs.system.protocol.poll_us
    relaunch_us = larger(costs.system.launch.relaunch_us - waves.partials_us, poll_us)
    producers = [costs.plan.tiled[name] for name in costs.plan.producers[op.name]]
    if producers and producers[0].flags_whole_rows:  # The CTAs start while they wait for the sum.
        return 0.0
    if (producer := next((each for each in producers if each.device == op.device), None)) is None:
        return relaunch_us
    last_tiles = (producer.grid_rows(rows) * producer.grid_columns - 1) % producer.sms + 1
    # Of unequal tiles, only the few longest still hold their SMs at the end.
    held_sms = last_tiles * (1 - inequality(producer.longest_share(costs.site(producer), rows)))
    return choose(waves.width + held_sms <= op.sms, poll_us, relaunch_us)


def gain_ahead_of_library(costs: Costs, op: Tiled, rows: Span, free: Quantity, lead: Floats) -> Floats | None:
    """Returns the time that the next band gains by having `free` SMs during `lead`.

    Returns None unless the stream starts with a tiled launch and also has a library's kernel. That kernel
    waits for all earlier launches, so only the first launch can start early.
    """
    names, tiled = costs.streams[op.device, op.stream], costs.plan.tiled
    if names[0] not in tiled or all(name in tiled for name in names):
        return None
    first = costs.once(Waves, tiled[names[0]], rows)
    whole = first.total.time + costs.levels(launches=costs.system.launch.relaunch_us)
    gain: Floats = choose(first.tiles <= free, np.minimum(whole, lead), _whole_waves_gain(first, free, lead))
    return gain


def _whole_waves_gain(waves: Waves, free: Quantity, lead: Floats, least_left: int = 0) -> Floats:
    """Returns the time that a launch gains by having `free` SMs for the time `lead`, before it has them all.

    Nothing fills its own last wave, so it gains only if those SMs can take all of that wave. At least
    `least_left` of its tiles can't end within the lead.
    """
    sms, tile = waves.op.sms, waves.full.time
    whole_tiles = np.floor(lead[-1] / tile[-1])
    left = larger(waves.tiles - whole_tiles * free, least_left)
    count = np.ceil(left / sms)
    after = count * tile - (left - (count - 1) * sms <= free) * (lead - whole_tiles * tile)
    gain: Floats = ceil_div(waves.tiles, sms) * tile - after
    return gain


def _held_share(costs: Costs, op: Tiled, rows: Span) -> Quantity:
    """Returns the share of the SMs that a launch and the band's later launches hold while it runs."""
    ctas = costs.overlaps[op.name].ctas_per_row * op.grid_rows(rows) * op.tile_shape[0]
    return smaller(ctas / op.sms, 1)


def _narrow_launches(costs: Costs, last: Tiled, rows: Span, stream: Sequence[Tiled | None]) -> Quantity:
    """Returns for how long the next band's first launches have no use for the SMs of a band's last launch.

    Those launches hold all other SMs, but their tiles are so few that they fit beside it.
    """
    time: Quantity = 0.0
    fits: Quantity = True
    for op in stream:
        if op is None or op is last or not costs.overlaps[op.name].is_early:
            break
        fits = fits & (sum(each.grid_rows(rows) * each.grid_columns for each in (op, last)) <= op.sms)
        if not anywhere(fits):
            break
        time = time + fits * _held_share(costs, op, rows) * costs.once(Waves, op, rows).total.time
    return time


def _reader_gain(producer: Waves, reader: Waves, overlap: Overlap) -> Quantity:
    """Returns the time that a band's next launch gains, on the SMs that its producer's last wave leaves free.

    The reader can finish its tiles on the rows that are complete. On the other rows a GEMM's tile gets as far
    as the K ranges that are ready, and then keeps its SM waiting. `overlap` is the reader's.
    """
    sms, tile = producer.op.sms, reader.full.time
    earlier = (ceil_div(producer.tiles, sms) - 1) * sms
    free, last_wave = sms - (producer.tiles - earlier), producer.last_wave
    complete = earlier // producer.band_tiles * producer.band_tiles
    open_tiles = smaller(producer.band_tiles, producer.tiles - complete)
    ready = (earlier - complete) / open_tiles if reader.op.starts_by_ranges else 0.0
    source, columns = reader.op.watched[-1].columns, producer.op.columns
    if not reader.op.reads_whole_rows:  # Attention's tiles need their values, which are the last columns.
        begun = larger(1 - (1 - ready) * columns.size / source.size, 0) * reader.evenly
    else:
        ahead = max(columns.start - source.start, 0) * reader.op.starts_by_ranges  # Other devices make those.
        ready = (ahead + ready * min(columns.size, source.size)) / source.size
        begun = ready * tile
    lead = np.minimum(last_wave, begun + reader.evenly * complete / producer.tiles)
    if overlap.is_filled:
        return np.minimum(lead * free / sms, producer.idle)
    most = (ceil_div(reader.tiles, sms) - 1 + ready) * tile
    return np.minimum(_whole_waves_gain(reader, free, lead, least_left=1), most)


def band_head_start(reader: Waves, producer: Tiled, leads: tuple[Quantity, Quantity]) -> Quantity:
    """Returns how long before a producer ends a band that a GEMM can start on it, and never wait again.

    The GEMM needs each of the producer's waves only once it has used the columns before that wave's. Those
    that matter are the first and the last but one, which have `leads`, and the last.
    """
    rows = reader.rows
    source, tiles = reader.op.sources[0].columns, producer.grid_rows(rows) * producer.grid_columns
    earlier_waves = ceil_div(tiles, producer.sms) - 1
    own = earlier_waves * producer.sms / tiles * producer.columns.size / source.size
    ahead = max(producer.columns.start - source.start, 0) / source.size
    befores = ahead, ahead + own * (1 - 1 / larger(earlier_waves, 1)), ahead + own
    return reduce(np.minimum, map(add, (*leads, 0.0), map(reader.done_with, befores)))
