"""A Report: one result, ready for a terminal, a program, a web page or a slide."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from rich.console import Console

from ctaflow.reports.blocks import Chart, Section
from ctaflow.reports.terminal import print_sections
from ctaflow.sim.errors import check_choice
from ctaflow.sim.inputs.files import PathLike, as_path, write_atomically

FIGURE_FORMATS = ("png", "svg", "pdf")


@dataclass(frozen=True, eq=False)
class Report:
    """A result as sections of text, tables and charts, and as data.

    Jinja2 and Matplotlib are slow to import, so they are imported in the methods that need them.
    """

    title: str
    sections: Sequence[Section] = field(repr=False)
    data: Mapping[str, object] = field(repr=False)
    """The result as plain data, which `to_json` writes."""

    @property
    def charts(self) -> list[Chart]:
        """The report's figures, which have not been drawn yet."""
        return [block for section in self.sections for block in section.blocks if isinstance(block, Chart)]

    def print(self, console: Console | None = None) -> None:
        """Prints the report without its figures, on `console` or else on standard output."""
        print_sections(console or Console(), self.title, self.sections)

    def to_json(self) -> str:
        """Returns the report's data as strict JSON, in which NaN and infinities become null."""
        return json_text(self.data)

    def write_html(self, path: PathLike, *, command: str = "") -> None:
        """Writes the report as one page that needs no other file, with `command` in its footer."""
        from ctaflow.reports.page import render_page

        write_atomically(path, render_page(self.title, self.sections, command))

    def write_figures(self, folder: PathLike, *, format: str = "png") -> list[Path]:
        """Writes each figure to a file of its own in `folder`, and returns the files."""
        from ctaflow.reports.figures.canvas import render_chart

        check_choice("figure format", format, FIGURE_FORMATS)
        paths = {as_path(folder) / f"{chart.name}.{format}": chart for chart in self.charts}
        for path, chart in paths.items():
            write_atomically(path, render_chart(chart, format))
        return list(paths)

    def _repr_html_(self) -> str:
        from ctaflow.reports.page import render_fragment

        return render_fragment(self.title, self.sections)


def json_text(data: object) -> str:
    try:
        encoded = msgspec.json.encode(data, enc_hook=_builtin)
    except UnicodeEncodeError:  # A file's name can hold bytes that aren't text, which become "?".
        text = json.dumps(msgspec.to_builtins(data, enc_hook=_builtin), ensure_ascii=False)
        encoded = msgspec.json.encode(json.loads(text.encode(errors="replace")))
    return msgspec.json.format(encoded).decode()


def _builtin(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Path):
        return str(value)
    raise NotImplementedError(f"{type(value).__name__} has no JSON form")
