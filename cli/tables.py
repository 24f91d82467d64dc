"""Prints a case table again, with a time for each row."""

import io
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import msgspec
import typer

from ctaflow.cli.exit_status import BAD_INPUT, FAILED
from ctaflow.cli.output import print_notes
from ctaflow.reports.batch import RowTimes
from ctaflow.reports.words import printable
from ctaflow.sim.inputs.cases import CaseTable
from ctaflow.sim.inputs.tables import csv_line, lines_text


def print_table(table: CaseTable, column: str, times: RowTimes, *, json: bool) -> None:
    """Each row goes out as it ends, so that Ctrl-C loses none. One that failed keeps an empty cell."""
    columns = list(dict.fromkeys((*table.columns, column)))
    rows, status = [], 0
    lines_by_note: dict[str, list[int]] = defaultdict(list)
    if not json:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # it is a file, whatever the locale
        _print_record(columns)
    with closing(times):
        for row, time in zip(table.rows, times, strict=True):
            cells = {**row.cells, column: time.time_us}
            if json:
                rows.append(cells)
            else:
                _print_record([cells[name] for name in columns])
            if time.time_us is None:
                status = max(status, FAILED if time.wrong else BAD_INPUT)
                print_notes(f"ctaflow: {row.where}: {note}" for note in time.notes)
                continue
            for note in (*row.case.system.notes, *row.case.workload.notes, *time.notes):
                lines_by_note[note].append(row.line)
    notes = [*table.notes, *_with_lines(lines_by_note, len(table.rows))]
    if json:
        print(msgspec.json.format(msgspec.json.encode({"rows": rows, "notes": notes})).decode())
    else:
        print_notes(notes)
    raise typer.Exit(status)


def _print_record(cells: Sequence[object]) -> None:
    line = csv_line(cells)
    print(printable(line) if sys.stdout.isatty() else line, end="", flush=True)


def _with_lines(lines_by_note: Mapping[str, list[int]], rows: int) -> Iterator[str]:
    for note, lines in lines_by_note.items():
        yield f"{'Every row' if len(lines) == rows else lines_text(lines).capitalize()}: {note}"
