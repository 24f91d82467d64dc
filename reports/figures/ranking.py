"""Bars for each strategy: its latency with the interval of its gap to the best, and where its time goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ctaflow.reports.figures.axes import LABEL_BOX
from ctaflow.reports.palette import INK, MUTED, TERM_COLOURS, rgb, strategy_colour
from ctaflow.sim.planner.metric import metric_of
from ctaflow.sim.planner.results import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BAR = 0.62
_OUTLIER = 2.0
"""A bar this many times as long as the fastest runs off the chart, so as not to squeeze the others."""
_WHISKER: dict[str, Any] = {"color": INK, "linewidth": 1.2, "marker": "|", "markersize": 9}


def draw_ranking(figure: Figure, results: Sequence[Prediction], measured_us: Mapping[str, float]) -> None:
    """Draws a bar for each prediction, best first, and a diamond for each measured time.

    A whisker is the interval of the ratio to the best, so it reaches the best's time only if it may win.
    """
    metric = metric_of(results[0].case)
    axes = _bar_axes(figure, results, metric.name)
    best = results[0]
    reaches_us = {
        result: max(best.latency_us * result.over(best).high, measured_us.get(result.name, 0))
        for result in results
    }
    widest_us = max(reaches_us[result] for result in _contenders(results))
    axes.set_xlim(0, 1.38 * widest_us)
    for row, result in enumerate(results):
        axes.barh(
            row,
            result.latency_us,
            _BAR,
            color=strategy_colour(result.strategy),
            alpha=1 if result.fits else 0.3,
        )
        if reaches_us[result] <= widest_us:
            if result is not best:
                ratio = result.over(best)
                axes.plot(best.latency_us * np.array([ratio.low, ratio.high]), [row, row], **_WHISKER)
            place = (reaches_us[result], row)
            axes.annotate(_label(result), place, (8, 0), textcoords="offset points", va="center")
        else:
            _label_at_edge(axes, row, _label(result), result.latency_us)
    floor_us = results[0].floor_us
    axes.axvline(
        floor_us,
        color=INK,
        linewidth=1,
        linestyle="--",
        label=f"Physical floor, {metric.text(floor_us)}",
    )
    if measured_us:
        rows = [row for row, result in enumerate(results) if result.name in measured_us]
        times_us = [measured_us[results[row].name] for row in rows]
        axes.plot(times_us, rows, "D", color=INK, markerfacecolor="white", markersize=7, label="Measured")
    if len(results) > 1:
        axes.axvline(best.latency_us, color=MUTED, linewidth=1)
        axes.plot([], [], **_WHISKER, label="90% interval, relative to the best")
    figure.legend(loc="outside upper right", ncols=4)


def _label(result: Prediction) -> str:
    band = f"±{result.evidence.band:.0%}" + " unvalidated" * (not result.evidence.validated)
    return f"{metric_of(result.case).text(result.latency_us)}, {band if result.fits else 'does not fit'}"


def draw_breakdown(figure: Figure, results: Sequence[Prediction]) -> None:
    """Draws a bar for each prediction, divided into the terms of its critical path."""
    metric = metric_of(results[0].case)
    axes = _bar_axes(figure, results, "time on the critical path")
    edge_us = 1.04 * max(result.latency_us for result in _contenders(results))
    axes.set_xlim(0, edge_us)
    lefts_us = np.zeros(len(results))
    for term in results[0].terms_us:
        times_us = np.array([result.terms_us[term] for result in results])
        colour = TERM_COLOURS.get(term, MUTED)
        if times_us.any():
            axes.barh(
                range(len(results)), times_us, _BAR, left=lefts_us, color=colour, label=term.replace("_", " ")
            )
        for row in np.flatnonzero((times_us > 0.04 * edge_us) & (lefts_us + times_us <= edge_us)).tolist():
            ink = "white" if sum(rgb(colour)) < 350 else INK
            middle_us = lefts_us[row] + times_us[row] / 2
            axes.text(
                middle_us, row, metric.number(times_us[row]), ha="center", va="center", size=8, color=ink
            )
        lefts_us += times_us
    for row, result in enumerate(results):
        if result.latency_us > edge_us:
            _label_at_edge(axes, row, f"{metric.text(result.latency_us)} in all", result.latency_us)
    figure.legend(loc="outside upper right", ncols=len(TERM_COLOURS), columnspacing=1.2, handlelength=1.2)


def _contenders(results: Sequence[Prediction]) -> list[Prediction]:
    """Returns the results that set the chart's scale: the first two, and any others that aren't outliers."""
    return [*results[:2], *(r for r in results[2:] if r.latency_us < _OUTLIER * results[0].latency_us)]


def _label_at_edge(axes: Axes, row: int, text: str, latency_us: float) -> None:
    edge_us = axes.get_xlim()[1]
    axes.annotate(
        f"{text} \N{RIGHTWARDS ARROW}" if latency_us > edge_us else text,
        (min(latency_us, edge_us), row),
        (-6, 0),
        textcoords="offset points",
        ha="right",
        va="center",
        bbox=LABEL_BOX,
    )


def _bar_axes(figure: Figure, results: Sequence[Prediction], what: str) -> Axes:
    metric = metric_of(results[0].case)
    figure.set_size_inches(10, 1.0 + min(0.42 * len(results), 1.7 + 0.22 * len(results)))
    axes = figure.subplots()
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set(xlabel=f"Predicted {what} ({metric.unit})", ylim=(len(results) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(lambda time_us, _: f"{time_us / metric.unit_us:,.10g}")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    return axes
