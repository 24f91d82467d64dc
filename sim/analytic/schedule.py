"""Walks a Plan's phases: a launch starts once the host, its stream and its inputs let it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from operator import sub
from typing import Any, NamedTuple

import numpy as np

from ctaflow.sim.analytic.bands import band_cost, band_head_start
from ctaflow.sim.analytic.costs import Cost, Costs
from ctaflow.sim.analytic.energy import Energy
from ctaflow.sim.analytic.neighbours import neighbours_of
from ctaflow.sim.analytic.progress import Progress, marks_of, progress
from ctaflow.sim.analytic.sums import sum_cost
from ctaflow.sim.analytic.waves import Waves
from ctaflow.sim.arrays import Floats, Quantity, anywhere, as_key, ceil_div, choose, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.operation import Copy, Kernel, Operation, for_kind
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.ops.tiled_sum import TiledSum
from ctaflow.sim.plan.launches import waits_across_streams
from ctaflow.sim.plan.plan import Phase

Stream = tuple[int, str]

LOAD_EXPONENT = 0.85  # Chosen to agree with the simulator.
"""Raises a GPU's mean load towards its full load, since kernels mostly run when the others do."""

_COSTS: Mapping[type[Operation], Callable[[Costs, Any, Span], Cost]] = {
    Kernel: Costs.kernel,
    Tiled: band_cost,
    TiledSum: sum_cost,
    Copy: Costs.copy,
    Collective: Costs.collective,
}


class Totals(NamedTuple):
    """What a schedule adds up to: its end, each stream's work and start, and each GPU's energy."""

    end: Floats
    work: dict[Stream, Quantity]
    first_start: dict[Stream, Floats]
    """When each stream first computes. A stream that works only on the middle chunks is absent."""
    energy: dict[int, Energy]
    """The energy that each GPU uses."""


class EqualLaunches(NamedTuple):
    """Some launches of one operation that cost the same."""

    count: Quantity
    time: Floats
    """How long each launch takes, including any wait for a CUDA event."""
    cost: Cost


class Schedule:
    """The start and end times of a Plan's launches, which are added phase by phase."""

    def __init__(self, costs: Costs, issue_us: Quantity) -> None:
        self._costs, self.plan, zero = costs, costs.plan, costs.levels.zero
        self._issue = costs.levels(launches=issue_us)
        self._issued: Quantity = 0
        self._free: dict[Stream, Floats] = defaultdict(lambda: zero)
        self._ends: dict[str, tuple[int | None, list[Floats]]] = {}
        """For each operation, its phase's `chunk_rows` and the end of each of its scheduled chunks."""
        self.end = zero
        self.work: dict[Stream, Quantity] = defaultdict(float)
        self.first_start: dict[Stream, Floats] = {}
        self.energy: dict[int, Energy] = defaultdict(Energy)
        self.launches: dict[str, list[EqualLaunches]] = defaultdict(list)
        self.head_starts: dict[str, Mapping[str, Quantity]] = {}
        """For each operation, how long before each of its producers ends the first band it can start."""
        self._sm_time: dict[int, Quantity] = defaultdict(float)
        self._event = costs.levels(launches=costs.system.launch.event_us)
        self._events: dict[str, Quantity] = {}
        self._known: dict[Hashable, Progress] = {}

    @property
    def totals(self) -> Totals:
        return Totals(self.end, self.work, self.first_start, self.energy)

    def end_of(self, op: Operation) -> Floats:
        """Returns when an operation's last launch ended."""
        return self._ends[op.name][1][-1]

    def issued_by(self, further: Quantity) -> Floats:
        """Returns when the host has issued all launches so far, and this many more."""
        time: Floats = (self._issued + further) * self._issue
        return time

    def add(self, phase: Phase) -> None:
        """Schedules one more phase.

        Kernels that share a GPU slow one another by their mean load, which takes a first pass to find.
        """
        costs, devices = self._costs, self.plan.devices
        costs.begin(phase)
        held: dict[Stream, int] = {}
        for op in (op for op in phase.operations if op.name in costs.held_sms):
            held[op.device, op.stream] = max(costs.held_sms[op.name], held.get((op.device, op.stream), 0))
        busy: dict[int, Quantity] = defaultdict(int)
        for (device, _), sms in held.items():
            busy[devices[device].gpu] += sms
        if any(sms < busy[devices[device].gpu] for (device, _), sms in held.items()):
            trial = self._fork()
            trial._run(phase, busy)
            if phase.chunk_rows and self.plan.workload.decoder and devices[0].partition:
                costs.neighbours = neighbours_of(self.plan, trial._used(phase))
            for gpu, span_us in trial._spans_us(phase, held).items():
                mean = smaller(trial._sm_time[gpu] / span_us, busy[gpu])
                full = smaller(busy[gpu], sum(each.sms for each in devices if each.gpu == gpu))
                busy[gpu] = larger(full * (mean / full) ** LOAD_EXPONENT, mean)
        self._run(phase, busy)

    def _spans_us(self, phase: Phase, streams: Iterable[Stream]) -> dict[int, Quantity]:
        """Returns the time over which each GPU spreads the phase's work on these streams.

        That is from its first kernel to its last. But the laps of a ring overlap, so that each further one
        adds only the time of its longest stream, or of one chunk's way round.
        """
        plan, laps = self.plan, 1
        if phase.chunk_rows and plan.workload.decoder:
            laps = sum(each.chunk_rows == phase.chunk_rows for each in plan.phases)
            laps += plan.period.repeats if plan.period else 0
        first_chunk_end = reduce(
            np.maximum, (self._ends[op.name][1][0][-1] for op in phase.operations if laps > 1), 0.0
        )
        times: dict[int, list[tuple[Floats, Floats]]] = defaultdict(list)
        for stream in streams:
            start = np.minimum(self.first_start.get(stream, np.inf), self.end)
            times[plan.devices[stream[0]].gpu].append((start[-1], self._free[stream][-1]))
        spans = {}
        for gpu, own in times.items():
            starts, ends = zip(*own, strict=True)
            start = reduce(np.minimum, starts)
            span = reduce(np.maximum, ends) - start
            further = np.minimum(reduce(np.maximum, map(sub, ends, starts), first_chunk_end - start), span)
            spans[gpu] = larger((span + (laps - 1) * further) / laps, 1e-9)
        return spans

    def _used(self, phase: Phase) -> dict[str, Energy]:
        """Returns the Energy of all launches of each of the phase's kernels."""
        used = {op.name: Energy() for op in phase.operations if op.name in self._costs.held_sms}
        for name in used:
            for each in self.launches[name]:
                used[name] = used[name].plus(each.cost.energy, each.count)
        return used

    def _fork(self) -> "Schedule":
        """Returns a scratch schedule that continues from this one, with its totals at zero."""
        fork = Schedule(self._costs, self._issue[-1])
        fork._free |= self._free
        fork.launches |= {name: each[-1:] for name, each in self.launches.items()}
        fork._ends, fork._issued, fork.end = dict(self._ends), self._issued, self.end
        return fork

    def _run(self, phase: Phase, busy_sms: dict[int, Quantity]) -> None:
        self._costs.share_gpus(phase, busy_sms)
        self._ends |= {op.name: (phase.chunk_rows, []) for op in phase.operations}
        self._events = {op.name: self._event * waits_across_streams(self.plan, op) for op in phase.operations}
        self._known = {}
        if phase.chunk_rows:
            self._run_chunks(phase.operations, phase.chunk_rows)
            return
        stages = [op for op in phase.operations if isinstance(op, Tiled)]
        marks = marks_of(stages, self._costs) if stages else Span(0, 0)
        reached: dict[str, Progress] = {}
        for op in phase.operations:
            if isinstance(op, Tiled):
                self._run_stage(op, marks, reached)
            else:
                self._launch(op, Span(0, self._costs.rows))

    def _run_stage(self, op: Tiled, marks: Span, reached: dict[str, Progress]) -> None:
        """Schedules a tiled operation behind its producers, and adds its Progress to `reached`."""
        costs, system = self._costs, self._costs.system
        runs = op.share.rows(costs.rows).size > 0
        start = self._start(op, runs, {}) + costs.levels(
            launches=system.launch.gap_us + op.parameters(system).start_us
        )
        # Of producers that keep the same pace, the one with the first columns is needed soonest.
        producers = sorted(map(self.plan.tiled.__getitem__, self.plan.producers[op.name]), key=_left_edge)
        feeds = {reached[p.name]: _left_edge(p) - op.sources[0].columns.start for p in reversed(producers)}
        if (key := (costs.likeness[op.name], op.share, as_key(start), *feeds.items())) not in self._known:
            waves = Waves(costs, op, _some(op.share.rows(costs.rows)))
            self._known[key] = progress(costs, waves, marks, start, feeds)
        own = self._known[key]
        if op.name in costs.shared_row_us:
            own = Progress(own.waves, start + costs.on_shared_ports(op, marks.stop, own.done - start))
        reached[op.name] = own
        self._charge(op, own.waves.total, runs, reduce(np.maximum, (each.done[0] for each in feeds), start))
        self._finish(op, choose(runs, own.done[-1], costs.levels.zero))

    def _run_chunks(self, operations: Sequence[Operation], size: int) -> None:
        """Schedules the first chunk and the last two. The chunks between only keep their streams busy."""
        step_rows = self._costs.rows
        count = ceil_div(step_rows, size)
        between = Span(size, larger(count - 2, 1) * size)
        self._run_chunk(operations, Span(0, size))
        middle, batch = (between.start + between.stop - size) // 2, self._costs.batch
        if batch.requests > 1:  # A mean chunk of attention lies in the middle of a request, not of the batch.
            middle = larger(batch.new_tokens - size, 0) // 2
        for op in operations if anywhere(between.size) else ():
            rows = op.share.rows(step_rows).overlap(between)
            times = (rows.size > 0) * (ceil_div(rows.stop, size) - rows.start // size)
            mean = _some(Span(middle, middle + rows.size // larger(times, 1)))
            cost = self._cost(op, mean)
            period = self._costs.on_shared_ports(
                op, mean.size, cost.time - cost.slack + self._events[op.name]
            )
            self._issued = self._issued + times
            self._charge(op, cost, times)
            for device in op.devices:
                self._free[device, op.stream] = self._free[device, op.stream] + times * period
        for index in (count - 2, count - 1):
            self._run_chunk(operations, Span(larger(index, 1) * size, (index + 1) * size))

    def _run_chunk(self, operations: Sequence[Operation], chunk: Span) -> None:
        """Schedules every operation on one chunk, and lets the next chunk start early by their slack."""
        slacks = [self._launch(op, chunk) for op in operations]
        for op, slack in zip(operations, slacks, strict=True):
            if op.name in self.plan.tiled:
                self._free[op.device, op.stream] = self._free[op.device, op.stream] - slack

    def _launch(self, op: Operation, chunk: Span) -> Quantity:
        """Schedules an operation's launch on one chunk, and returns that launch's slack."""
        rows = op.share.rows(self._costs.rows).overlap(chunk)
        (chunk_rows, ends), runs = self._ends[op.name], rows.size > 0
        skipped = ends[-1] if ends else self._costs.levels.zero
        if not anywhere(runs):
            ends.append(skipped)
            return 0.0
        cost = self._cost(op, costed := _some(rows))
        head_starts = self._head_starts(op, costed) if self.plan.producers[op.name] else {}
        self.head_starts.setdefault(op.name, head_starts)
        start = self._start(op, runs, head_starts)
        self._charge(op, cost, runs, start)
        time = cost.time if chunk_rows else self._costs.on_shared_ports(op, rows.size, cost.time)
        self._finish(op, choose(runs, start + time, skipped), runs)
        return runs * cost.slack

    def _cost(self, op: Operation, rows: Span) -> Cost:
        """Returns a launch's cost. Copies differ by their targets, so each is worked out afresh."""
        if type(op) is Copy:
            return self._costs.copy(op, rows)
        # A band's launch overlaps its neighbours, among them attention, whose work depends on the rows.
        return self._costs.once(for_kind(_COSTS, op), op, rows, by_position=op.name in self.plan.tiled)

    def _head_starts(self, op: Operation, rows: Span) -> dict[str, Quantity]:
        """Returns the head start of a launch on each of its producers on other devices.

        Its CTAs get their SMs while those producers still work, which also hides the time to relaunch.
        """
        tiled, costs = self.plan.tiled, self._costs
        return {
            name: costs.levels(launches=costs.system.launch.relaunch_us)
            + band_head_start(
                costs.once(Waves, tiled[op.name], rows), tiled[name], self.launches[name][-1].cost.leads
            )
            for name in self.plan.producers[op.name]
            if tiled[name].device != op.device and tiled[op.name].starts_by_ranges
            if not (tiled[name].flags_whole_rows or tiled[op.name].flags_whole_rows)
        }

    def _start(self, op: Operation, runs: Quantity, head_starts: Mapping[str, Quantity]) -> Floats:
        """Issues an operation's next launch, and returns when the host, streams and inputs let it start."""
        self._issued = self._issued + runs
        chunk_rows, own = self._ends[op.name]
        times = [self._free[device, op.stream] for device in op.devices]
        for name in self.plan.after[op.name] + (self.plan.producers[op.name] if chunk_rows else ()):
            other_rows, ends = self._ends[name]
            end = ends[len(own) if chunk_rows and other_rows == chunk_rows else -1]
            times.append(end - head_starts[name] if name in head_starts else end)
        start: Floats = reduce(np.maximum, times, self.issued_by(0)) + self._events[op.name]
        return start

    def _charge(self, op: Operation, cost: Cost, times: Quantity, start: Floats | None = None) -> None:
        """Adds `times` launches of this cost to the totals of the operation's devices and streams."""
        self.launches[op.name].append(EqualLaunches(times, cost.time + self._events[op.name], cost))
        for device in op.devices:
            gpu, stream = self.plan.devices[device].gpu, (device, op.stream)
            self.energy[gpu] = self.energy[gpu].plus(cost.energy, times)
            self._sm_time[gpu] = self._sm_time[gpu] + times * cost.sm_us
            if op.name in self._costs.held_sms:
                self.work[stream] = self.work[stream] + times * cost.work
                if start is not None:
                    first: Floats = choose(times > 0, start, np.inf)
                    self.first_start[stream] = np.minimum(self.first_start.get(stream, first), first)
            if op.stream != "main":
                self._free[device, "main"] = self._free[device, "main"] + times * cost.blocks

    def _finish(self, op: Operation, end: Floats, runs: Quantity = True) -> None:
        self._ends[op.name][1].append(end)
        self.end = np.maximum(self.end, end)
        for device in op.devices:
            self._free[device, op.stream] = np.maximum(self._free[device, op.stream], end * runs)


def _left_edge(op: Tiled) -> int:
    return int(op.columns.start)


def _some(rows: Span) -> Span:
    """Returns at least one row, so that the cost stays finite in an array's cases where a launch has none."""
    return Span(rows.start, larger(rows.stop, rows.start + 1))
