"""Parses values as people type them: `16k`, `8192-8192`, `128x256x64`, `1,5`, `Yes`.

Each parser takes the value's name, for its message, and either text or a value of the right type.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral, Real
from typing import Literal, TypeVar

from ctaflow.sim.errors import InputError, LimitError, unknown

DecimalMark = Literal[".", ","]
Value = TypeVar("Value")

FORMAT_VERSION = 1
"""The version of the formats of profiles, case tables and studies that this release writes."""

_LONGEST_NUMBER = 100
_LARGEST_COUNT = 10**18
_MULTIPLES = {"k": 2**10, "ki": 2**10, "m": 2**20, "mi": 2**20}
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,. '_])(\d{2,3}(?P=mark))*\d{3}(?!\d)", re.ASCII)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-") | {"\u2019": "'", "×": "x", "\u200b": ""}
)
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def tidy(value: object) -> str:
    """Returns the value as stripped lower-case text, with a word processor's dashes and spaces made plain."""
    text = str(value)
    if not text.isascii():
        # A superscript would otherwise turn into one more digit.
        text = unicodedata.normalize("NFKC", re.sub("[⁰¹²³⁴-⁹]+", r"^\g<0>", text)).translate(_TYPOGRAPHY)
    return text.strip().lower()


def fold(name: object) -> str:
    """Returns a key for comparing names, which is the same for `Chunk Rows`, `chunkRows` and `chunk_rows`."""
    return re.sub(r"[\s_-]", "", tidy(name))


def shown(value: object) -> str:
    """Quotes a value for a message, and shortens it if it is long."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def choice(what: str, value: object, choices: Iterable[str]) -> str:
    """Returns the choice that `value` spells, ignoring case, spaces and dashes."""
    names = list(choices)
    if value in names:
        return str(value)
    folded = fold(value)
    for name in names:
        if fold(name) == folded:
            return name
    raise unknown(what, str(value).strip()[:80], names)


def known_keys(what: str, table: Mapping[str, Value], keys: Iterable[str]) -> dict[str, Value]:
    """Returns `table` with its keys spelt as in `keys`. Any other key is refused, with a suggestion."""
    names = list(keys)
    result: dict[str, Value] = {}
    for key, value in table.items():
        name = choice(what, key, names)
        if name in result:
            raise InputError(f"the {what} {name!r} is given twice")
        result[name] = value
    return result


def flag(what: str, value: object) -> bool:
    if tidy(value) not in _FLAGS:
        raise InputError(f"{what} must be true or false, not {shown(value)}")
    return _FLAGS[tidy(value)]


def decimal_mark(value: str) -> DecimalMark | None:
    """Returns a number's decimal mark, or None if its spelling leaves that open, as `1,234` does."""
    text = tidy(value)
    if _EITHER_WAY.fullmatch(text) or not re.fullmatch(
        r"[+-]?[\d.,' ]*\d(e[+-]?\d+)?", text[:_LONGEST_NUMBER]
    ):
        return None
    marks = re.findall("[.,]", text)
    if not marks:
        return None
    repeated = marks.count(marks[-1]) > 1  # Only a thousands separator can repeat.
    return "." if (marks[-1] == ".") != repeated else ","


def plain_number(what: str, value: str, mark: DecimalMark | None = None) -> str:
    """Respells a number with a decimal point and no grouping. Other text comes back as it is.

    `mark` is the file's decimal mark, which settles `1,234`. With none, that is refused as ambiguous,
    and `1.234` is taken as Python takes it.
    """
    text = tidy(value)
    if mark is None and "," in text and _EITHER_WAY.fullmatch(text):
        raise InputError(
            f"{what} is {shown(value)}, which is ambiguous; "
            f"write {text.replace(',', '')} or {text.replace(',', '.')}"
        )
    point = decimal_mark(text) or mark or "."
    if (grouped := _GROUPED.match(text[:_LONGEST_NUMBER])) and grouped["mark"] != point:
        text = grouped[0].replace(grouped["mark"], "") + text[grouped.end() :]
    text = text.replace(point, ".")
    return text if len(text) <= _LONGEST_NUMBER and _PLAIN_NUMBER.fullmatch(text) else value


def number(what: str, value: object, *, unit: str = "") -> float:
    """Parses a finite number, which may be followed by `unit`."""
    text = tidy(value)
    if unit:
        for spelling in (tidy(unit), tidy(unit).replace("μ", "u"), tidy(unit).replace("us", "μs")):
            text = text.removesuffix(spelling).rstrip()
        if re.search(r"[GM]b(/s)?$", str(value).strip()):
            raise InputError(f"{what} is in {unit}, which counts bytes, but {shown(value)} counts bits")
    if not isinstance(value, Real):
        text = plain_number(what, text)
    if len(text) > _LONGEST_NUMBER or not _PLAIN_NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise InputError(f"{what} must be a finite number{f' in {unit}' if unit else ''}, not {shown(value)}")
    return float(text)


def share(what: str, value: object) -> float:
    """Parses a share above 0, written as `0.05` or `5%`."""
    is_percent = tidy(value).endswith("%")
    amount = number(what, tidy(value).removesuffix("%"))
    if amount <= 0:
        raise InputError(f"{what} must be more than 0, not {shown(value)}")
    if amount > 1 and not is_percent:
        raise InputError(f"{what} is {amount:g}, which is ambiguous; write {amount:g}% or {amount * 100:g}%")
    return amount / 100 if is_percent else amount


def integer(what: str, value: object) -> int:
    """Parses a whole number of any sign. `k` is 1024 and `M` is 1024 k, as with tokens and widths."""
    if isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) <= _LARGEST_COUNT:
        return int(value)
    text = tidy(value)
    if power := re.fullmatch(r"2 ?(?:\^|\*\*) ?(\d{1,2})", text, re.ASCII):
        return 1 << int(power[1])
    digits = text.rstrip("kmi")
    suffix = text[len(digits) :]
    # A count has no decimals to lose, so `16,384` is not ambiguous, though `1,500k` is.
    digits = plain_number(what, digits.rstrip(), None if suffix else ".")
    if len(digits) <= _LONGEST_NUMBER and _PLAIN_NUMBER.fullmatch(digits) and suffix in ("", *_MULTIPLES):
        amount = Decimal(digits) * _MULTIPLES.get(suffix, 1)
        if abs(amount) > _LARGEST_COUNT:
            raise LimitError(f"{what} is {shown(value)}, past every limit")
        if not suffix and "." in digits and _EITHER_WAY.fullmatch(digits):
            raise InputError(f"{what} is {shown(value)}, which is ambiguous; write it with no point")
        if amount == amount.to_integral_value():
            return int(amount)
    raise InputError(f"{what} must be a whole number, such as 8, 4096 or 16k, not {shown(value)}")


def count(what: str, value: object) -> int:
    """Parses a whole number of 1 or more."""
    if (result := integer(what, value)) < 1:
        raise InputError(f"{what} must be a whole number of 1 or more, not {result}")
    return result


def dims(what: str, value: object) -> tuple[int, ...]:
    """Parses the widths of a chain of linear layers, such as `4096-14336-4096`."""
    widths = _parts(value)
    if len(widths) < 2 or "" in widths:
        raise InputError(f"{what} needs two or more positive widths, such as 8192-8192, not {shown(value)}")
    return tuple(count(f"a width in {what}", width) for width in widths)


def tile(what: str, value: object) -> tuple[int, ...]:
    """Parses a tile's three sides, such as `128x256x64`."""
    sides = _parts(value)
    if len(sides) != 3 or "" in sides:
        raise InputError(f"{what} needs three positive sides, such as 128x256x64, not {shown(value)}")
    return tuple(count(f"a side of {what}", side) for side in sides)


def _parts(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    text = tidy(value).strip("[]()")
    if len(text) > 10_000:
        raise LimitError(f"{shown(value)} is too long for a list of sizes")
    # If dashes or crosses separate the sizes, then commas and spaces are thousands separators.
    separator = r"->|[-x*→]" if re.search(r"[-x*→]", text) else r"\s*[,;]\s*|\s+"
    return [part.strip() for part in re.split(separator, text.strip())]


def assignments(what: str, value: object) -> dict[str, object]:
    """Parses `KEY=VALUE` pairs from a mapping, a list of strings, or one string with spaces between them."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    result: dict[str, object] = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        lead, *pairs = re.split(r"(?:^|(?<=[\s,;]))([A-Za-z][\w.-]{0,99}) ?=", " ".join(str(text).split()))
        if lead or not pairs:
            raise InputError(f"{what} takes KEY=VALUE, such as gpu.sms=120, not {shown(text)}")
        for key, item in zip(pairs[::2], pairs[1::2], strict=True):
            if result.setdefault(key, item.strip(" ,;")) != item.strip(" ,;"):
                raise InputError(f"{what} gives {key} twice")
    return result


def check_version(value: object) -> None:
    """Refuses a file that a later release wrote."""
    if (version := count("version", value)) > FORMAT_VERSION:
        raise InputError(
            f"this is format version {version}, but this ctaflow reads up to version {FORMAT_VERSION}. "
            "Upgrade ctaflow"
        )
