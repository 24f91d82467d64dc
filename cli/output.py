"""Where a command's result goes: the terminal, JSON, a page and figures."""

import io
import shlex
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import typer

from ctaflow.cli.options import Text, option, refuse, switch
from ctaflow.cli.progress import showing_progress
from ctaflow.reports.report import FIGURE_FORMATS, Report
from ctaflow.reports.words import printable
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.collisions import Destination, writing
from ctaflow.sim.inputs.files import as_path, check_writable

JsonOption = Annotated[bool, switch("--json", "Print one JSON object and nothing else.", "Output")]
RawOption = Annotated[Text, option("FOLDER", "Where measured rows are kept, and resumed from.", "Output")]
TraceOption = Annotated[Text, option("FILE", "Write a Chrome trace, which Perfetto opens.", "Output")]


@dataclass(frozen=True)
class Outputs:
    """The options for a command's output.

    The paths are checked as soon as the options are parsed, so that no long job ends with nowhere to write.
    """

    context: typer.Context
    json: JsonOption = False
    report: Annotated[Text, option("FILE.html", "Write a self-contained page.", "Output")] = None
    figures: Annotated[Text, option("FOLDER", "Write each figure to a file.", "Output")] = None
    figure_format: Annotated[Text, option("NAME", "png (the default), svg or pdf.", "Output")] = None

    def __post_init__(self) -> None:
        self.reserve("--report", self.report)
        if self.figures is None:
            refuse("needs --figures", figure_format=self.figure_format)
        else:
            folder = as_path(self.figures)
            self.context.with_resource(writing(Destination("--figures", folder, f".{self._format}")))
            check_writable(folder / f"figure.{self._format}")

    def reserve(self, option: str, path: Text) -> None:
        """Claims `path` for an option, so that it is refused as an input or as another output.

        Call this before any input is read.
        """
        if path is not None:
            self.context.with_resource(writing(Destination(option, as_path(path))))
            check_writable(path)

    @property
    def _format(self) -> str:
        return values.choice("figure format", self.figure_format or "png", FIGURE_FORMATS)

    @property
    def draws(self) -> bool:
        """Whether figures are wanted, and with them the traces that timelines need."""
        return self.report is not None or self.figures is not None

    def deliver(self, report: Report) -> None:
        # The files are written even if printing fails, as it does on a closed pipe or a full disk.
        """Prints the report, and writes the page and the figures that were asked for."""
        try:
            print_report(report, json=self.json)
        finally:
            if self.draws:
                self._draw(report)

    def _draw(self, report: Report) -> None:
        with (
            warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught,
            showing_progress("Drawing"),
        ):
            if self.report is not None:
                report.write_html(self.report, command=shlex.join(["ctaflow", *self.context.obj]))
                self.wrote(self.report)
            if self.figures is not None:
                for path in report.write_figures(self.figures, format=self._format):
                    self.wrote(path)
        print_notes(dict.fromkeys(str(warning.message) for warning in caught))

    def wrote(self, path: object) -> None:
        if not self.json:
            print_notes([f"Wrote {path}"])


def print_in_utf8() -> None:
    """Switches standard output to UTF-8, which JSON and CSV use whatever the terminal's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")


def print_report(report: Report, *, json: bool) -> None:
    if json:
        print_in_utf8()
        print(report.to_json())
    else:
        report.print()


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(printable(note), file=sys.stderr)
