"""The command `validate`, which compares predictions with measurements."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from ctaflow.calibrate.checking import check_rows
from ctaflow.calibrate.groups import report_groups
from ctaflow.calibrate.measurements import SHIPPED, MeasuredCase, measured_cases, read_parts, read_shipped
from ctaflow.calibrate.overlay import overlay
from ctaflow.calibrate.pairs import check_pairs
from ctaflow.calibrate.results import CheckedRow, Progress, Validation, no_progress
from ctaflow.calibrate.trace_tables import load_trace
from ctaflow.calibrate.wiring import on_system
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError, check_choice
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.files import PathLike, as_path
from ctaflow.sim.inputs.tables import notes_with_lines
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.planner.prediction import unused_settings, unused_timing
from ctaflow.sim.planner.results import Engine


def validate(
    cases: PathLike | None = None,
    *,
    system: System | None = None,
    engine: Engine = "des",
    live: bool = False,
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> Validation:
    """Compares predictions with a case table's `latency_us`, by default with the shipped measurements.

    With `live`, the cases are measured on this machine instead, by default a sample of a calibration's.
    `system` replaces that of every row, and of the shipped rows it selects those of its GPU.
    The result has `passed` if no group's mean error is past `tolerance`: by default 10%, or the group's
    target where that is more.
    """
    check_choice("engine", engine, get_args(Engine))
    if tolerance is not None and not 0 < tolerance < float("inf"):
        raise InputError(f"tolerance must be a share above zero, such as 0.05, not {tolerance!r}")
    progress = progress or no_progress
    notes: list[str] = []
    traced = None
    if live:
        from ctaflow.calibrate.bench.live import measure_live

        origin, rows, traced = measure_live(cases, system, notes, progress)
    elif cases is None:
        origin, rows, traced = "the shipped measurements", _shipped_rows(system), _shipped_trace(system)
    else:
        origin, rows = str(cases), _table_rows(cases, system, notes)
    checked = tuple(check_rows(rows, engine, progress))
    if cases is not None and not live:
        notes += notes_with_lines(_row_notes(rows, checked), len(rows))
    return Validation(
        engine=engine,
        origin=origin,
        rows=checked,
        groups=tuple(report_groups(checked, tolerance)),
        pairs=tuple(check_pairs(checked, engine)),
        overlay=overlay(*traced) if traced else None,
        notes=tuple(notes),
    )


def _row_notes(rows: Sequence[MeasuredCase], checked: Sequence[CheckedRow]) -> Iterator[tuple[int, str]]:
    """Yields a line number of the user's table with each note on that row's workload or unused settings.

    Rows that time only a part of a case are skipped.
    """
    for row, result in zip(rows, checked, strict=True):
        if not row.part:
            notes = (
                *unused_settings(row.case, result.case),
                *unused_timing(row.case),
                *row.case.workload.notes,
            )
            yield from ((row.line, note) for note in notes)


def _shipped_rows(system: System | None) -> list[MeasuredCase]:
    shipped = read_shipped()
    if system is None:
        return shipped.cases
    if not (rows := shipped.on(system.gpu.model).cases):
        raise InputError(
            f"no shipped row was measured on the {system.gpu.model} of {system.name}. "
            "Give a case table with --cases, or use --measure on that machine"
        )
    return on_system(system, rows)


def _shipped_trace(system: System | None) -> tuple[Case, Trace] | None:
    for path in sorted(SHIPPED.glob("*/trace"), reverse=True):
        case, trace = load_trace(path)
        if system is None:
            return case, trace
        if system.gpu.model == case.system.gpu.model:
            return replace(case, system=system), trace
    return None


def _table_rows(path: PathLike, system: System | None, notes: list[str]) -> list[MeasuredCase]:
    if parts := read_parts(as_path(path), system.profile if system else None):
        return on_system(system, parts) if system else parts
    table = read_cases(path, system=system)
    notes += table.notes
    if not (rows := measured_cases(table.rows, notes)):
        raise InputError(
            f"no row of {path} has a latency_us to compare with. `ctaflow run --cases` measures them"
        )
    return rows
