"""A sweep as a map of the fastest strategy."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ctaflow.reports.figures.axes import panel_grid, shared_legend
from ctaflow.reports.figures.sweep_layout import Facets, panel_columns, panel_title, tick_label, ticked
from ctaflow.reports.palette import FAINT, INK, rgb, strategy_colour, tint
from ctaflow.reports.studies.findings import Contest
from ctaflow.reports.studies.study import VARIANT

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_winners(figure: Figure, facets: Facets) -> None:
    """Draws a grid with a cell for each place of the study, in the colour of its fastest strategy."""
    panels, along, across = facets.panels(), facets.along, facets.across
    rows = [{across: level} for level in across.levels] if across else [{}]
    columns = min(panel_columns(panels), 2)
    grid = panel_grid(figure, len(panels), height=0.65 + min(0.42 * len(rows), 4.6), columns=columns)
    for axes, panel in zip(grid, panels, strict=True):
        cells = [facets.line({**panel, **row}) for row in rows]
        _draw_cells(axes, cells, cells_across=len(along.levels) * min(len(panels), columns))
        shown = ticked(len(along.levels))
        axes.set_xticks(shown, [tick_label(along, index) for index in shown])
        shown = ticked(len(rows)) if across else range(0)
        axes.set_yticks(shown, [tick_label(across, index) for index in shown] if across else [])
        axes.set_title(panel_title(panel))
    winners = {contest.winner for contest in facets.results.values()}
    for strategy in filter(winners.__contains__, facets.study.strategies):
        grid[0].fill_between([], [], color=strategy_colour(strategy), label=strategy)
    grid[0].fill_between([], [], color=FAINT, label="pale: in doubt. %: time saved on the runner-up")
    figure.supxlabel(along.title)
    if across and across.name != VARIANT:
        figure.supylabel(textwrap.fill(across.title, 30))
    shared_legend(figure)


def _draw_cells(axes: Axes, cells: Sequence[Sequence[Contest | None]], *, cells_across: int) -> None:
    """Draws one panel's cells. The more `cells_across` the whole figure, the less text each one gets."""
    labelled = cells_across <= 24 and len(cells) <= 11
    pixels = np.full((len(cells), len(cells[0]), 3), 255, np.uint8)
    for row, line in enumerate(cells):
        for column, contest in enumerate(line):
            if contest is None:
                continue
            colour = tint(strategy_colour(contest.winner), 0.35 if contest.doubt else 1.0)
            pixels[row, column] = rgb(colour)
            if labelled and contest.lead is not None:
                ink = INK if sum(rgb(colour)) > 400 else "white"
                text = f"{contest.lead:.0%}"
                if cells_across <= 10:
                    text = f"{contest.winner}\n{text} {contest.doubt}".strip()
                axes.text(column, row, text, ha="center", va="center", color=ink, size=8)
    axes.imshow(pixels, origin="lower", aspect="auto", interpolation="none")
    if labelled:
        axes.set_xticks(np.arange(pixels.shape[1]) + 0.5, minor=True)
        axes.set_yticks(np.arange(pixels.shape[0]) + 0.5, minor=True)
        axes.grid(which="minor", color="white", linewidth=1.5)
        axes.set_axisbelow(False)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)
