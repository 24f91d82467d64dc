"""Predictions against measurements: a parity plot, and a measured trace over the simulated one."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ctaflow.calibrate.results import CheckedRow, Overlay, Validation
from ctaflow.reports.figures.axes import label_log_axis, panel_grid, shared_legend
from ctaflow.reports.palette import FAINT, INK, MUTED, strategy_colour, tint
from ctaflow.reports.words import counted, shortened
from ctaflow.sim.plan.trace import tiles_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SHADED_ERROR = 0.1
_CURVE_POINTS = 600
_OWN_SOURCES = ("ctaflow", "probe")
_MOST_SOURCES = 4


def draw_parity(figure: Figure, validation: Validation) -> None:
    """Plots predicted against measured time, with a panel for each group of rows."""
    panels = panel_grid(figure, len(validation.groups), height=3.2)
    for axes, group in zip(panels, validation.groups, strict=True):
        rows = [row for row in validation.rows if row.group == group.name]
        _draw_group(axes, rows)
        axes.set_title(textwrap.fill(group.name, 100 // min(len(panels), 3)))
        if errors := group.held_out or group.fitted:
            kind = "held-out" if group.held_out else "fitted"
            text = f"{errors.mean:.1%} mean error\non {counted(errors.rows, f'{kind} row')}"
            axes.text(0.04, 0.96, text, transform=axes.transAxes, va="top")
        if credit := _publishers(rows):
            axes.text(0.98, 0.02, credit, transform=axes.transAxes, ha="right", size=7, color=MUTED)
    if not all(row.held_out for row in validation.rows):
        panels[-1].plot([], [], "o", color=MUTED, markerfacecolor="none", label="hollow: used in the fit")
    figure.supxlabel("Measured latency (µs)")
    figure.supylabel("Predicted latency (µs)")
    shared_legend(figure)


def _publishers(rows: Sequence[CheckedRow]) -> str:
    """Names the sources of the rows that this project did not measure itself."""
    others = sorted({row.source for row in rows if row.source and not row.source.startswith(_OWN_SOURCES)})
    names = [shortened(name, 28) for name in others[:_MOST_SOURCES]] + ["and more"] * (
        len(others) > _MOST_SOURCES
    )
    has_own = any(row.source.startswith(_OWN_SOURCES) for row in rows)
    return "\n".join([f"{'Partly as' if has_own else 'As'} reported by", *names]) if others else ""


def _draw_group(axes: Axes, rows: Sequence[CheckedRow]) -> None:
    times_us = [time for row in rows for time in (row.measured_us, row.predicted_us)]
    span_us = np.array([min(times_us) / 1.5, max(times_us) * 1.5])
    axes.fill_between(span_us, span_us * (1 - SHADED_ERROR), span_us * (1 + SHADED_ERROR), color=FAINT)
    axes.plot(span_us, span_us, color=INK, linewidth=0.6)
    for held_out, strategy in sorted({(row.held_out, str(row.case.settings.strategy)) for row in rows}):
        chosen = [row for row in rows if (row.held_out, row.case.settings.strategy) == (held_out, strategy)]
        axes.plot(
            [row.measured_us for row in chosen],
            [row.predicted_us for row in chosen],
            "o",
            markersize=3.5,
            markeredgewidth=0.6,
            color=strategy_colour(strategy),
            fillstyle="full" if held_out else "none",
            label=strategy,
            rasterized=len(chosen) > 1000,
        )
    axes.set(xscale="log", yscale="log", xlim=span_us, ylim=span_us)
    label_log_axis(axes.xaxis)
    label_log_axis(axes.yaxis)


def draw_overlay(figure: Figure, overlay: Overlay) -> None:
    """Plots how many CTAs each stage has finished and, below, how far the simulation lags the measurement."""
    figure.set_size_inches(10, 5.2)
    progress, lag = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    colour = strategy_colour(str(overlay.case.settings.strategy))
    for index, stage in enumerate(overlay.stages):
        measured_us, simulated_us = (
            np.sort(tiles_of(trace, stage)["end_us"]) for trace in (overlay.measured, overlay.simulated)
        )
        total = min(len(measured_us), len(simulated_us))
        picks = np.unique(np.linspace(0, total - 1, _CURVE_POINTS).astype(int))
        shade = tint(colour, 1 - 0.6 * index / max(len(overlay.stages) - 1, 1))
        progress.plot(simulated_us[picks], picks + 1, color=shade, linewidth=3.5, label=f"{stage}, simulated")
        progress.plot(measured_us[picks], picks + 1, color=INK, linewidth=0.9, label="measured")
        lag.plot(measured_us[picks], simulated_us[picks] - measured_us[picks], ".", color=shade, markersize=3)
    if overlay.parts_at_us is not None:
        for axes in (progress, lag):
            axes.axvline(overlay.parts_at_us, color=INK, linestyle=":", label="where they diverge")
    lag.axhline(0, color=INK, linewidth=0.6)
    progress.set(ylabel="CTAs finished", ylim=(0, None))
    lag.set(xlabel="Time (µs)", ylabel="Simulated minus\nmeasured (µs)", xlim=(0, None))
    lag.xaxis.set_major_formatter("{x:,.10g}")
    shared_legend(figure)
