"""A lab's folder: the raw rows of a calibration, and under `log/` the checks and every attempt at a step."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ctaflow.calibrate.bench.journal import CASES, STEP, Cells, Journal, table_text
from ctaflow.calibrate.bench.steps import SPREAD, TRACE_FOLDER, Benchmark
from ctaflow.calibrate.lab.checks import CORRECTNESS, HEALTH, Survey
from ctaflow.calibrate.lab.privacy import anonymous
from ctaflow.calibrate.lab.results import (
    Attempt,
    HealthCheck,
    LabResults,
    StageTally,
    StrategyCheck,
    TimedCase,
)
from ctaflow.calibrate.results import Calibration
from ctaflow.sim.errors import InputError

PREDICTED = "x_predicted_us"
"""The column that holds the preset's prediction of a case."""
_ATTEMPTS = "log/attempts"
_FREE_TEXT = ("subject", "detail")

_Record = TypeVar("_Record")


class LabFolder:
    """Keeps the results of `steps`. Rows that other commands put into the folder stay, and are never sent."""

    def __init__(self, folder: Path, found: Survey, steps: Sequence[Benchmark]) -> None:
        self._journal = Journal(folder, found.machine, "--output")
        self._folder, self._found, self._steps = folder, found, steps

    def pending(self) -> list[Benchmark]:
        return [step for step in self._steps if not self._journal.has(step.table, step.name)]

    def lost(self) -> set[str]:
        """Returns the names of the steps that an earlier attempt lost through a fault of their own."""
        return {name for name, attempt in self._attempts() if attempt.outcome not in ("done", "out of time")}

    def add(self, step: Benchmark, attempt: Attempt, rows: Sequence[Cells]) -> None:
        self._journal.add(step.table, step.name, map(self._anonymous, rows))
        self._journal.add(_ATTEMPTS, step.name, [self._anonymous(asdict(attempt))])

    def raw_rows(self) -> dict[str, list[Cells]]:
        """Returns the tables that a fit reads."""
        tables = dict.fromkeys(step.table for step in self._steps if "/" not in step.table)
        return {"machine": self._journal.rows("machine"), **{table: self._own(table) for table in tables}}

    def files(self) -> dict[str, bytes]:
        """Returns the tables that go into the archive, by their names there."""
        logs = dict.fromkeys((_ATTEMPTS, *(step.table for step in self._steps if "/" in step.table)))
        tables = self.raw_rows() | {table: self._own(table) for table in logs}
        files = {f"{table}.csv": table_text(rows).encode() for table, rows in tables.items() if rows}
        if any(name.startswith(TRACE_FOLDER) for name in files):
            traces = (f"{TRACE_FOLDER}/{name}" for name in ("case.csv", "tiles.csv"))
            files |= {name: path.read_bytes() for name in traces if (path := self._folder / name).exists()}
        return files

    def results(self, calibration: Calibration | None, notes: Sequence[str]) -> LabResults:
        attempts, undone = self._attempts(), {step.name for step in self.pending()}
        outcomes = {name: attempt.outcome for name, attempt in attempts}
        return LabResults(
            machine=self._found.machine,
            system=self._found.system,
            gpus=self._found.linked,
            health=tuple(self._typed(row, HealthCheck, HEALTH) for row in self._own(HEALTH)),
            checks=tuple(
                StrategyCheck(
                    case=step.case, outcome=outcomes.get(step.name) if step.name in undone else "done"
                )
                for step in self._steps
                if step.case and step.table == CORRECTNESS
            ),
            times=tuple(self._times()),
            stages={
                stage: StageTally(
                    steps=sum(step.stage == stage for step in self._steps),
                    done=sum(step.stage == stage and step.name not in undone for step in self._steps),
                    seconds=sum(attempt.seconds for _, attempt in attempts if attempt.stage == stage),
                )
                for stage in dict.fromkeys(step.stage for step in self._steps)
            },
            setbacks=tuple(each for _, each in attempts if each.outcome not in ("done", "out of time")),
            calibration=calibration,
            notes=tuple(anonymous(note, self._folder) for note in notes),
        )

    def _times(self) -> list[TimedCase]:
        rows: dict[object, Any] = {row[STEP]: row for row in self._own(CASES)}
        return [
            TimedCase(
                case=step.case,
                stage=step.stage,
                measured_us=float(row["latency_us"]),
                spread=float(row.get(SPREAD) or 0),
                predicted_us=float(row[PREDICTED]) if row.get(PREDICTED) else None,
            )
            for step in self._steps
            if step.case and step.table == CASES and (row := rows.get(step.name))
        ]

    def _attempts(self) -> list[tuple[str, Attempt]]:
        return [(str(row[STEP]), self._typed(row, Attempt, _ATTEMPTS)) for row in self._own(_ATTEMPTS)]

    def _own(self, table: str) -> list[Cells]:
        """Returns the rows of this lab's steps, without the columns that only other rows fill."""
        names = {step.name for step in self._steps}
        rows = [row for row in self._journal.rows(table) if row.get(STEP) in names]
        used = {column for row in rows for column, cell in row.items() if cell != ""}
        return [{column: cell for column, cell in row.items() if column in used} for row in rows]

    def _typed(self, row: Cells, kind: type[_Record], table: str) -> _Record:
        try:
            return msgspec.convert(row, kind, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{self._folder / table}.csv is damaged ({error}). Delete that file") from None

    def _anonymous(self, row: Cells) -> Cells:
        return {
            **row,
            **{name: anonymous(str(row[name]), self._folder) for name in _FREE_TEXT if name in row},
        }
