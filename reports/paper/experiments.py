"""The paper's four experiments. A bench decides whether they are predicted or measured."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ctaflow.reports.paper import published
from ctaflow.reports.paper.bench import PaperBench
from ctaflow.sim.case import Case, Handoff, Settings
from ctaflow.sim.hardware.kernels import PLAIN_TILE, KernelKind
from ctaflow.sim.plan.trace import Trace

CHUNK_ROWS = (256, 512, 1024, 2048, 4096, 8192)
SWEPT_TOKENS = (256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
HYBRID_TOKENS = (4096, 8192, 16384)
INTEGRATIONS = {"plain": "persistent", "classical": "classical"}
"""The paper's name for each kind of kernel."""
STEPS = 4
"""How many times `run_experiments` calls `step`."""


@dataclass(frozen=True, kw_only=True)
class Integration:
    """The times of two pipelined GEMMs on one kind of kernel, and of one GEMM alone on cuBLAS."""

    case: Case
    alone_us: float
    producer_us: float
    consumer_us: float
    handover_us: float
    """The time from when the producer finishes the first consumer CTA's input until that CTA starts."""
    trace: Trace | None


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """Each strategy's latency on a chain that has as many layers as there are devices."""

    devices: int
    pipeline_us: float
    tp_us: float
    chunked_us: Mapping[str, Mapping[int, float]]
    """The latency at each chunk size of `tp_overlap`, and of micro-batching by `direct` and `copy`."""

    def baseline_us(self, name: str) -> float:
        return self.tp_us if name == "tp" else fastest(self.chunked_us[name].values())

    def gain(self, baseline: str) -> float:
        return 1 - self.pipeline_us / self.baseline_us(baseline)


@dataclass(frozen=True, kw_only=True)
class AgainstTp:
    """The latencies of the pipeline and of TP, for two layers on two devices."""

    pipeline_us: float
    tp_us: float

    @property
    def gain(self) -> float:
        return 1 - self.pipeline_us / self.tp_us


@dataclass(frozen=True, kw_only=True)
class TokenPoint(AgainstTp):
    """The pipeline and TP at one token count of the sweep."""

    tokens: int


@dataclass(frozen=True, kw_only=True)
class Sharded:
    """The latency of two layers under TP, or under the hybrid, which is TP across pipelined pairs."""

    strategy: str
    tokens: int
    devices: int
    latency_us: float
    compute_us: float
    """The time of one shard alone. The rest of the latency is the all-reduce."""


@dataclass(frozen=True, kw_only=True)
class Experiments:
    """The results of the paper's four experiments, either all predicted or all measured."""

    integrations: Mapping[KernelKind, Integration]
    scaling: tuple[Scaling, ...]
    token_sweep: tuple[TokenPoint, ...]
    sharded: tuple[Sharded, ...]

    def sharded_us(self, strategy: str, tokens: int) -> list[float]:
        """Returns a strategy's latencies at one token count, in order of rising device count."""
        return [
            each.latency_us for each in self.sharded if (each.strategy, each.tokens) == (strategy, tokens)
        ]


def fastest(times_us: Iterable[float]) -> float:
    """Returns the lowest time that is not NaN, or NaN if there is none."""
    return min((time for time in times_us if not math.isnan(time)), default=math.nan)


def run_experiments(bench: PaperBench, classical: PaperBench, step: Callable[[], None]) -> Experiments:
    """Runs the four experiments on `bench`, and calls `step` after each.

    The paper timed the classical kernel on other GPUs, so that kernel runs on the bench `classical`.
    """
    integrations: dict[KernelKind, Integration] = {
        "plain": _integration(bench, "plain"),
        "classical": _integration(classical, "classical"),
    }
    step()
    scaling = tuple(_scaling(bench, devices) for devices in bench.device_counts)
    step()
    token_sweep = tuple(_token_point(bench, tokens) for tokens in SWEPT_TOKENS)
    step()
    sharded = tuple(
        _sharded(bench, strategy, tokens, devices)
        for tokens in HYBRID_TOKENS
        for devices in bench.device_counts
        for strategy in ("tp", "hybrid")
    )
    step()
    return Experiments(integrations=integrations, scaling=scaling, token_sweep=token_sweep, sharded=sharded)


def _integration(bench: PaperBench, kernel: KernelKind) -> Integration:
    alone = replace(bench.case(Settings("single"), 2, layers=1), devices=1)
    case = bench.case(bench.pipelined(kernel), 2)
    consumer_us, trace = bench.timer(case, True)
    producer_us, handover_us = (math.nan, math.nan) if trace is None else _producer_and_handover_us(trace)
    return Integration(
        case=case,
        alone_us=bench.time_us(alone),
        producer_us=producer_us,
        consumer_us=consumer_us,
        handover_us=handover_us,
        trace=trace,
    )


def _producer_and_handover_us(trace: Trace) -> tuple[float, float]:
    """Returns when the producer sends its last signal, and how long the first hand-over takes."""
    producer, consumer = (trace.ctas[trace.ctas["device"] == device] for device in (0, 1))
    first = consumer[np.argmin(consumer["start_us"])]
    columns = published.WIDTH // PLAIN_TILE.n
    awaited = producer[producer["tile"] // columns == first["tile"] // columns]
    return float(producer["signalled_us"].max()), float(first["start_us"] - awaited["end_us"].max())


def _scaling(bench: PaperBench, devices: int) -> Scaling:
    def time_us(settings: Settings) -> float:
        return bench.time_us(bench.case(settings, devices, layers=devices))

    def microbatch(handoff: Handoff) -> Settings:
        return Settings("microbatch", split="layers", handoff=handoff)

    chunked = {
        "direct": microbatch("direct"),
        "copy": microbatch("copy"),
        "tp_overlap": Settings("tp_overlap"),
    }
    return Scaling(
        devices=devices,
        pipeline_us=time_us(bench.pipelined()),
        tp_us=time_us(Settings("tp")),
        chunked_us={
            name: {rows: time_us(replace(settings, chunk_rows=rows)) for rows in CHUNK_ROWS}
            for name, settings in chunked.items()
        },
    )


def _token_point(bench: PaperBench, tokens: int) -> TokenPoint:
    pipeline_us, tp_us = (
        bench.time_us(bench.case(settings, 2, tokens=tokens))
        for settings in (bench.pipelined(), Settings("tp"))
    )
    return TokenPoint(tokens=tokens, pipeline_us=pipeline_us, tp_us=tp_us)


def _sharded(bench: PaperBench, strategy: str, tokens: int, devices: int) -> Sharded:
    if strategy == "tp":
        groups, settings, alone = devices, Settings("tp"), Settings("single")
    else:
        groups, alone = devices // 2, bench.pipelined()
        settings = bench.pipelined(strategy="hybrid", groups=groups) if groups > 1 else alone
    case = bench.case(settings, devices, tokens=tokens)
    shard = replace(case.workload, dims=(published.WIDTH, published.WIDTH // groups, published.WIDTH))
    return Sharded(
        strategy=strategy,
        tokens=tokens,
        devices=devices,
        latency_us=bench.time_us(case),
        compute_us=bench.time_us(replace(case, workload=shard, devices=devices // groups, settings=alone)),
    )
