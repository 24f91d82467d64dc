"""Reads a case table, the one CSV format for measurements, batch prediction and validation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs import typed, values
from ctaflow.sim.inputs.aliases import ALIASES, DEGREES, aliased_columns, read_aliases
from ctaflow.sim.inputs.cells import case_from_cells, cell_text, parse_cells
from ctaflow.sim.inputs.columns import CASE_COLUMNS, NUMERIC_COLUMNS, RESULT_COLUMNS, is_blank
from ctaflow.sim.inputs.degrees import layout_cells
from ctaflow.sim.inputs.files import PathLike, as_path, exists, located
from ctaflow.sim.inputs.footers import footer_lines
from ctaflow.sim.inputs.profiles import DEFAULT_PRESET, PRESETS
from ctaflow.sim.inputs.tables import TextRow, TextTable, is_own, lines_text, notes_with_lines, read_table
from ctaflow.sim.inputs.unread_columns import check_unread, resemblances

_KNOWN_COLUMNS = (*CASE_COLUMNS, *RESULT_COLUMNS, "version")


@dataclass(frozen=True)
class CaseRow:
    """One row of a case table, with the Case that it describes."""

    case: Case
    cells: dict[str, str]
    """The row's cell in every column, with the command's options in its gaps, ready to be printed."""
    path: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def latency_us(self) -> float | None:
        """The measured time, from `latency_us` or else from the `measured_us` that `run` prints.

        It is parsed only here, so that a bad measurement doesn't stop a prediction.
        """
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
    numeric = (*NUMERIC_COLUMNS, *typed.readable_keys())
    table = read_table(path, _KNOWN_COLUMNS, numeric=numeric, aliases=ALIASES)
    options = parse_cells(defaults or {})
    with located(table.path):
        reader = _RowReader(table, options, system)
        if not table.rows:
            raise InputError("the table has a header but no rows")
    footers = footer_lines(table.rows, (*reader.used, *reader.aliased))
    left_out = set(footers)
    rows = tuple(reader.read(row) for row in table.rows if row.line not in left_out)
    notes = list(reader.column_notes())
    if footers:
        notes.append(f"Totals and footers are no cases, and are left out: {lines_text(footers)}.")
    if lines := [line for line in table.short_lines if line not in left_out]:
        notes.append(
            f"Rows with fewer cells than the header take defaults for the rest: {lines_text(lines)}."
        )
    notes += notes_with_lines(reader.row_notes, len(rows))
    if lines := reader.lines_without_system:
        notes.append(f"No system is named on {lines_text(lines)}, so it is {DEFAULT_PRESET}. See --system.")
    return CaseTable(tuple(dict.fromkeys((*table.columns, *options))), rows, tuple(notes))


class _RowReader:
    """Makes the Case of each row, and gathers notes on any cell that doesn't simply go into it."""

    def __init__(self, table: TextTable, options: Mapping[str, object], system: System | None) -> None:
        self._table, self._options, self._system = table, options, system
        self.used = _case_columns(table.columns)
        self.aliased = aliased_columns(table.columns)
        if not self.used and not self.aliased:
            raise InputError(f"no column describes a case. Give some of: {', '.join(CASE_COLUMNS)}")
        known = (*self.used, *_KNOWN_COLUMNS)
        self._foreign = [name for name in table.columns if name not in known and not is_own(name)]
        self._suspects = resemblances(self._foreign)
        self._aliases_read: set[str] = set()
        self._cases: dict[tuple[tuple[str, str], ...], Case] = {}
        self.row_notes: list[tuple[int, str]] = []
        self.lines_without_system: list[int] = []

    def read(self, row: TextRow) -> CaseRow:
        with located(f"{self._table.path}, line {row.line}"):
            if not is_blank(row.cells.get("version")):
                values.check_version(row.cells["version"])
            own = {name: row.cells[name] for name in self.used if not is_blank(row.cells[name])}
            _check_set_once(own)
            has_system = self._system is not None or "system" in self._options
            renamed, columns_read = read_aliases(row.cells, self.aliased, has_system=has_system)
            degrees = {name: int(renamed.pop(name)) for name in DEGREES if name in renamed}
            layout = layout_cells(degrees, own | renamed, self._options) if degrees else {}
            stated = own | renamed | layout
            filled = _from_options(stated, self._options)
            case = self._case(stated | filled)
            suspects = {name: like for name, like in self._suspects.items() if name not in columns_read}
            # A strategy that the degrees imply doesn't settle a column such as `dp_attn`.
            settled = (*own, *renamed, *layout.keys() - {"strategy"}, *self._given_elsewhere(filled))
            check_unread(row.cells, suspects, settled, case)
        self._aliases_read.update(columns_read)
        notes = [*self._overruled(row, stated)]
        if degrees:
            written = ", ".join(f"{name}={cell}" for name, cell in layout.items())
            notes.append(
                f"The degrees of parallelism are {f'read as {written}' if layout else 'only labels'}."
            )
        self.row_notes += ((row.line, note) for note in notes)
        if self._system is None and "system" not in stated | filled:
            self.lines_without_system.append(row.line)
        # The printed row has the options in its gaps, so that the printed table stands without them.
        cells = dict.fromkeys(self._options, "") | row.cells | filled
        return CaseRow(case, cells, self._table.path, row.line)

    def _given_elsewhere(self, filled: Mapping[str, str]) -> Iterator[str]:
        """Yields the columns that an option settles, and the options themselves, such as `--tokens`.

        An option settles no size, since it would hide a column of the user's that gives that size.
        """
        yield from (name for name in ("system", "model", "dims", "strategy") if name in filled)
        yield from (f"--{name}" for name in filled)
        yield from ("system",) if self._system else ()

    def _case(self, cells: dict[str, str]) -> Case:
        if (key := tuple(cells.items())) not in self._cases:
            folder = Path(self._table.path).parent
            self._cases[key] = case_from_cells(_resolved(cells, folder), system=self._system)
        return self._cases[key]

    def _overruled(self, row: TextRow, stated: Mapping[str, str]) -> Iterator[str]:
        """Yields a note on each cell or option that gives way to another."""
        if "model" in stated and "dims" in stated:
            yield "Beside dims, the model is only a label."
        for name in _displaced_options(stated):
            if name in self._options and name not in stated:
                yield f"--{name} doesn't apply, as the row gives its widths in another way."
        if system := self._system:
            changes = [name for name in stated if name == "set" or "." in name]
            is_other = stated.get("system", system.name) not in (system.name, system.profile)
            if replaced := ["system"] * is_other + changes:
                yield f"{system.name} takes the place of the row's {' and '.join(replaced)}."
        for column, name in self.aliased.items():
            alias, own = row.cells[column], row.cells.get(name)
            if not is_blank(alias) and not is_blank(own) and values.fold(alias) not in values.fold(own):
                yield f"The column {name} is read, and {column} is only a label."

    def column_notes(self) -> Iterator[str]:
        read = [name for name in self.aliased if name in self._aliases_read]
        if renamed := [
            f"{name} as {self.aliased[name]}" for name in read if self.aliased[name] not in DEGREES
        ]:
            yield f"These columns are read under other names: {', '.join(renamed)}."
        if unread := [name for name in self._foreign if name not in read]:
            yield f"These columns are kept but not read: {', '.join(unread)}."


def _case_columns(names: Sequence[str]) -> list[str]:
    """Returns the columns that describe the case: ours, and parameters such as `gpu.sms`."""
    sections = tuple(f"{section}." for section in typed.readable_sections())
    used = [name for name in names if name in CASE_COLUMNS or values.tidy(name).startswith(sections)]
    for name in used:
        if name not in CASE_COLUMNS:
            typed.find_parameter(name)
    return used


def _check_set_once(cells: Mapping[str, str]) -> None:
    for key, value in values.assignments("set", cells.get("set", {})).items():
        if cells.get(key, value) != value:
            raise InputError(
                f"{key} is given twice: as {value} in set, and as {cells[key]} in its own column"
            )


def _displaced_options(stated: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the options that a row doesn't take, since `dims` and `model` would both give the widths."""
    return ("model",) if "dims" in stated else ("dims", "activation") if "model" in stated else ()


def _from_options(stated: Mapping[str, str], options: Mapping[str, object]) -> dict[str, str]:
    """Returns the cells that the options add to those that a row states. The two `set`s are merged."""
    unwanted = _displaced_options(stated)
    filled = {
        name: cell_text(name, value) for name, value in options.items() if name not in (*stated, *unwanted)
    }
    if "set" in options and "set" in stated:
        merged = values.assignments("set", options["set"]) | values.assignments("set", stated["set"])
        filled["set"] = cell_text("set", merged)
    return filled


def _resolved(cells: dict[str, str], folder: Path) -> dict[str, str]:
    """Looks for paths in the table's folder first, and drops a model that is only a label beside dims."""
    if "dims" in cells:
        if values.fold(scope := cells.get("scope", "mlp")) in ("layer", "model"):
            raise InputError(
                f"dims gives an MLP's widths, but under the scope {scope} they are the model's own"
            )
        cells.pop("model", None)
    for name in ("system", "model"):
        if (cell := cells.get(name)) and cell not in PRESETS:
            beside = folder / as_path(cell)
            cells[name] = str(beside) if exists(beside) else cell
    return cells
