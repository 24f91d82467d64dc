"""Parses TOML as people write it. Common slips are mended only in a file that isn't valid as it stands."""

import difflib
import re
import tomllib
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike, located, read_text

_SLIPS = re.compile(
    r"""
      (?P<kept> "{3} (?s:.*?) (?: "{3} | \Z ) | '{3} (?s:.*?) (?: '{3} | \Z )
              | " (?: [^"\\\n] | \\. )*+ "? | ' [^'\n]*+ '? | \#.* )
    | [\u201c\u201e\u2018] (?P<curly_quoted> [^\u201c\u201d\u2019\n]{0,1000} ) [\u201c\u201d\u2019]
    | = [ \t\xa0]*+ \[ (?P<bare_items> [^][{}"'\u201c\u201e\u2018\#=]*+ ) \]
    | = [ \t\xa0]*+ (?P<bare> [^\s"'\u201c\u201e\u2018\[{\#=] [^\n\#}="]{0,200}? )
        (?= [ \t]*+ (?: ;? [ \t]*+ (?: \# | $ ) | } | [,;] [ \t]*+ [\w.-]++ [ \t]*+ = ) )
    | (?P<spare> ; (?= [ \t]*+ (?: \# | $ ) ) | \xa0 )
    | ;
    """,
    re.VERBOSE | re.MULTILINE,
)
_TOML_LITERAL = re.compile(r"true|false|0x[\da-f]+|[+-]?(0|[1-9](_?\d)*)(\.\d(_?\d)*)?(e[+-]?\d+)?", re.ASCII)


@dataclass(frozen=True, eq=False)
class TomlFile:
    """A parsed file. A value that isn't valid TOML, such as `16k` or `1,5`, is kept as text."""

    path: str
    text: str
    data: dict[str, Any]

    def at(self, *keys: str) -> AbstractContextManager[None]:
        """Names the file, and the line of these nested keys, in any InputError raised inside."""
        wanted = _key_parts(".".join(keys))
        line = next(
            (self._lines[wanted[:n]] for n in range(len(wanted), 0, -1) if wanted[:n] in self._lines), 0
        )
        return located(f"{self.path}, line {line}" if line else self.path)

    @cached_property
    def _lines(self) -> dict[tuple[str, ...], int]:
        """Maps each nested key to the first line that has it, since tomllib keeps no positions."""
        lines: dict[tuple[str, ...], int] = {}
        table: tuple[str, ...] = ()
        for number, line in enumerate(self.text.split("\n"), 1):
            if header := re.match(r"\s*+\[++([^]]++)\]", line):
                keys = table = _key_parts(header[1])
            elif "=" in line and not line.lstrip().startswith("#"):
                keys = table + _key_parts(line.partition("=")[0])
            else:
                continue
            for depth in range(len(keys)):
                lines.setdefault(keys[: depth + 1], number)
        return lines


def _key_parts(dotted: str) -> tuple[str, ...]:
    return tuple(values.fold(part).strip("\"'") for part in dotted.split(".", 8)[:8])


def read_toml(path: PathLike, keys: Collection[str]) -> TomlFile:
    """Reads a file whose top level holds `keys` and a `version`, which is checked and left out."""
    return parse_toml(read_text(path, max_bytes=limits.MAX_TOML_BYTES), str(path), keys)


def parse_toml(text: str, path: str, keys: Collection[str]) -> TomlFile:
    written = TomlFile(path, text, _tables(text, path, keys))
    data: dict[str, Any] = {}
    # The version goes first, since it explains any key that a later release brought.
    for key in sorted(written.data, key=lambda key: values.fold(key) != "version"):
        with written.at(key):
            if values.fold(key) == "version":
                values.check_version(written.data[key])
            else:
                _add(data, key, written.data[key], keys)
    return TomlFile(path, text, data)


def _add(data: dict[str, Any], key: str, value: object, keys: Collection[str]) -> None:
    outer, _, inner = key.partition(".")
    name = values.choice("key", outer, [*keys, "version"])
    if inner:  # This was a dotted key in quotes.
        value = {inner: value}
    if name not in data:
        data[name] = value
    elif isinstance(value, dict) and isinstance(data[name], dict) and not value.keys() & data[name].keys():
        data[name] |= value
    else:
        raise InputError(f"the key {name!r} is given twice")


def _tables(text: str, path: str, keys: Collection[str]) -> dict[str, Any]:
    # tomllib's time and memory grow with the square of a dotted key's depth.
    if re.search(r"(\.[ \t]*+[\w\"'-]++[ \t]*+){64}", text):
        raise LimitError(f"{path}: a key is nested more than 64 deep")
    if re.search(r"0[xXob][\da-fA-F_]{1000}", text):  # Python can read such a number, but not print it.
        raise LimitError(f"{path}: a number has too many digits")
    try:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            return tomllib.loads(_SLIPS.sub(_mend, _without_title(text, keys)))
    except RecursionError:
        raise LimitError(f"{path}: its values are nested too deeply") from None
    except ValueError as error:
        raise _syntax_error(str(error), text, path) from None


def _syntax_error(message: str, text: str, path: str) -> InputError:
    if not (place := re.search(r" \(at line (\d+), column \d+\)", message)):
        return InputError(f"{path}: not valid TOML: {message}")
    line = text.split("\n")[int(place[1]) - 1].strip()
    cause = message[: place.start()].replace("Cannot overwrite a value", "The key is given twice")
    return InputError(f"{path}, line {place[1]}: {values.shown(line)} is not valid TOML. {cause}")


def _without_title(text: str, keys: Collection[str]) -> str:
    """Blanks any title above the first key or table. A mistyped setting, such as `base: x`, is no title."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if line.lstrip().startswith("#") or not line.strip():
            continue
        if "=" in line or line.lstrip().startswith("["):
            return "\n".join(lines)
        if _is_like_a_setting(values.tidy(line), keys):
            return "\n".join(lines)
        lines[index] = ""
    return text


def _is_like_a_setting(line: str, keys: Collection[str]) -> bool:
    if not (pair := re.fullmatch(r"([\w.-]{1,80})(\s*+:\s*+|\s++)(\S.*)", line)):
        return False
    key, separator, value = pair.groups()
    is_key = bool(difflib.get_close_matches(key.partition(".")[0], [*keys, "version"], cutoff=0.75))
    return is_key and (":" in separator or " " not in value or "." in key)


def _mend(slip: re.Match[str]) -> str:
    """Returns valid TOML for one match of `_SLIPS`. Strings and comments come back unchanged."""
    found = slip[slip.lastgroup or 0]
    match slip.lastgroup:
        case "kept":
            return found
        case "curly_quoted":
            return _quoted(found)
        case "bare":
            return f"= {_literal(found)}"
        case "bare_items":
            # Between semicolons, a comma is a decimal mark.
            items = [item for item in found.split(";" if ";" in found else ",") if item.strip()]
            line_ends = "\n" * found.count("\n")  # Later lines must keep their numbers.
            return f"= [{', '.join(map(_literal, items))}{line_ends}]"
        case "spare":
            return " "
    return ","


def _literal(word: str) -> str:
    return values.tidy(word) if _TOML_LITERAL.fullmatch(values.tidy(word)) else _quoted(word.strip())


def _quoted(text: str) -> str:
    return f'"{text}"' if "'" in text else f"'{text}'"
