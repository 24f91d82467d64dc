"""Gives a chart a figure in the house style, and turns the drawing into a file's bytes."""

import io
import textwrap
import warnings
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from ctaflow.reports.blocks import Chart, Heading
from ctaflow.reports.palette import FAINT, INK, MUTED
from ctaflow.reports.words import printable

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A name with dollar signs in it must not be read as a formula.
    "text.color": INK,
    "font.size": 9.5,
    "figure.figsize": (10.0, 4.0),
    "figure.constrained_layout.use": True,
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
    "figure.dpi": 160,
    "svg.hashsalt": "ctaflow",  # With fixed ids and no date, the same result gives the same bytes.
}
_MARGIN_INCHES = 0.07
_LETTER_WIDTHS = {"normal": 0.57, "bold": 0.63}
"""The mean width of a letter for each weight of the font, as a share of the font's size."""
_BOXES = "A box is a character that the font lacks."
_NO_DATE = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def render_chart(chart: Chart, format: str) -> bytes:
    """Returns the bytes of a `png`, `svg` or `pdf` file, without a screen or any of pyplot's state.

    A label that the font can't draw gets a note in the figure, and a warning.
    """
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Matplotlib's own warning doesn't name the label, so this function gives its own.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        figure = Figure()
        chart.draw(figure)
        bounds = _draw_heading(figure, chart.heading)
        for text in figure.findobj(Text):
            text.set_text(printable(text.get_text()))
        undrawn = [" ".join(text.get_text().split()) for text in figure.findobj(Text) if _lacks_glyphs(text)]
        if undrawn:
            figure.text(0.005, 0.008, _BOXES, va="bottom", size=8, color=MUTED)
        _pin_legends(figure)
        file = io.BytesIO()
        figure.savefig(file, format=format, metadata=_NO_DATE[format], bbox_inches=bounds)
    for label in dict.fromkeys(undrawn):
        warnings.warn(
            f"The figures' font can't draw all of \"{label}\", so they show boxes there.", stacklevel=2
        )
    return file.getvalue()


def _draw_heading(figure: Figure, heading: Heading) -> Bbox:
    """Writes the heading above the figure's top edge, clear of any legend, and returns the bounds of both."""
    width, top = figure.get_size_inches()
    top += _MARGIN_INCHES
    texts = ((heading.origin, 9.5, "normal", MUTED), (heading.subject, 9.5, "normal", INK))
    for text, size, weight, colour in (*texts, (heading.title, 12.5, "bold", INK)):
        letters = int(width * 72 / size / _LETTER_WIDTHS[weight])
        lines = [line for part in text.splitlines() for line in textwrap.wrap(part, letters)]
        for line in reversed(lines):
            style: dict[str, Any] = {"size": size, "weight": weight, "color": colour, "va": "bottom"}
            figure.text(_MARGIN_INCHES, top, line, transform=figure.dpi_scale_trans, **style)
            top += 1.4 * size / 72
    return Bbox.from_extents(0, 0, width, top + _MARGIN_INCHES)


def _pin_legends(figure: Figure) -> None:
    """Lays the figure out, and fixes its legends in place. They would otherwise rise into the heading."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, 0, 1, 1), transform=figure.transFigure)


def _lacks_glyphs(text: Text) -> bool:
    font = get_font(findfont(text.get_fontproperties()))
    return any(not font.get_char_index(ord(letter)) for letter in text.get_text().replace("\n", ""))
