"""The folder of raw rows. A step's rows are written as it ends, so an interrupted command can resume."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import filelock

from ctaflow.runtime.results import Measurement
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.inputs.cells import cells_from_case
from ctaflow.sim.inputs.files import check_writable, write_atomically
from ctaflow.sim.inputs.tables import csv_text, read_table
from ctaflow.sim.inputs.values import FORMAT_VERSION

STEP = "x_step"
"""The column that names the step which measured a row."""
CASES = "cases"
"""The table of cases that were timed whole."""
_LOCK_WAIT_S = 60

Cells = Mapping[str, object]


def case_row(run: Measurement, source: str) -> Cells:
    """Returns a measurement as a row of a case table. A time that no fit may use gets a column of its own."""
    cells, time_us = cells_from_case(run.case), round(run.latency_us, 1)
    if reason := run.unfit_reason:
        return {**cells, "latency_us": "", "source": source, "x_took_us": time_us, "x_left_out": reason}
    return {**cells, "latency_us": time_us, "source": source}


def table_text(rows: Sequence[Cells]) -> str:
    """Returns rows as CSV, with the journal's own columns last."""
    names = dict.fromkeys(name for row in rows for name in row)
    return csv_text(sorted(names, key=lambda name: name in ("version", STEP)), rows)


class Journal:
    """Reads and extends the tables of raw rows in `folder`. It refuses a folder from another machine.

    `option` is the one with which the user names the folder.
    """

    def __init__(self, folder: Path, machine: Machine, option: str = "--raw") -> None:
        self.folder = folder
        self._steps: dict[str, set[object]] = {}
        check_writable(self._path(CASES))
        if not (earlier := self.rows("machine")):
            self.add("machine", "machine", [asdict(machine)])
            return
        for name, here in asdict(machine).items():
            if name != "date" and (there := earlier[0].get(name)) != str(here):
                raise InputError(
                    f"{folder} holds rows from a machine whose {name} is {there}, but here it is {here}. "
                    f"Name another folder with {option}, or delete that one"
                )

    def has(self, table: str, step: str) -> bool:
        if table not in self._steps:
            self._steps[table] = {row.get(STEP) for row in self.rows(table)}
        return step in self._steps[table]

    def add(self, table: str, step: str, rows: Iterable[Cells]) -> None:
        """Appends all of a step's rows or, on a failure, none. Rows that other processes added are kept."""
        if not (new := [{**row, "version": FORMAT_VERSION, STEP: step} for row in rows]):
            return
        with filelock.FileLock(self.folder / ".lock", timeout=_LOCK_WAIT_S):
            kept = [*self.rows(table), *new]
            write_atomically(self._path(table), table_text(kept))
        self._steps[table] = {row.get(STEP) for row in kept}

    def rows(self, table: str) -> list[Cells]:
        """Returns a table's rows, whose cells are text. A table that was never written has none."""
        path = self._path(table)
        return [row.cells for row in read_table(path, [STEP]).rows] if path.exists() else []

    def _path(self, table: str) -> Path:
        return self.folder / f"{table}.csv"
