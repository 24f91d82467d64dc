"""The folder of raw rows. A step's rows are written as it ends, so an interrupted calibration resumes."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.inputs.files import write_atomically
from ctaflow.sim.inputs.tables import csv_text, read_table
from ctaflow.sim.inputs.values import FORMAT_VERSION

STEP = "x_step"
"""The column that names the step which measured a row."""

Cells = Mapping[str, object]


class Journal:
    """The tables in `folder`. One that holds another machine's rows is refused."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        self.folder = folder
        self._tables: dict[str, list[Cells]] = {}
        if not (earlier := self._rows("machine")):
            self.add("machine", "machine", [asdict(machine)])
            return
        for name, here in asdict(machine).items():
            if name != "date" and (there := earlier[0].get(name)) != str(here):
                raise InputError(
                    f"{folder} holds rows from a machine whose {name} is {there}, but here it is {here}. "
                    "Name another folder with --raw, or delete that one"
                )

    def has(self, table: str, step: str) -> bool:
        return any(row.get(STEP) == step for row in self._rows(table))

    def add(self, table: str, step: str, rows: Iterable[Cells]) -> None:
        """All of a step's rows, or after a failure none."""
        kept = [*self._rows(table), *({**row, "version": FORMAT_VERSION, STEP: step} for row in rows)]
        columns = sorted(
            {name: None for row in kept for name in row}, key=lambda name: name in ("version", STEP)
        )
        if kept:
            write_atomically(self._path(table), csv_text(columns, kept))
        self._tables[table] = kept

    def _rows(self, table: str) -> list[Cells]:
        if table not in self._tables:
            path = self._path(table)
            self._tables[table] = (
                [row.cells for row in read_table(path, [STEP]).rows] if path.exists() else []
            )
        return self._tables[table]

    def _path(self, table: str) -> Path:
        return self.folder / f"{table}.csv"
