"""Gives a chart a figure in the house style, and turns the drawing into a file's bytes."""

import io
import warnings
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.text import Text

from ctaflow.reports.blocks import Chart
from ctaflow.reports.palette import FAINT, INK, MUTED
from ctaflow.reports.words import printable

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a name with dollar signs in it is no formula
    "text.color": INK,
    "font.size": 9.5,
    "figure.figsize": (10.0, 4.0),
    "figure.constrained_layout.use": True,
    "figure.titlesize": 11,
    "figure.labelsize": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "savefig.dpi": 160,
    "svg.hashsalt": "ctaflow",  # with no date either, the same result gives the same bytes
}
_BOXES = "A box is a character that the font lacks."
_NO_DATE = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def render_chart(chart: Chart, format: str) -> bytes:
    """The chart as a `png`, `svg` or `pdf` file. It needs no screen, and leaves pyplot's state alone.

    A label that the font can't draw gets a note in the figure, and a warning.
    """
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")  # it doesn't say in which label
        figure = Figure()
        chart.draw(figure)
        for text in figure.findobj(Text):
            text.set_text(printable(text.get_text()))
        undrawn = [" ".join(text.get_text().split()) for text in figure.findobj(Text) if _lacks_glyphs(text)]
        if undrawn:
            figure.text(0.005, 0.008, _BOXES, va="bottom", size=8, color=MUTED)
        figure.text(0.995, 0.008, chart.origin, ha="right", va="bottom", size=8, color=MUTED)
        file = io.BytesIO()
        figure.savefig(file, format=format, metadata=_NO_DATE[format])
    for label in dict.fromkeys(undrawn):
        warnings.warn(
            f"The figures' font can't draw all of \"{label}\", so they show boxes there.", stacklevel=2
        )
    return file.getvalue()


def _lacks_glyphs(text: Text) -> bool:
    font = get_font(findfont(text.get_fontproperties()))
    return any(not font.get_char_index(ord(letter)) for letter in text.get_text().replace("\n", ""))
