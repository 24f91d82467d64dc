"""A sweep's latencies as curves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ctaflow.reports.figures.axes import label_log_axis, panel_grid, shared_legend
from ctaflow.reports.figures.sweep_layout import (
    Facets,
    level_label,
    panel_columns,
    panel_title,
    tick_label,
    ticked,
)
from ctaflow.reports.palette import INK, MUTED, strategy_colour, tint
from ctaflow.reports.studies.findings import Contest
from ctaflow.reports.studies.gains import Gain
from ctaflow.reports.studies.study import Level, StudyAxis
from ctaflow.reports.words import shortened
from ctaflow.sim.strategies import STRATEGIES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_MOST_LINES = 8
_MOST_SHADED = 3
"""The intervals of more lines than this would hide one another."""
_MARKERS = "osD^vP*X"
_DASHES = ("-", "--", ":", "-.")

_Curve = tuple[list[float], dict[str, Any]]
"""A curve's times in the study's unit, and its line's style."""


def draw_curves(figure: Figure, facets: Facets, strategies: Sequence[str], *, relative: bool) -> None:
    """Draws a curve for each strategy or, if there is just one, for each level of `facets.across`."""
    _draw_panels(figure, facets, partial(_curves, facets, strategies), relative=relative)


def draw_variants(figure: Figure, facets: Facets, strategies: Sequence[str]) -> None:
    """Draws a curve for each strategy, by colour, and each level of `facets.across`, by dash pattern."""
    across = facets.across
    assert across is not None
    levels = [across.levels[index] for index in _spread(len(across.levels), len(_DASHES))]

    def curves(panel: Mapping[StudyAxis, Level]) -> list[_Curve]:
        return [
            (
                _times(facets, {**panel, across: level}, name),
                _style(f"{name}, {level_label(across, level)}", name, 1.0, index, facets.along)
                | ({"linestyle": _DASHES[index]} if facets.along.is_numeric else {}),
            )
            for name in strategies
            for index, level in enumerate(levels)
        ]

    _draw_panels(figure, facets, curves, relative=False)


def draw_gains(figure: Figure, along: StudyAxis, lines: Mapping[str, Mapping[Level, Gain]]) -> None:
    """Draws the share of the baseline's time that CTA-pipelining saves. A value below zero is a loss."""
    figure.set_size_inches(10, 4.6)
    axes = figure.subplots()
    places = np.array(_place_levels(axes, along))
    for index, (label, line) in enumerate(lines.items()):
        saved = np.array([100 * line[level].saved if level in line else np.nan for level in along.levels])
        ties = [level in line and not line[level].ratio.is_decided for level in along.levels]
        style: dict[str, Any] = {
            "color": f"C{index % 10}",
            "marker": _MARKERS[index % len(_MARKERS)],
            "markersize": 6,
        }
        axes.plot(places, saved, linestyle="-" if along.is_numeric else "none", label=f" {label}", **style)
        axes.plot(places[ties], saved[ties], linestyle="none", markerfacecolor="white", **style)
        if along.is_numeric and len(lines) <= _MOST_SHADED:
            shown = [level in line for level in along.levels]
            ends = 100 * (1 - np.array([(gain.ratio.low, gain.ratio.high) for gain in line.values()]))
            axes.fill_between(places[shown], *ends.T, color=style["color"], alpha=0.12, linewidth=0)
    if along.is_numeric and len(lines) <= _MOST_SHADED:
        axes.fill_between([], [], color=MUTED, alpha=0.25, linewidth=0, label="90% interval")
    if not all(gain.ratio.is_decided for line in lines.values() for gain in line.values()):
        axes.plot([], [], "o", color=MUTED, markerfacecolor="white", label="hollow: the interval includes 0")
    axes.axhline(0, color=INK, linewidth=1)
    axes.set(xlabel=along.title, ylabel="Time saved on the baseline (%); below 0 is a loss")
    axes.grid()
    shared_legend(figure)


def _draw_panels(
    figure: Figure,
    facets: Facets,
    curves_of: Callable[[Mapping[StudyAxis, Level]], list[_Curve]],
    *,
    relative: bool,
) -> None:
    panels, metric = facets.panels(), facets.study.metric
    grid = panel_grid(
        figure, len(panels), height=3.4 if len(panels) <= 2 else 2.7, columns=panel_columns(panels)
    )
    for axes, panel in zip(grid, panels, strict=True):
        curves = curves_of(panel)
        times = np.array([curve for curve, _ in curves])
        if relative:
            reference = times[0] if facets.across else np.fmin.reduce(times)
            times = 100 * (times / reference - 1)
        places = _place_levels(axes, facets.along)
        for curve, (_, style) in zip(times, curves, strict=True):
            if not np.isnan(curve).all():
                axes.plot(places, curve, **style, markevery=max(len(places) // 16, 1))
        if relative and not facets.across:
            _shade_doubt(axes, places, facets.line(panel))
        _scale_values(axes, times, relative=relative)
        axes.set_title(panel_title(panel))
        axes.grid()
    figure.supxlabel(facets.along.title)
    base = f"that of {facets.across.levels[0].label}" if facets.across else "the fastest"
    name = metric.name.capitalize()
    figure.supylabel(f"{name} above {shortened(base, 36)} (%)" if relative else f"{name} ({metric.unit})")
    shared_legend(figure)


def _shade_doubt(axes: Axes, places: Sequence[float], line: Sequence[Contest | None]) -> None:
    """Shades how far the runner-up may trail the winner while the interval of their ratio includes 1."""
    ratios = (
        contest.over_best[contest.runner_up] if contest and contest.runner_up else None for contest in line
    )
    tops = [100 * np.expm1(ratio.half_width) if ratio else np.nan for ratio in ratios]
    style: dict[str, Any] = {"color": MUTED, "alpha": 0.2, "label": "the runner-up's range of doubt (90%)"}
    if isinstance(places, range) or len(places) == 1:
        axes.bar(places, tops, 0.5, **style)
    else:
        axes.fill_between(places, 0, tops, linewidth=0, **style)


def _times(facets: Facets, levels: Mapping[StudyAxis, Level], strategy: str) -> list[float]:
    outcomes = (contest and contest.outcomes.get(strategy) for contest in facets.line(levels))
    return [outcome.latency_us / facets.study.metric.unit_us if outcome else np.nan for outcome in outcomes]


def _curves(facets: Facets, strategies: Sequence[str], panel: Mapping[StudyAxis, Level]) -> list[_Curve]:
    if (across := facets.across) is None:
        return [
            (_times(facets, panel, name), _style(name, name, 1.0, list(STRATEGIES).index(name), facets.along))
            for name in strategies
        ]
    levels = [across.levels[index] for index in _spread(len(across.levels), _MOST_LINES)]
    return [
        (
            _times(facets, {**panel, across: level}, strategies[0]),
            _style(
                level_label(across, level),
                strategies[0],
                1 - 0.65 * index / max(len(levels) - 1, 2),
                index,
                facets.along,
            ),
        )
        for index, level in enumerate(levels)
    ]


def _style(label: str, strategy: str, strength: float, index: int, along: StudyAxis) -> dict[str, Any]:
    return {
        "label": f" {label}",  # Matplotlib leaves a label that starts with an underscore out of the legend
        "color": tint(strategy_colour(strategy), strength),
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": "-" if along.is_numeric else "none",
    }


def _place_levels(axes: Axes, axis: StudyAxis) -> Sequence[float]:
    places: Sequence[float] = range(len(axis.levels))
    if axis.is_numeric:
        places = [level.number or 0.0 for level in axis.levels]
        # Levels that grow by a factor have their median well below their mean.
        if places[0] > 0 and np.median(places) < 0.92 * np.mean(places):
            axes.set_xscale("log")
    else:
        axes.set_xlim(-0.5, len(places) - 0.5)
    shown = ticked(len(places))
    axes.set_xticks([places[index] for index in shown], [tick_label(axis, index) for index in shown])
    axes.set_xticks([], minor=True)
    return places


def _scale_values(axes: Axes, values: np.ndarray, *, relative: bool) -> None:
    if np.isnan(values).all():
        axes.set_yticks([])
    elif relative:
        if np.nanmax(values) > 110:  # a strategy that takes twice as long would flatten those that matter
            axes.set_ylim(min(np.nanmin(values), 0) - 4, 100)
    elif np.nanmax(values) > 8 * np.nanmin(values):
        axes.set_yscale("log")
        label_log_axis(axes.yaxis)
    else:
        axes.set_ylim(0, 1.08 * np.nanmax(values))
        axes.yaxis.set_major_formatter("{x:,.10g}")


def _spread(count: int, most: int) -> list[int]:
    """Returns at most `most` indices, evenly spaced over `count` items."""
    return sorted({round(index) for index in np.linspace(0, count - 1, min(count, most))})
