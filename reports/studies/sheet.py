"""A sweep's CSV file as a person or a spreadsheet last saved it, read so that it can be written back whole.

The reader of case tables is no use here, because it drops titles and comments and respells cells.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.files import read_text
from ctaflow.sim.inputs.tables import delimited_line, safe_cell

Cells: TypeAlias = dict[str, str]
"""One row by column, spelt exactly as in the file."""

_HEADER_NAMES = ("predicted_us", "status", "key")
_POOL_HEADER_NAMES = ("requests_per_s", "status", "key")
_DELIMITERS = ",;\t"
_DECIMAL = re.compile(r"-?\d+[.,]\d+(e[+-]?\d+)?", re.IGNORECASE)
_UNIQUE = "\0"
"""A blank or repeated column title gets this separator and its position, to make a unique name."""


@dataclass(kw_only=True)
class Sheet:
    """The file's contents and its way of writing them. The defaults are those of a new file."""

    preamble: str = ""
    """The lines above the header, such as a title."""
    columns: list[str] = field(default_factory=list)
    rows: list[Cells] = field(default_factory=list)
    delimiter: str = ","
    decimal_mark: str = "."
    has_bom: bool = False
    ends_mid_line: bool = False

    def text(self) -> str:
        titles = (name.partition(_UNIQUE)[0] for name in self.columns)
        header = delimited_line(list(titles), self.delimiter)
        return "\ufeff" * self.has_bom + self.preamble + header + "".join(map(self.line, self.rows))

    def line(self, row: Cells) -> str:
        return delimited_line([row.get(name, "") for name in self.columns], self.delimiter)

    def spelt(self, values: Mapping[str, object]) -> Cells:
        """Returns the sweep's own values as cells: with this file's decimal mark, and never as formulas."""
        return {name: _with_mark(safe_cell(value), self.decimal_mark) for name, value in values.items()}


def plain(cell: str) -> str:
    """Returns a cell with no space at its ends and, if it is a number, with a decimal point."""
    return _with_mark(cell.strip(), ".")


def _with_mark(cell: str, mark: str) -> str:
    return re.sub("[.,]", mark, cell) if _DECIMAL.fullmatch(cell) else cell


def read_sheet(path: Path) -> Sheet:
    """Returns an empty sheet for a missing or empty file, and refuses a file that no sweep wrote."""
    text = read_text(path, max_bytes=path.stat().st_size + 2**20) if path.exists() else ""
    if not text.strip():
        return Sheet()
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(lines, path)
    try:
        header, *records = csv.reader(lines[start:], delimiter=delimiter)
    except csv.Error as error:
        raise InputError(f"{path}: {error}; is a quote left open?") from None
    columns = _unique_names(header + [""] * (max(map(len, records), default=0) - len(header)))
    rows = [dict(zip(columns, record, strict=False)) for record in records if any(record)]
    data = path.read_bytes()
    return Sheet(
        preamble="".join(lines[:start]),
        columns=columns,
        rows=rows,
        delimiter=delimiter,
        # An error band is below 1, so a comma in one can't be grouping its digits.
        decimal_mark="," if any("," in row.get("error_band", "") for row in rows) else ".",
        # The file is written back as UTF-8, which Excel only recognises by its byte order mark.
        has_bom=data.startswith(codecs.BOM_UTF8) or data.decode(errors="ignore").encode() != data,
        ends_mid_line=not text.endswith("\n"),
    )


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str]:
    """Returns the index of the header's line, and the delimiter between its cells."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = {cell.strip('" \n') for cell in line.split(delimiter)}
            if names.issuperset(_HEADER_NAMES) or names.issuperset(_POOL_HEADER_NAMES):
                return index, delimiter
    raise InputError(
        f"{path} exists and is not a sweep's output, which has the columns {', '.join(_HEADER_NAMES)}. "
        "Move it, or name another file"
    )


def _unique_names(titles: Iterable[str]) -> list[str]:
    names: list[str] = []
    for position, title in enumerate(map(str.strip, titles)):
        names.append(title if title and title not in names else f"{title}{_UNIQUE}{position}")
    return names
