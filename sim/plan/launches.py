"""Expands a Plan's operations into launches, and says which launches may run beside one another."""

import math
from bisect import bisect_left
from collections import defaultdict
from itertools import product
from typing import NamedTuple

from ctaflow.sim import limits
from ctaflow.sim.errors import LimitError
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.elementwise import SumKernel
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.plan import Phase, Plan


class Launch(NamedTuple):
    """One operation on one chunk of rows."""

    operation: Operation
    rows: Span
    after: tuple[int, ...]
    """The positions of earlier launches that must end first, besides the earlier ones on its stream."""
    overlaps: bool = False
    """Whether the launch may start before earlier ones on its stream end, as its tiles wait for flags."""


class Overlap(NamedTuple):
    """How an operation's launch on a band shares its device's SMs with its neighbours on the stream."""

    is_early: bool
    """Whether this launch starts on the SMs that the previous launch leaves free."""
    is_filled: bool
    """Whether the next launch starts on the SMs that this launch leaves free."""
    ctas_per_row: float
    """The CTAs per row of the band, summed over this launch and the band's later launches on its stream.

    It is infinite if the next band can't start beside those launches.
    """


def launches_of(plan: Plan, rows: int | None = None) -> list[Launch]:
    """Returns every launch in the host's order, for the workload's number of rows or a smaller one."""
    count = rows or plan.workload.rows
    launches: list[Launch] = []
    positions: dict[str, list[int]] = {name: [] for name in plan.operations}
    first_rows: dict[str, list[int]] = {name: [] for name in plan.operations}
    last_was_band: dict[tuple[int, str], bool] = {}
    for phase in plan.phases:
        step = phase.chunk_rows or count
        shares = {op.share for op in phase.operations}
        chunks = {share: _chunks(share.rows(count), count, step) for share in shares}
        for start, op in product(range(0, count, step), phase.operations):
            if (own := chunks[op.share].get(start)) is None:
                continue
            # An operation's launches end in order, so it is enough to wait for the last on these rows.
            # In a folded Plan, the copies that a sum waits for have other ranks' rows.
            stop = count if isinstance(op, SumKernel) else own.stop
            after = [
                positions[name][started - 1]
                for name in plan.after[op.name]
                if (started := bisect_left(first_rows[name], stop))
            ]
            is_band = bool(phase.chunk_rows) and op.name in plan.tiled
            overlaps = is_band and last_was_band.get((op.device, op.stream), False) and may_overlap(plan, op)
            for device in op.devices:
                last_was_band[device, op.stream] = is_band
            positions[op.name].append(len(launches))
            first_rows[op.name].append(own.start)
            launches.append(Launch(op, own, tuple(after), overlaps))
    return launches


def _chunks(share: Span, count: int, step: int) -> dict[int, Span]:
    """Returns a share's rows in each chunk that has any of them, by the chunk's first row."""
    rows = {start: share.overlap(Span(start, start + step)) for start in range(0, count, step)}
    return {start: own for start, own in rows.items() if own.size}


def may_overlap(plan: Plan, op: Operation) -> bool:
    """Whether the tiles' flags and the order of the operation's stream cover all that it waits for."""
    others = (plan.operations[name] for name in plan.after[op.name])
    return all(o.name not in plan.tiled and op.device in o.devices and o.stream == op.stream for o in others)


def awaited_elsewhere(plan: Plan, op: Operation) -> set[str]:
    """Returns the operations on other streams that an operation waits for, which takes a CUDA event."""
    others = (plan.operations[name] for name in plan.after[op.name])
    return {o.name for o in others if o.stream != op.stream or set(o.devices).isdisjoint(op.devices)}


def waits_across_streams(plan: Plan, op: Operation) -> bool:
    return bool(awaited_elsewhere(plan, op))


def overlaps_in(plan: Plan, phase: Phase) -> dict[str, Overlap]:
    """Returns the Overlap of each operation of a chunked phase, as it holds from the second chunk on.

    A library's kernel amid tiled ones, such as cuDNN's attention, waits for all earlier launches to end. Of
    the next band, only the first launch can then start beside this band.
    """
    streams: dict[tuple[int, str], list[Operation]] = defaultdict(list)
    for op in phase.operations if phase.chunk_rows else ():
        for device in op.devices:
            streams[device, op.stream].append(op)
    overlaps: dict[str, Overlap] = {}
    for ops in streams.values():
        tiled = [plan.tiled.get(op.name) for op in ops]
        early = [bool(tiled[i] and tiled[i - 1]) and may_overlap(plan, op) for i, op in enumerate(ops)]
        ctas = 0.0
        for i, own in reversed(list(enumerate(tiled))):
            is_filled = early[(i + 1) % len(ops)]
            ctas += _ctas_per_row(own, phase) if own and is_filled else math.inf
            overlaps[ops[i].name] = Overlap(early[i], is_filled, ctas)
        if early[0] and not all(tiled):
            for op in filter(None, tiled):
                overlaps[op.name] = overlaps[op.name]._replace(ctas_per_row=math.inf)
    return overlaps


def _ctas_per_row(op: Tiled, phase: Phase) -> float:
    """Returns a launch's CTAs for each row of its band. A sum has far fewer CTAs than tiles."""
    tiles = op.grid_columns / op.tile_shape[0]
    return min(tiles, op.sms / (phase.chunk_rows or 1)) if op.flags_whole_rows else tiles


def check_size(plan: Plan, *, recorded: bool) -> None:
    """Refuses a Plan that is too large. A `recorded` one, for a run or a trace, holds every CTA in memory."""
    scale, purpose = (1, "a run or a trace") if recorded else (limits.SIMULATION_FACTOR, "a simulation")
    for what, count, limit in (
        ("launches", plan.launch_count, scale * limits.MAX_LAUNCHES),
        ("CTAs", plan.ctas, scale * limits.MAX_CTAS),
    ):
        if count > limit:
            raise LimitError(
                f"this plan has {count:,} {what}, past the limit of {limit:,} for {purpose}. "
                "The analytical model has no such limit: use --engine analytic"
            )
