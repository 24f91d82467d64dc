"""Compares a measured trace with the simulated one, and finds where the two diverge."""

from dataclasses import replace

import numpy as np

from ctaflow.calibrate.results import Overlay, StageTimes
from ctaflow.sim.case import Case
from ctaflow.sim.plan.trace import CTA, Trace, tiles_of
from ctaflow.sim.planner.trial import Trial

APART = 0.03
"""Two traces diverge once the n-th tiles of a stage end further apart than this share of the run's time."""

_MOMENTS = tuple(name for name in CTA.names or () if name.endswith("_us"))


def overlay(case: Case, measured: Trace) -> Overlay:
    """Simulates a case and compares it with the tiles in its measured trace.

    Its settings must be filled in.
    """
    simulated = Trial(case).trace()
    measured, simulated = _from_first_tile(measured), _from_first_tile(simulated)
    names = [measured.operations[index] for index in np.unique(measured.ctas["operation"])]
    stages = {name: (_stage_times(measured, name), _stage_times(simulated, name)) for name in names}
    ends_us = [float(trace.ctas["signalled_us"].max()) for trace in (measured, simulated)]
    ending = f"The last tile is stored at {ends_us[0]:.1f} µs, and at {ends_us[1]:.1f} µs in the simulation."

    partings = [found for name in names if (found := _parting(measured, simulated, name, APART * ends_us[0]))]
    if partings:
        parts_at_us, name = min(partings)
        summary = f"They part at {parts_at_us:.1f} µs, in {name}: {_differences(*stages[name])}. {ending}"
    else:
        parts_at_us, summary = None, f"Every stage stays within {APART:.0%} of the run's time. {ending}"
    return Overlay(
        case=case,
        measured=measured,
        simulated=simulated,
        stages=stages,
        parts_at_us=parts_at_us,
        summary=summary,
    )


def _from_first_tile(trace: Trace) -> Trace:
    """Shifts a trace so that its first tile starts at time zero.

    A GPU's timer doesn't see the launch, so that start is the first moment that both traces know.
    """
    origin_us = trace.ctas["start_us"].min()
    ctas, launches, transfers = trace.ctas.copy(), trace.launches.copy(), trace.transfers.copy()
    for records, moments in (
        (ctas, _MOMENTS),
        (launches, ("start_us", "end_us")),
        (transfers, ("start_us", "end_us")),
    ):
        for moment in moments:
            records[moment] = np.maximum(records[moment] - origin_us, 0.0)
    return replace(trace, ctas=ctas, launches=launches, transfers=transfers)


def _stage_times(trace: Trace, name: str) -> StageTimes:
    tiles = tiles_of(trace, name)
    return StageTimes(
        first_start_us=float(tiles["start_us"].min()),
        tile_us=float(np.median(tiles["end_us"] - tiles["start_us"])),
        signal_us=float(np.median(tiles["signalled_us"] - tiles["end_us"])),
        last_signal_us=float(tiles["signalled_us"].max()),
    )


def _parting(measured: Trace, simulated: Trace, name: str, apart_us: float) -> tuple[float, str] | None:
    """Returns the measured time at which stage `name` first diverges, with that name, or else None.

    Tiles are paired by the order in which they end, since SMs take them in no fixed order.
    """
    real_us, model_us = (np.sort(tiles_of(trace, name)["signalled_us"]) for trace in (measured, simulated))
    apart = np.abs(real_us - model_us) > apart_us
    return (float(real_us[apart.argmax()]), name) if apart.any() else None


def _differences(measured: StageTimes, simulated: StageTimes) -> str:
    return (
        f"it starts at {measured.first_start_us:.1f} µs ({simulated.first_start_us:.1f} simulated), "
        f"a tile takes {measured.tile_us:.1f} µs ({simulated.tile_us:.1f}) "
        f"and its signal {measured.signal_us:.1f} µs ({simulated.signal_us:.1f})"
    )
