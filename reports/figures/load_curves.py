"""The p99 time to first token against the load, with a line for each contender."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ctaflow.reports.figures.axes import label_log_axis
from ctaflow.reports.palette import MUTED, strategy_colour
from ctaflow.sim.pool.load import Goal
from ctaflow.sim.pool.results import PoolResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADROOM = 3.0
"""The axis ends at this many times the objective, since a queue near saturation would flatten all else."""


def draw_load_curves(figure: Figure, results: Sequence[PoolResult], goal: Goal) -> None:
    """A line is solid if an engine offers its layout today. A dot marks the rate that is reported."""
    figure.set_size_inches(10, 4.6)
    axes, idle_ms = figure.add_subplot(), []
    for result in results:
        curve, colour = result.curve, strategy_colour(result.strategy)
        rates, times_ms = [each.rate for each in curve], [each.p99_us / 1e3 for each in curve]
        axes.plot(rates, times_ms, "-" if result.deployed else "--", color=colour, label=result.name)
        if result.rate:
            axes.plot(result.rate, result.p99_us / 1e3, "o", color=colour, markersize=6.5, zorder=3)
        idle_ms.append(min(times_ms))
    marks_ms = [result.p99_us / 1e3 for result in results if result.rate] or [min(idle_ms)]
    if goal.p99_us:
        marks_ms.append(goal.p99_us / 1e3)
        axes.axhline(goal.p99_us / 1e3, color=MUTED, linestyle=":", label="the objective")
    if goal.rate:
        axes.axvline(goal.rate, color=MUTED, linestyle="-.", linewidth=0.8, label="the rate")
    top_ms = _HEADROOM * min(max(marks_ms), 30 * max(idle_ms))
    axes.set(xlabel="requests a second", ylabel="p99 time to first token (ms)", yscale="log")
    axes.set(xlim=(0, None), ylim=(min(*idle_ms, *marks_ms) / math.sqrt(1.3), top_ms))
    axes.grid(axis="both")
    label_log_axis(axes.yaxis)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), title="Solid: deployed today", alignment="left")
