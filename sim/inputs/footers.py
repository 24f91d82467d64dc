"""Finds the rows of a case table that are no cases: totals, averages and footers."""

import re
from collections.abc import Collection, Sequence

from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.columns import is_blank
from ctaflow.sim.inputs.tables import TextRow

_TOTAL = r"(\S+ )?(sub-?)?totals?|totale|sum|summe|gesamt|somme|average|avg|(geo ?)?mean|overall|summary"
_STATISTIC = r"median|min(imum)?|max(imum)?|count|std ?(dev)?|stdev"


def footer_lines(rows: Sequence[TextRow], case_columns: Collection[str]) -> list[int]:
    """Returns the lines of the rows that sum up, or remark on, the others.

    A word such as "mean" may also label a real case. So it marks a row only if it stands where a value
    should, if the row lacks a cell that every case has, or if the row ends the table as the only one of its
    kind. "Total" itself never labels a case. A last row that has no cell of a case, or only a remark, is a
    footer too.
    """
    plain = [row for row in rows if not _label(row, f"{_TOTAL}|{_STATISTIC}")]
    while len(plain) > 1 and _is_remark(plain[-1], case_columns):
        plain.pop()
    if not plain:
        return []
    always = [name for name in case_columns if not any(is_blank(row.cells[name]) for row in plain)]
    last_case = plain[-1].line

    def is_summary(row: TextRow) -> bool:
        column = _label(row, f"{_TOTAL}|{_STATISTIC}")
        if column is None:
            return row.line > last_case
        return column in case_columns or any(is_blank(row.cells[name]) for name in always)

    labelled = [row for row in rows if not is_summary(row) and _label(row, _TOTAL)]
    totals = labelled if all(row.line > last_case for row in labelled) else []
    lines = {row.line for row in totals} | {
        row.line for row in labelled if _label(row, "(sub-?|grand )?total")
    }
    first_total = totals[0].line if totals else rows[-1].line + 1
    return [row.line for row in rows if row.line in lines or row.line > first_total or is_summary(row)]


def _label(row: TextRow, words: str) -> str | None:
    """Returns the column of the row's first cell that holds text, if that text is one of these words."""
    column = next((name for name, cell in row.cells.items() if re.search(r"[^\W\d]{3}", cell)), None)
    text = values.tidy(row.cells[column])[:80] if column else ""
    return column if re.fullmatch(rf"\W*({words})( ?\(.*\)| (of|over) .*)?\W*", text) else None


def _is_remark(row: TextRow, case_columns: Collection[str]) -> bool:
    """Returns whether a row has no cell of a case, or only a few words of prose in its first cell."""
    filled = [(name, cell) for name, cell in row.cells.items() if not is_blank(cell)]
    if not any(name in case_columns for name, _ in filled):
        return True
    name, cell = filled[0]
    is_prose = re.search(r"[^\W\d]{2}:? |\d rows?\b", cell) and not re.search(r"=|\.(toml|json)$", cell)
    return len(filled) == 1 < len(row.cells) and name == next(iter(row.cells)) and bool(is_prose)
