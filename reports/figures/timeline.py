"""A timeline of SMs and links."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ctaflow.reports.figures.axes import LABEL_BOX
from ctaflow.reports.figures.painting import link_rates, paint_device
from ctaflow.reports.palette import INK, MUTED, rgb, strategy_colour, tint
from ctaflow.reports.traces import device_name
from ctaflow.sim.arrays import Floats, Ints, ceil_div
from ctaflow.sim.plan.trace import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PIXELS = 1400
_LINK_HEIGHT = 0.26
_GAP = 0.05
_LABELLED_DEVICES = 16
_DETAILED_DEVICES = 8
_LETTER_PIXELS = 11


@dataclass(frozen=True)
class Panel:
    """One run's part of a timeline. Its `strategy` chooses its colour."""

    title: str
    strategy: str
    trace: Trace


def end_us(trace: Trace) -> float:
    """Returns when the trace's last main loop, launch or transfer ends."""
    ends = (trace.ctas["end_us"], trace.launches["end_us"], trace.transfers["end_us"])
    return max(float(np.nanmax(times, initial=0.0)) for times in ends)


def draw_timelines(figure: Figure, panels: Sequence[Panel]) -> None:
    """Draws the panels one under another, on the same time axis."""
    heights = [0.45 + min(0.52 * len(panel.trace.devices) + 0.35, 5.0) for panel in panels]
    figure.set_size_inches(10, sum(heights) + 0.5)
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    edges_us = np.linspace(0, 1.01 * max(end_us(panel.trace) for panel in panels) or 1.0, _PIXELS + 1)
    rates = [link_rates(panel.trace, edges_us) for panel in panels]
    # Transfers that share a link don't run at an even rate, so a few pixels overstate theirs.
    loaded = np.concatenate([rate[rate > 1e-6] for rate in rates])
    peak_gb_s = float(np.quantile(loaded, 0.97)) if len(loaded) else 0.0
    for axes, panel, rate in zip(grid, panels, rates, strict=True):
        _draw_devices(axes, panel, edges_us, _LINK_HEIGHT if peak_gb_s else 0.0)
        if peak_gb_s:
            _draw_links(axes, edges_us, np.clip(rate / peak_gb_s, 0, 1))
    grid[-1].set_xlabel("Time (µs)")
    grid[-1].xaxis.set_major_formatter("{x:,.10g}")
    if peak_gb_s:
        swatch = grid[0].fill_between([], [], color=INK)
        label = f"Arriving over the link (full height is {peak_gb_s:,.0f} GB/s)"
        grid[0].legend([swatch], [label], loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _draw_devices(axes: Axes, panel: Panel, edges_us: Floats, link_height: float) -> None:
    """Draws device d's SMs between the heights d and d + 1, leaving `link_height` above for its link."""
    trace, colour, count = panel.trace, strategy_colour(panel.strategy), len(panel.trace.devices)
    inks = np.array([rgb(ink) for ink in ("#f4f5f7", colour, tint(colour, 0.5), MUTED)], np.uint8)
    top, bottom = link_height + _GAP, 1 - _GAP
    centres_us = (edges_us[:-1] + edges_us[1:]) / 2
    for device in range(count):
        pixels, operations = paint_device(trace, device, centres_us)
        extent = (0, edges_us[-1], device + bottom, device + top)
        axes.imshow(inks[pixels], extent=extent, aspect="auto", interpolation="nearest")
        if count <= _DETAILED_DEVICES:
            for name, column, row in _label_places(trace, device, operations):
                place = (centres_us[column], device + top + (bottom - top) * row)
                axes.text(*place, name, ha="center", va="center", size=7.5, bbox=LABEL_BOX)
    shown = range(0, count, ceil_div(count, _LABELLED_DEVICES))
    detail = "\n{} SMs" if count <= _DETAILED_DEVICES else ""
    axes.set_yticks(
        [device + (top + bottom) / 2 for device in shown],
        [device_name(trace, device) + detail.format(trace.devices[device].sms) for device in shown],
        size=8.5,
    )
    axes.tick_params(axis="y", which="both", length=0)
    axes.spines["left"].set_visible(False)
    axes.axvline(end_us(trace), color=INK, linewidth=0.8, linestyle=(0, (4, 2)))
    axes.set(xlim=(0, edges_us[-1]), ylim=(count, 0), title=panel.title)


def _label_places(trace: Trace, device: int, operations: Ints) -> Iterator[tuple[str, int, float]]:
    """Yields each operation's name, with the pixel column and the relative height at which to write it.

    A name goes in the middle of the operation's longest stretch, and is left out if it doesn't fit there.
    """
    for operation in np.unique(operations[operations >= 0]):
        rows, columns = np.nonzero(operations == operation)
        columns, line = np.unique(columns), operations[rows[0]]
        # Gaps between one CTA and the next don't end a stretch, but another operation does.
        others = np.cumsum((line >= 0) & (line != operation))[columns]
        stretch = max(np.split(columns, np.flatnonzero(np.diff(others)) + 1), key=len)
        name = trace.operations[operation].removesuffix(f" on device {device}")
        if len(stretch) > _LETTER_PIXELS * (len(name) + 1) and np.ptp(rows) + 1 > len(operations) / 4:
            yield name, int(np.median(stretch)), (rows.min() + rows.max() + 1) / 2 / len(operations)


def _draw_links(axes: Axes, edges_us: Floats, loads: Floats) -> None:
    for device, load in enumerate(loads):
        base = device + _LINK_HEIGHT
        heights = base - load * (_LINK_HEIGHT - _GAP)
        axes.stairs(heights, edges_us, baseline=base, fill=True, color=INK, rasterized=True)
    if len(loads) <= _DETAILED_DEVICES:
        axes.hlines(np.arange(len(loads)) + _LINK_HEIGHT, 0, edges_us[-1], color=MUTED, linewidth=0.3)
        places = np.arange(len(loads)) + _LINK_HEIGHT / 2
        axes.set_yticks(places, ["link"] * len(loads), minor=True, size=7.5, color=MUTED)
