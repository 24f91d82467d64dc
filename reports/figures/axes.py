"""Ticks and grids of panels that several figures share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_LEGEND_LETTERS = 130
LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "alpha": 0.9, "pad": 1.3}
"""The white box behind a label that is written over a coloured area."""


def panel_grid(figure: Figure, count: int, *, height: float, columns: int = 3) -> list[Axes]:
    """Adds `count` panels, each `height` inches high, in rows of at most `columns`."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure.set_size_inches(10, 0.7 + rows * height)
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def label_log_axis(axis: Axis) -> None:
    """Labels a logarithmic axis with plain round numbers, not powers of ten. Call it after plotting."""
    low, high = sorted(axis.get_view_interval())
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks: Sequence[float] = ()
    for steps in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), [step / 2 for step in range(2, 20)]):
        ticks = [tick for power in decades for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) >= 3:
            break
    ticks = ticks if len(ticks) >= 2 else (low, high)
    axis.set_ticks(ticks, [f"{tick:,.0f}" if tick >= 100 else f"{tick:.3g}" for tick in ticks])
    axis.set_ticks([], minor=True)


def shared_legend(figure: Figure) -> None:
    """Adds one legend above all panels, with each label once."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    lines = math.ceil(sum(len(label) + 7 for label in entries) / _LEGEND_LETTERS)
    columns = math.ceil(len(entries) / lines)
    figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=columns)
