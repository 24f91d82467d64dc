"""Prepares and launches the tiled operations of a Plan."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.build import Defines, build_all
from ctaflow.runtime.cuda.handles import Enqueue, Stream
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.stages.kernel import LoadedStage, Operands, StageKernel
from ctaflow.runtime.launchers.stages.stalls import describe_stall
from ctaflow.runtime.launchers.stages.state import State, Tables, upload_tables
from ctaflow.runtime.launchers.stages.structs import STAGE, STALL, TILE_TIMES, pack
from ctaflow.runtime.launchers.stages.tile_times import make_trace
from ctaflow.runtime.launchers.stages.wiring import wire
from ctaflow.sim.arrays import Ints, ceil_div
from ctaflow.sim.errors import InputError, StallError, check_count
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.trace import Trace

_LEAST_DEADLINE_S = 5.0
_SLOW_SM_FLOP_S = 2e11
"""A thirtieth of a Hopper SM's speed. The default deadline is the whole plan's work at this speed."""
_KEPT_TOKEN_COUNTS = 64


@dataclass(frozen=True, kw_only=True)
class StageOptions:
    trace: bool = False
    deadline_s: float | None = None
    """How long a CTA waits for a tile. By default 5 s, and more for very large plans."""
    stream_wait: bool = False
    """Hold each consumer in its stream until its first tile is ready, so that its SMs don't spin."""
    host_link: bool = False
    """Keep the queues in pinned host memory, and fence as between GPUs."""
    defines: Defines = ()
    """Macros that tests set, to turn on the switches of `instrumentation.cuh`."""
    first_epoch: int = 1
    """The epoch of the first run, which tests set close to where it wraps."""


class Stages:
    """The kernels and the protocol's state for every tiled operation of a Plan.

    A run launches producers before their consumers, each once or once for each band. A run must not start
    before the previous one has ended.
    """

    def __init__(self, context: Context, loaded: Mapping[str, LoadedStage], options: StageOptions) -> None:
        self._context, self._loaded, self._options = context, loaded, options
        self._driver, self._plan = driver, plan = context.driver, context.plan
        largest = wire(plan, plan.workload.tokens)
        self._ops, self._numbers = plan.tiled, {name: number for number, name in enumerate(plan.tiled)}
        self.kernels = {name: stage.kernel for name, stage in loaded.items()}
        for name, op in self._ops.items():
            self._check_fits(op, self.kernels[name])
        self._load_kernels()
        self._states = {
            name: State(driver, self._gpu(w.op.device), w, host_link=options.host_link, trace=options.trace)
            for name, w in largest.items()
        }
        self._alarm = driver.allocate_host(STALL.itemsize * (1 + len(largest)))
        records = driver.host_view(self._alarm, STALL)
        self.abort_flag, self._stalls = records.view(np.uint32)[:1].data, records[1:]
        self._tables: dict[int, dict[str, Tables]] = {}
        self.reset()

    def binds(self, tokens: int) -> dict[str, Bind]:
        """Returns each stage's `Bind`. A launch keeps its tables alive, so hold it while a graph uses it."""
        check_count("tokens", tokens, self._plan.workload.tokens)
        return {name: functools.partial(self._bind, tables) for name, tables in self._upload(tokens).items()}

    @property
    def stalled(self) -> bool:
        return bool(self.abort_flag[0])

    @property
    def abort_address(self) -> int:
        """The address of the 32-bit abort flag that `stalled` reads. Every GPU can reach it."""
        return self._alarm.address

    def check(self) -> None:
        """If a run stalled, resets the protocol and raises StallError. Call it with no run in flight."""
        if not self.stalled:
            return
        # The most upstream stage that stalled is the cause, and the others stalled waiting for it.
        first = np.flatnonzero(self._stalls["tokens"])[0]
        name, (word, tokens) = list(self._ops)[first], self._stalls[first].item()
        cause = describe_stall(self._driver, wire(self._plan, tokens)[name], self._states[name], word)
        self.reset()
        raise StallError(
            f"{cause} within {self.deadline_s:g} s. The output is not valid; the next call starts afresh"
        )

    def reset(self) -> None:
        """Resets the protocol's state, which is needed after a run in which some stage didn't finish."""
        for state in self._states.values():
            state.reset(self._options.first_epoch)
        self.abort_flag[0], self._stalls[:] = 0, 0

    def trace(self, tokens: int, starts_us: Mapping[str, float] | None = None) -> Trace:
        """Returns the trace of the last run, on `tokens` rows. `starts_us` says when each stage began."""
        return make_trace(self._plan, self._times(tokens), starts_us or {})

    def tile_cycles(self, tokens: int) -> dict[str, Ints]:
        """Returns the SM cycles of each tile's main loop in the last run, by stage."""
        return {name: -rows["cycles"].astype(np.int64) for name, rows in self._times(tokens).items()}

    def _times(self, tokens: int) -> dict[str, NDArray[np.void]]:
        times = {}
        for name, op in self._ops.items():
            if (memory := self._states[name].times) is None:
                raise InputError("this pipeline was prepared without a trace: prepare it with trace=True")
            times[name] = self._driver.read(memory, TILE_TIMES)[: op.tile_count(tokens)]
        return times

    def _gpu(self, device: int) -> int:
        return self._plan.devices[device].gpu

    @functools.cached_property
    def deadline_s(self) -> float:
        if self._options.deadline_s is not None:
            return self._options.deadline_s
        fewest_sms = min((op.sms for op in self._ops.values()), default=self._plan.devices[0].sms)
        return max(_LEAST_DEADLINE_S, self._plan.workload.flop / (fewest_sms * _SLOW_SM_FLOP_S))

    def _check_fits(self, op: Tiled, kernel: StageKernel) -> None:
        if op.sms < kernel.cluster:
            raise InputError(
                f"stage {op.name!r} has {op.sms} SM, but its CTAs run in clusters of {kernel.cluster}. "
                "Give it more SMs, or use --kernel plain"
            )
        if op.kernel == "classical" and op.sms < self._plan.devices[op.device].sms:
            raise InputError(
                f"stage {op.name!r} shares device {op.device}, but a classical kernel takes every SM that it "
                "finds. Use --split layers with a device for each layer, or a persistent kernel"
            )

    def _load_kernels(self) -> None:
        extra = self._options.defines
        sources = {n: replace(k.source, defines=k.source.defines + extra) for n, k in self.kernels.items()}
        binaries = build_all(sources.values())
        self._functions = {
            name: self._driver.kernel(
                self._gpu(self._ops[name].device),
                binaries[sources[name]].cubin,
                kernel.entry,
                kernel.shared_bytes,
                kernel.cluster,
            )
            for name, kernel in self.kernels.items()
        }

    def _upload(self, tokens: int) -> dict[str, Tables]:
        if tokens not in self._tables:
            if len(self._tables) == _KEPT_TOKEN_COUNTS:
                del self._tables[next(iter(self._tables))]
            wirings = wire(self._plan, tokens)
            self._tables[tokens] = {
                n: upload_tables(self._driver, w, self._states) for n, w in wirings.items()
            }
        return self._tables[tokens]

    def _bind(self, tables: Tables, call: Call) -> list[Enqueue]:
        op, dependencies, stream = tables.wiring.op, tables.wiring.dependencies, call.stream
        kernel, pack_arguments = self._loaded[op.name]
        # The views hold all of the operation's rows. A launch on one band only gets fewer tiles to take.
        rows = op.share.rows(call.tokens)
        tiles = Span(*(int(op.grid_rows(Span(rows.start, row))) * op.grid_columns for row in call.rows))
        ready_tiles = None if dependencies.in_edges else dependencies.tiles[slice(*tiles)]
        views = self._context.views(op, call._replace(rows=rows))
        operands = Operands(call, *views, ready_tiles, tables.addresses.get("waits", 0))
        arguments = [self._stage_struct(tables, call.tokens, tiles), *pack_arguments(operands)]
        batches = int(ceil_div(tiles.size, kernel.cluster))
        clusters = batches if op.kernel == "classical" else min(batches, op.sms // kernel.cluster)
        function, blocks = self._functions[op.name], clusters * kernel.cluster
        launch: Any = self._driver.launch(
            stream, function, blocks, kernel.threads, arguments, overlaps=call.overlaps
        )
        if self._options.stream_wait:
            launch = self._behind_doorbell(launch, tables, stream)
        launch.keeps_alive = tables, operands, self._states, self._alarm
        return [launch]

    def _behind_doorbell(self, launch: Enqueue, tables: Tables, stream: Stream) -> Enqueue:
        driver, wiring, states = self._driver, tables.wiring, self._states
        led = [states[o.consumer].doorbell for o in wiring.out_edges if o.consumer is not None and o.leads]

        def enqueue() -> None:
            if wiring.dependencies.in_edges:
                driver.wait_value(stream, states[wiring.op.name].doorbell, 1)
            launch()
            # A stream's wait for a doorbell has no deadline, so the producer's stream rings once more after
            # the kernel, even if that stalled. A ring that comes late only lets the next run's consumer start
            # early.
            for doorbell in led:
                driver.write_value(stream, doorbell, 1)

        return enqueue

    def _stage_struct(self, tables: Tables, tokens: int, tiles: Span) -> NDArray[np.void]:
        wiring = tables.wiring
        op, state = wiring.op, self._states[wiring.op.name]
        fed = (self._ops[name].device for name in self._plan.consumers[op.name])
        reached = (*fed, *(target.device for target in op.targets))
        leaves_gpu = wiring.out_edges and any(self._gpu(device) != state.gpu for device in reached)
        fields = {name: address for name, address in tables.addresses.items() if name != "waits"} | {
            "counters": state.counters.address,
            "tickets": state.tickets.address + 4 * (tiles.start // op.grid_columns),
            "order": tables.addresses["order"] + 4 * tiles.start,
            "inbox": state.inbox.address,
            "scoreboard": state.scoreboard.address,
            "abort": self._alarm.address,
            "stall": self._alarm.address + STALL.itemsize * (1 + self._numbers[op.name]),
            "times": state.times.address if state.times else 0,
            "deadline_ns": round(self.deadline_s * 1e9),
            "tokens": tokens,
            "tile_count": tiles.size,
            "inbox_words": state.inbox_words,
            "prefilled": not wiring.queued,
            "static_rounds": 1 if self._plan.workload.decoder else wiring.static_rounds,
            "ranges": len(wiring.dependencies.range_ends),
            "range_flags": wiring.range_flags,
            "ends_run": tiles.stop == wiring.tile_count,
            "scope": bool(leaves_gpu) or self._options.host_link,
        }
        return pack(STAGE, fields)
