"""Draws the paper's experiments. The numbers that the paper published are black diamonds and lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ctaflow.reports.figures.axes import LABEL_BOX, label_log_axis, panel_grid, shared_legend
from ctaflow.reports.palette import INK, strategy_colour, tint
from ctaflow.reports.paper import published
from ctaflow.reports.paper.checks import SetupChange
from ctaflow.reports.paper.experiments import CHUNK_ROWS, HYBRID_TOKENS, Experiments

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BASELINES = {
    "direct": ("microbatch", "microbatch, direct"),
    "copy": ("microbatch", "microbatch, copy"),
    "tp": ("tp", "tp"),
    "tp_overlap": ("tp_overlap", "tp_overlap"),
}
"""Each baseline's strategy, and its label in figures and tables."""
_PUBLISHED: dict[str, Any] = {"marker": "D", "color": INK, "linestyle": "none", "markersize": 6}


def draw_gains(figure: Figure, results: Experiments, *, with_paper: bool) -> None:
    figure.set_size_inches(10, 3.6)
    axes = figure.subplots()
    width = 0.8 / len(BASELINES)
    for index, (baseline, (strategy, label)) in enumerate(BASELINES.items()):
        places = np.arange(len(results.scaling)) + (index + 0.5) * width - 0.4
        gains = [100 * scaling.gain(baseline) for scaling in results.scaling]
        colour = tint(strategy_colour(strategy), 0.5 if baseline == "copy" else 1.0)
        bars = axes.bar(places, gains, 0.9 * width, color=colour, label=f"against {label}")
        if with_paper and baseline in published.GAINS:
            theirs = [100 * published.GAINS[baseline][scaling.devices] for scaling in results.scaling]
            axes.plot(places, theirs, **_PUBLISHED, label="the paper")
            for place, gain, top in zip(places, theirs, np.fmax(gains, theirs), strict=True):
                axes.annotate(
                    f"paper {gain:.1f}", (place, top), (0, 7), textcoords="offset points", ha="center"
                )
        labels = ["" if np.isnan(gain) else f"{gain:z.1f}" for gain in gains]
        axes.bar_label(bars, labels, label_type="center", size=8.5, bbox=LABEL_BOX)
    axes.set_xticks(
        range(len(results.scaling)), [f"{each.devices} devices and layers" for each in results.scaling]
    )
    axes.axhline(0, color=INK, linewidth=0.8)
    axes.set_ylabel("The pipeline's latency is lower by (%)")
    axes.margins(y=0.12)
    axes.grid(axis="y")
    shared_legend(figure)


def draw_chunk_sweep(figure: Figure, results: Experiments) -> None:
    for axes, scaling in zip(
        panel_grid(figure, len(results.scaling), height=3.2), results.scaling, strict=True
    ):
        axes.axhline(scaling.pipeline_us, color=strategy_colour("pipeline"), label="pipeline")
        axes.axhline(scaling.tp_us, color=strategy_colour("tp"), label="tp")
        for baseline, times_us in scaling.chunked_us.items():
            strategy, label = BASELINES[baseline]
            style = "s--" if baseline == "copy" else "o-"
            axes.plot(
                list(times_us), list(times_us.values()), style, color=strategy_colour(strategy), label=label
            )
        _label_sizes(axes, CHUNK_ROWS)
        axes.set_title(f"{scaling.devices} devices and layers")
        axes.set_ylim(0, min(axes.get_ylim()[1], 2 * scaling.tp_us))
        axes.yaxis.set_major_formatter("{x:,.10g}")
    figure.supxlabel("Rows in a chunk")
    figure.supylabel("Latency (µs)")
    shared_legend(figure)


def draw_token_sweep(figure: Figure, results: Experiments, *, with_paper: bool) -> None:
    times, gains = panel_grid(figure, 2, height=3.0)
    tokens = [point.tokens for point in results.token_sweep]
    for strategy in ("pipeline", "tp"):
        times_us = [getattr(point, f"{strategy}_us") for point in results.token_sweep]
        times.plot(tokens, times_us, "o-", color=strategy_colour(strategy), label=strategy)
    times.set(yscale="log", ylabel="Latency (µs)")
    label_log_axis(times.yaxis)
    gains.plot(
        tokens, [100 * point.gain for point in results.token_sweep], "o-", color=strategy_colour("pipeline")
    )
    gains.axhline(0, color=INK, linewidth=0.8)
    gains.set_ylabel("The pipeline's latency is lower by (%)")
    if with_paper:
        gains.axhline(
            100 * published.PEAK_GAIN_ON_TP, color=INK, linestyle="--", label="the paper's peak gain"
        )
        gains.axvline(
            published.FADES_AT_TOKENS, color=INK, linestyle=":", label="where the paper's gain fades"
        )
    for axes in (times, gains):
        _label_sizes(axes, tokens)
        axes.set_xlabel("Tokens")
    shared_legend(figure)


def draw_hybrid(figure: Figure, results: Experiments) -> None:
    for axes, tokens in zip(panel_grid(figure, len(HYBRID_TOKENS), height=3.2), HYBRID_TOKENS, strict=True):
        for offset, strategy in ((-0.2, "tp"), (0.2, "hybrid")):
            runs = [run for run in results.sharded if (run.strategy, run.tokens) == (strategy, tokens)]
            places, colour = np.arange(len(runs)) + offset, strategy_colour(strategy)
            compute_us = [min(run.compute_us, run.latency_us) for run in runs]
            rest_us = np.array([run.latency_us for run in runs]) - compute_us
            axes.bar(places, compute_us, 0.37, color=colour, label=f"{strategy}: compute")
            axes.bar(
                places,
                rest_us,
                0.37,
                bottom=compute_us,
                color=tint(colour, 0.4),
                label=f"{strategy}: communication",
            )
            axes.set_xticks(range(len(runs)), [str(run.devices) for run in runs])
        axes.set_title(f"{tokens:,} tokens")
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.grid(axis="y")
    figure.supxlabel("Devices")
    figure.supylabel("Latency (µs)")
    shared_legend(figure)


def draw_steps(figure: Figure, steps: Sequence[SetupChange]) -> None:
    figure.set_size_inches(10, 1.0 + 0.4 * len(steps))
    axes = figure.subplots()
    rows, gains = range(len(steps)), [100 * step.gain for step in steps]
    axes.barh(rows, gains, 0.62, color=strategy_colour("pipeline"), label="predicted")
    replicated = 1 - published.REPLICATION_US["pipeline"] / published.REPLICATION_US["tp"]
    theirs = {rows[0]: 100 * published.GAINS["tp"][2], rows[-1]: 100 * replicated}
    axes.plot(list(theirs.values()), list(theirs), **_PUBLISHED, label="published")
    for row, gain in enumerate(gains):
        right = max(gain, theirs.get(row, 0.0), 0.0)
        text = f"{gain:z.1f} predicted\n{theirs[row]:z.1f} published" if row in theirs else f"{gain:z.1f}"
        axes.annotate(text, (right, row), (8, 0), textcoords="offset points", va="center")
    axes.set_yticks(rows, [step.change for step in steps])
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.set(xlabel="The pipeline's latency is lower than TP's by (%)", ylim=(len(steps) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.25)
    axes.grid(axis="x")
    shared_legend(figure)


def _label_sizes(axes: Axes, sizes: Sequence[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(sizes, [f"{size // 1024}k" if size >= 1024 else str(size) for size in sizes])
    axes.set_xticks([], minor=True)
    axes.grid()
