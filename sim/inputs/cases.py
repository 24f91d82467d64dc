"""The case table: one CSV format for measurements, batch prediction and validation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs import typed, values
from ctaflow.sim.inputs.cells import case_from_cells, cell_text, parse_cells
from ctaflow.sim.inputs.columns import CASE_COLUMNS, NUMERIC_COLUMNS, RESULT_COLUMNS, is_blank
from ctaflow.sim.inputs.files import PathLike, as_path, exists, located
from ctaflow.sim.inputs.profiles import DEFAULT_PRESET, PRESETS
from ctaflow.sim.inputs.tables import OWN_PREFIX, Table, lines_text, misnamed_column, read_table

_KNOWN_COLUMNS = (*CASE_COLUMNS, *RESULT_COLUMNS, "version")
_OTHER_NAMES = {
    "devices": ("gpus", "numgpus", "ngpus", "numdevices"),
    "tokens": ("numtokens", "ntokens", "seqlen"),
    "dims": ("dimensions", "widths"),
    "activation": ("act",),
    "chunk_rows": ("chunk", "chunksize"),
    "groups": ("group",),
    "system": ("preset", "profile"),
}
"""What people call a column when they don't remember its name."""


@dataclass(frozen=True)
class CaseRow:
    case: Case
    cells: Mapping[str, str]
    """Every column of the table, as it will be printed."""
    path: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def latency_us(self) -> float | None:
        """The measurement: `latency_us`, or else the `measured_us` that `run` prints. Read only on demand."""
        for name in ("latency_us", "measured_us"):
            if not is_blank(cell := self.cells.get(name)):
                with self.located():
                    if (latency_us := values.number(name, cell, unit="us")) <= 0:
                        raise InputError(f"{name} must be a positive time, not {cell}")
                    return latency_us
        return None

    @property
    def source(self) -> str:
        return self.cells.get("source", "")

    def located(self) -> AbstractContextManager[None]:
        """Names this row in any InputError raised inside."""
        return located(self.where)


@dataclass(frozen=True)
class CaseTable:
    columns: tuple[str, ...]
    rows: tuple[CaseRow, ...]
    notes: tuple[str, ...] = ()


def read_cases(
    path: PathLike, defaults: Mapping[str, object] | None = None, *, system: System | None = None
) -> CaseTable:
    """Reads a case table. `defaults`, named as for `case_from_cells`, fill its missing and empty cells.

    `system`, if given, replaces that of every row.
    """
    options = parse_cells(defaults or {})
    table = read_table(path, _KNOWN_COLUMNS, numeric=(*NUMERIC_COLUMNS, *typed.parameters()))
    with located(table.path):
        _refuse_other_names(table)
        used = _case_columns(table.columns)
        if not table.rows:
            raise InputError("the table has a header but no rows")
    rows = []
    cases: dict[tuple[str, ...], Case] = {}
    for row in table.rows:
        with located(f"{table.path}, line {row.line}"):
            if not is_blank(row.cells.get("version")):
                values.check_version(row.cells["version"])
            cells = _with_defaults(row.cells, options)
            if (key := tuple(cells.get(name, "") for name in (*used, *options))) not in cases:
                read = {name: cells[name] for name in (*used, *options)}
                cases[key] = case_from_cells(_resolved(read, Path(table.path).parent), system=system)
        rows.append(CaseRow(cases[key], cells, table.path, row.line))
    notes = list(_notes(table, used))
    if system is None and (lines := [row.line for row in rows if is_blank(row.cells.get("system"))]):
        notes.append(f"No system is named on {lines_text(lines)}, so it is {DEFAULT_PRESET}. See --system.")
    return CaseTable(tuple(dict.fromkeys((*table.columns, *options))), tuple(rows), tuple(notes))


def _case_columns(names: Sequence[str]) -> list[str]:
    """Those that describe the case: the known ones, and parameters such as `gpu.sms`."""
    sections = tuple({key.partition(".")[0] + "." for key in typed.parameters()})
    used = [name for name in names if name in CASE_COLUMNS or values.tidy(name).startswith(sections)]
    for name in used:
        if name not in CASE_COLUMNS:
            typed.find_parameter(name)
    if not used:
        raise InputError(f"no column describes a case. Give some of: {', '.join(CASE_COLUMNS)}")
    return used


def _refuse_other_names(table: Table) -> None:
    """Refuses a column under another name of a missing one, if its first cell would suit that one."""
    for name in table.columns:
        meant = next((meant for meant, others in _OTHER_NAMES.items() if values.fold(name) in others), None)
        if meant is None or meant in table.columns:
            continue
        try:
            CASE_COLUMNS[meant](meant, next((row.cells[name] for row in table.rows if row.cells[name]), ""))
        except InputError:
            continue
        raise misnamed_column(name, meant)


def _with_defaults(cells: dict[str, str], options: Mapping[str, object]) -> dict[str, str]:
    """The row with options in its gaps, so that the printed table stands without them."""
    if not options:
        return cells
    filled = dict.fromkeys(options, "") | cells
    has_model, has_dims = (not is_blank(cells.get(name)) for name in ("model", "dims"))
    unwanted = ("model",) if has_dims else ("dims", "activation") if has_model else ()
    for name, value in options.items():
        if is_blank(filled[name]) and name not in unwanted:
            filled[name] = cell_text(name, value)
    if "set" in options and not is_blank(cells.get("set")):
        merged = values.assignments("set", options["set"]) | values.assignments("set", cells["set"])
        filled["set"] = cell_text("set", merged)
    return filled


def _resolved(cells: dict[str, str], folder: Path) -> dict[str, str]:
    """With paths taken from the table's folder, if they are found there. Beside dims, a model is a label."""
    if not is_blank(cells.get("dims")):
        cells.pop("model", None)
    for name in ("system", "model"):
        if (cell := cells.get(name)) and cell not in PRESETS and not is_blank(cell):
            beside = folder / as_path(cell)
            cells[name] = str(beside) if exists(beside) else cell
    return cells


def _notes(table: Table, used: Sequence[str]) -> Iterator[str]:
    known = (*used, *_KNOWN_COLUMNS)
    if extra := [name for name in table.columns if name not in known and not name.startswith(OWN_PREFIX)]:
        yield f"These columns are kept but not read: {', '.join(extra)}."
    if not all(is_blank(row.cells.get("model")) or is_blank(row.cells.get("dims")) for row in table.rows):
        yield "Where a row has dims, its model is only a label."
    if lines := table.short_lines:
        yield f"Rows with fewer cells than the header take defaults for the rest: {lines_text(lines)}."
