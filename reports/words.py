"""Formats numbers and names for people to read."""

import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Replaces control characters, with which a user's name could drive a terminal or break an SVG file."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def shortened(text: str, most: int) -> str:
    """Shortens text to `most` characters. It cuts the middle, as a path's end matters like its start."""
    return text if len(text) <= most else f"{text[: most // 3]}…{text[1 + most // 3 - most :]}"


def time_us(value: float) -> str:
    """Formats a time in µs without its unit, with one decimal below 100."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def percent(share: float, *, signed: bool = False) -> str:
    return f"{share:+z.1%}" if signed else f"{share:z.1%}"


def span(least: float, most: float) -> str:
    """Formats an interval of shares for a table's cell, such as "-2..+14%"."""
    return f"{100 * least:+.0f}..{most:+.0%}"


def rate(per_second: float) -> str:
    """Formats a rate with three digits and a metric prefix, such as "1.23M"."""
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if per_second >= size * 0.9995:
            return f"{per_second / size:.3g}{prefix}"
    return f"{per_second:.3g}"


def gigabytes(size_bytes: float) -> str:
    """Formats a number of bytes as GB, without the unit."""
    size = size_bytes / 1e9
    return f"{size:,.2f}" if size >= 0.01 else f"{size:.1g}"


def value(item: object) -> str:
    """Formats a parameter's value, or a value on a study's axis."""
    if isinstance(item, bool):
        return str(item).lower()
    if isinstance(item, float):
        return f"{item:,.0f}" if abs(item) >= 1e4 else f"{item:.4g}"
    if isinstance(item, tuple | list):
        return ", ".join(value(part) for part in item)
    return str(item)


def rough(number: float) -> str:
    """Formats a number to two significant digits, with no exponent unless it is very large or small."""
    return f"{float(f'{number:.2g}'):.10g}"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], conjunction: str = "and") -> str:
    """Joins one or more names as in a sentence, such as "a, b and c"."""
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last
