"""Lays a report's sections out in a terminal."""

from collections.abc import Mapping, Sequence

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.text import Text

from ctaflow.reports.blocks import Block, Chart, Code, Column, Facts, Paragraph, Section, Table, Tone
from ctaflow.reports.palette import STRATEGY_COLOURS
from ctaflow.reports.words import printable

_TONES: dict[Tone, str] = {"plain": "", "verdict": "bold", "note": "dim", "warning": "yellow"}
_COLUMN_GAP = 2
_LABEL_WIDTH = 18


def print_sections(console: Console, title: str, sections: Sequence[Section]) -> None:
    """Prints a report's title and sections, without its charts and its page-only sections."""
    console.print(_text(title, "bold underline"))
    for section in sections:
        blocks = [block for block in section.blocks if not isinstance(block, Chart)]
        if section.page_only or not blocks:
            continue
        console.print()
        if section.title:
            console.print(_text(section.title, "bold cyan"))
        for block in blocks:
            _print_block(console, block)


def _print_block(console: Console, block: Block) -> None:
    match block:
        case Paragraph(text, tone):
            console.print(_text(text, _TONES[tone]))
        case Code(text):
            console.print(_text(text), soft_wrap=True)
        case Facts():
            console.print(_facts(block))
        case Table():
            for index, part in enumerate(_parts(block, console.width)):
                if index:
                    console.print()
                console.print(_table(block, part, console.width))


def _text(text: str, style: str = "") -> Text:
    """Wraps a string so that Rich prints it literally. Rich would read brackets in a name as markup."""
    return Text(printable(text), style)


def _facts(facts: Facts) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, 2))
    longest_word = max((cell_len(word) for label in facts.values for word in label.split()), default=0)
    grid.add_column(style="dim", max_width=max(longest_word, _LABEL_WIDTH))
    grid.add_column(overflow="fold")
    for label, value in facts.values.items():
        grid.add_row(_text(label), _text(value))
    return grid


def _table(table: Table, part: list[int], width: int) -> rich.table.Table:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    widths = _column_widths(table, part, width)
    for index, column_width in widths.items():
        column = table.columns[index]
        justify: JustifyMethod = "right" if column.kind == "number" else "left"
        grid.add_column(_text(column.title), justify=justify, overflow="fold", width=column_width)
    for row in table.rows:
        grid.add_row(*(_cell(row[index], table.columns[index]) for index in widths))
    return grid


def _parts(table: Table, width: int) -> list[list[int]]:
    """Returns the column indices of each part of a table, such that every part fits in `width`.

    A table that is too wide first loses its optional columns, and is then split into several parts.
    """
    shown = list(range(len(table.columns)))
    optional = [index for index in shown if table.columns[index].optional]
    while optional and _least_width(table, shown) > width:
        shown.remove(optional.pop(0))
    keys = shown[: table.keys]
    parts = [shown[: table.keys + 1]]
    for index in shown[table.keys + 1 :]:
        if _least_width(table, [*parts[-1], index]) > width:
            parts.append([*keys])
        parts[-1].append(index)
    return parts


def _least_width(table: Table, part: Sequence[int]) -> int:
    """Returns the narrowest width for the columns `part`, if only titles and `text` cells wrap."""
    width = _COLUMN_GAP * (len(part) - 1)
    for index in part:
        column, cells = table.columns[index], [row[index] for row in table.rows]
        unbroken = " ".join(cells).split() if column.kind == "text" else cells
        width += max(map(cell_len, [*column.title.split(), *unbroken]), default=0)
    return width


def _column_widths(table: Table, part: list[int], width: int) -> Mapping[int, int | None]:
    """Returns the width of each column by index, so that Rich doesn't break numbers or names in two.

    The widths are None, which leaves them to Rich, if the columns can't fit in `width` at all.
    """
    if (spare := width - _least_width(table, part)) < 0:
        return dict.fromkeys(part)
    widths = {index: _least_width(table, [index]) for index in part}
    most = {i: max(map(cell_len, [table.columns[i].title, *(row[i] for row in table.rows)])) for i in part}
    # Spare room goes to text first, and then to titles.
    for index in sorted(part, key=lambda index: (table.columns[index].kind != "text", most[index])):
        spare -= (more := min(most[index] - widths[index], spare))
        widths[index] += more
    return widths


def _cell(cell: str, column: Column) -> Text:
    return _text(cell, STRATEGY_COLOURS.get(cell, "") if column.kind == "name" else "")
