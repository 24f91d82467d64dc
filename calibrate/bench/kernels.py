"""Benchmarks that time the GEMM kernels from inside: tile cycles, the clock, and the protocol's steps."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.calibrate.rows import ClockRow, MicroRow, SustainRow, clock_gemm, sustained_gemm
from ctaflow.runtime.measurement.measuring import measure
from ctaflow.runtime.results import Measurement
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE, KernelKind
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.cells import command_line
from ctaflow.sim.plan.trace import Trace, tiles_of

SAMPLES = 5
_COOLING_S = 1.0
_SUSTAINED_RUNS = 700
_SUSTAIN_ROWS = 18
_WAVE_ROWS = 8


class UnfitTimeError(Exception):
    """A case ran, but its time must not enter a fit. The message is a note for the user."""


class WrongResultError(UnfitTimeError):
    """A case ran, and its result differs from the reference."""


def timed(case: Case, *, trace: bool = False) -> Measurement:
    """Measures and checks a case. Raises UnfitTimeError unless our own kernels gave the right result."""
    run = measure(case, check=True, against_cublas=False, trace=trace, samples=1 if trace else SAMPLES)
    if run.fallback:
        raise UnfitTimeError("Our kernel fell back to the portable one, whose times are left out.")
    if run.unfit_reason:
        kind = UnfitTimeError if run.correct else WrongResultError
        raise kind(f"A time is left out, as {run.unfit_reason}: {command_line(run.case)}")
    return run


def checked(case: Case, **options: Any) -> Measurement:
    """Runs a case only for its result. Raises UnfitTimeError unless that is known to be right."""
    run = measure(case, check=True, against_cublas=False, trace=False, samples=1, **options)
    if not run.verified:
        kind = UnfitTimeError if run.correct else WrongResultError
        error = "" if run.correct else f" (an error of {run.error:.3g}, past {run.tolerance:.3g})"
        raise kind(f"A case is left out, as {run.unfit_reason}{error}: {command_line(run.case)}")
    return run


def traced(case: Case) -> tuple[Measurement, Trace]:
    """Measures one run of a case, and returns it with the trace of its tiles."""
    run = timed(case, trace=True)
    if run.trace is None:
        raise HardwareError("; ".join(run.notes))
    return run, run.trace


def clock_against_load(system: System, sms: int, band: int) -> Iterator[ClockRow]:
    """Yields one row with a tile's median time and SM cycles, in a GEMM that keeps `sms` SMs busy.

    The cycles divided by the time give the clock. `band` is the number of tile rows in a band.
    """
    run, trace = traced(clock_gemm(system, sms, band, "tuned"))
    (cycles,) = run.tile_cycles.values()
    tile_us = float(np.median(trace.ctas["end_us"] - trace.ctas["start_us"]))
    yield ClockRow(
        gpu=system.gpu.model,
        kernel="tuned",
        sms=sms,
        row_group=band,
        tile_us=round(tile_us, 2),
        tile_cycles=cycles,
    )


def clock_over_time(system: System) -> Iterator[SustainRow]:
    """Loops a GEMM from rest, and yields its median latency over stretches of the loop.

    The stretches grow geometrically, because the clock changes most at the start.
    """
    time.sleep(_COOLING_S)
    samples_us = np.array(timed(sustained_gemm(system, _SUSTAINED_RUNS)).samples_us)
    busy_ms = np.cumsum(samples_us) / 1e3
    edges = np.unique(np.geomspace(2, len(samples_us) - 1, _SUSTAIN_ROWS).astype(int))
    for stretch in np.split(np.arange(len(samples_us)), edges[:-1]):
        yield SustainRow(
            gpu=system.gpu.model,
            busy_for_ms=round(float(busy_ms[stretch].mean()), 1),
            latency_us=round(float(np.median(samples_us[stretch])), 1),
        )
    time.sleep(_COOLING_S)


def protocol_steps(system: System) -> Iterator[MicroRow]:
    """Measures the protocol's store, fence, count and poll.

    Each stage of these pipelines is a single wave, so no tile's times include waiting for an SM.
    """
    flagging, silent = _one_wave(system, "tuned")
    counting, polling = _one_wave(system, "plain")
    released_us, taken_us = (
        np.sort(tiles, order="tile")[moment].reshape(_WAVE_ROWS, -1).max(axis=1)
        for tiles, moment in ((counting, "signalled_us"), (polling, "taken_us"))
    )
    signalling = {"store": silent, "fence": flagging, "count": counting}
    steps_us = {name: tiles["signalled_us"] - tiles["end_us"] for name, tiles in signalling.items()}
    for benchmark, times_us in (*steps_us.items(), ("poll", taken_us - released_us)):
        if (median_us := round(float(np.median(times_us)), 3)) > 0:
            yield MicroRow(gpu=system.gpu.model, benchmark=benchmark, latency_us=median_us)


def _one_wave(system: System, kernel: KernelKind) -> list[NDArray[np.void]]:
    """Traces a two-stage pipeline of one wave, and returns the producer's tiles and the consumer's."""
    settings = Settings("pipeline", split="layers", kernel=kernel, tile=PLAIN_TILE, band=1, release="row")
    workload = Workload(_WAVE_ROWS * PLAIN_TILE.m, (4 * PLAIN_TILE.n,) * 3)
    run, trace = traced(Case(workload, system, devices=2, sms=32, settings=settings))
    return [tiles_of(trace, name) for name in run.tile_cycles]
