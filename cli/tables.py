"""Prints a case table again, with a time for each row."""

import sys
from collections.abc import Sequence
from contextlib import closing

import typer

from ctaflow.cli.exit_status import BAD_INPUT, FAILED
from ctaflow.cli.output import print_in_utf8, print_notes
from ctaflow.cli.progress import showing_progress
from ctaflow.reports.batch import RowTimes
from ctaflow.reports.report import json_text
from ctaflow.reports.views.case import scope_hint
from ctaflow.reports.words import printable
from ctaflow.sim.inputs.cases import CaseTable
from ctaflow.sim.inputs.tables import csv_line, notes_with_lines


def print_table(table: CaseTable, column: str, times: RowTimes, *, json: bool) -> None:
    """Prints each row as soon as it has its time, so that Ctrl-C loses none. A failed row gets no time."""
    columns = list(dict.fromkeys((*table.columns, column)))
    rows, status = [], 0
    row_notes: list[tuple[int, str]] = []
    print_in_utf8()
    if not json:
        _print_record(columns)
    # Rows that go to the terminal would break up a bar.
    with closing(times), showing_progress("Rows", bar=json or not sys.stdout.isatty()) as progress:
        progress("Rows", 0, len(table.rows))
        for done, (row, time) in enumerate(zip(table.rows, times, strict=True), 1):
            progress("Rows", done, len(table.rows))
            cells = {**row.cells, column: time.time_us}
            if json:
                rows.append(cells)
            else:
                _print_record([cells[name] for name in columns])
            if time.time_us is None:
                status = max(status, FAILED if time.wrong else BAD_INPUT)
                print_notes(f"ctaflow: {row.where}: {note}" for note in time.notes)
                continue
            hint = filter(None, [scope_hint(row.case.workload)])
            for note in (*row.case.system.notes, *row.case.workload.notes, *hint, *time.notes):
                row_notes.append((row.line, note))
    notes = [*table.notes, *notes_with_lines(row_notes, len(table.rows))]
    if json:
        print(json_text({"rows": rows, "notes": notes}))
    else:
        print_notes(notes)
    raise typer.Exit(status)


def _print_record(cells: Sequence[object]) -> None:
    line = csv_line(cells)
    print(printable(line) if sys.stdout.isatty() else line, end="", flush=True)
