"""Finds when each band of a decoder's tokens was in each layer, from a trace of all or the first layers."""

import re
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim.arrays import Ints, ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.ops.attention import BLOCK
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.strategies import layout_of

_SPAN = np.dtype([("device", "i4"), ("layer", "i4"), ("band", "i4"), ("start_us", "f8"), ("end_us", "f8")])
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
"""This matches the start of the name of a layer's kernel. Copies and collectives have other names."""


class TracedRun(Protocol):
    """A prediction or a measurement."""

    @property
    def case(self) -> Case: ...
    @property
    def latency_us(self) -> float: ...
    @property
    def trace(self) -> Trace | None: ...


@dataclass(frozen=True, eq=False)
class Bands:
    """The timeline of a decoder's run, in `count` bands of `rows` tokens each."""

    spans: NDArray[np.void]
    """The start and the end of each band in each kernel of every layer."""
    rows: int
    count: int
    travels: bool
    """Whether a band moves from device to device, as in a pipeline, or is on all of them at once."""


def bands_of(run: TracedRun) -> Bands:
    case, trace = run.case, run.trace
    assert trace is not None
    tokens, layout = case.workload.rows, layout_of(case)
    rows = min(layout.chunk_rows or tokens, tokens)
    spans = _spans(trace, tokens, rows)
    if trace.origin == "simulated":
        spans = _through_all_layers(spans, run, float(trace.launches["end_us"].max()))
    return Bands(spans, rows, ceil_div(tokens, rows), case.settings.split is not None and case.devices > 1)


def _spans(trace: Trace, tokens: int, rows: int) -> NDArray[np.void]:
    """Returns when each kernel of the traced layers worked on each band of `rows` tokens.

    A tiled kernel is launched before its input exists, so its times come from its CTAs and not its launch.
    """
    spans = []
    ctas, launches = _by_operation(trace.ctas), _by_operation(trace.launches)
    for operation, name in enumerate(trace.operations):
        records = ctas.get(operation, launches.get(operation))
        if records is None or not (layer := _LAYER.match(name)):
            continue
        bands: Ints = np.argsort(np.argsort(records["start_us"]))
        if operation in ctas:
            columns = ceil_div(len(records), ceil_div(tokens, BLOCK))
            bands = records["tile"] // columns * BLOCK // rows
        for band in np.unique(bands):
            own = records[bands == band]
            spans.append((own["device"][0], int(layer[1]), band, own["start_us"].min(), own["end_us"].max()))
    return np.array(spans, _SPAN)


def _by_operation(records: NDArray[np.void]) -> dict[int, NDArray[np.void]]:
    ordered = records[np.argsort(records["operation"], kind="stable")]
    operations, starts = np.unique(ordered["operation"], return_index=True)
    return dict(zip(operations.tolist(), np.split(ordered, starts[1:]), strict=False))


def _through_all_layers(spans: NDArray[np.void], run: TracedRun, traced_us: float) -> NDArray[np.void]:
    """Extends the simulated layers' spans to the whole model, and scales them to the predicted time.

    The last lap round the devices is repeated, as the prediction repeats it. Contiguous layers make only one
    lap, so their spans are only scaled.
    """
    case, last = run.case, int(spans["layer"].max())
    layout = layout_of(case)
    lap = layout.groups if layout.is_ring else 1
    if lap <= last and case.settings.split != "contiguous":
        lap_us = spans["end_us"].max() - spans["end_us"][spans["layer"] <= last - lap].max()
        laps, repeated = [spans], spans[spans["layer"] > last - lap]
        for _ in range((case.workload.blocks - 1 - last) // lap):
            laps.append(repeated := repeated.copy())
            repeated["layer"] += lap
            repeated["start_us"] += lap_us
            repeated["end_us"] += lap_us
            traced_us += lap_us
        spans = np.concatenate(laps)
    # The host's time for a request is in no trace.
    host_us = case.system.launch.once_us(case.devices, case.timing, case.workload.batch.all_tokens)
    for time in ("start_us", "end_us"):
        spans[time] = host_us + spans[time] * (run.latency_us - host_us) / traced_us
    return spans
