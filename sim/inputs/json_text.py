"""Parses JSON as people write it, and records the line of each key for messages."""

import math
import re
from bisect import bisect
from typing import Any

import pyjson5

from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs import values

_TITLE = re.compile(r"\A(?:.*+\n)+?(?=[ \t]*+\{)")
_TOKENS = re.compile(
    r"""
      (?P<word> "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.)*+'? | \b[A-Za-z_]\w*+
              | [\u201c\u201e] [^"\u201c\u201d\\\n]{0,1000}+ [\u201c\u201d] ) (?P<is_key> (?=\s*+:) )?
    | (?P<comment> //.* | \#.* | /\* (?s:.*?) (?: \*/ | \Z ) )
    | :[ \t]*+ (?P<decimal_comma> -?\d++,\d++ )
    | (?P<number> (?<![\w.]) \d++ (?: \.\d*+ (?:[eE][-+]?\d++)? | [eE][-+]?\d++ ) )
    | ;
    """,
    re.VERBOSE,
)
_LITERALS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_DEEPEST = 200


class JsonObject(dict[str, Any]):
    """A JSON object whose keys are respelt in snake case, and which knows the line of each."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.written: dict[str, str] = {}
        """Each key as the file spells it, for tables whose keys are patterns and not names."""
        self.overwritten: dict[str, Any] = {}
        """The earlier value of each key that is given twice with different values."""


def parse_json(text: str, path: str) -> Any:
    """Returns the file's value, in which every object is a JsonObject."""
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if re.search(r"0[xXob][\da-fA-F_]{1000}", text):  # Python can read such a number, but not print it.
        raise LimitError(f"{path}: a number has too many digits")
    if not text.lstrip().startswith("{"):
        text = _TITLE.sub(lambda title: _line_ends(title[0]), text)
    json5 = _TOKENS.sub(_as_json5, text)
    try:
        value = pyjson5.decode(json5, maxdepth=_DEEPEST)
    except pyjson5.Json5NestingTooDeep:
        raise LimitError(f"{path}: its values are nested too deeply") from None
    except pyjson5.Json5DecoderException as error:
        cause, _, place = str(error.message).partition(" near ")
        line = json5.count("\n", 0, int(place.partition(",")[0] or 0)) + 1
        cause = re.sub(r"U\+(\w+)", lambda code: repr(chr(int(code[1], 16))), cause.replace("b'", "'"))
        raise InputError(f"{path}, line {line}: not valid JSON. {cause} here") from None
    return _with_lines(value, [line_end.start() for line_end in re.finditer("\n", text)])


def _as_json5(token: re.Match[str]) -> str:
    """Respells what the parser lacks: curly quotes, `True`, `None`, `#`, decimal commas, `1e999`, semicolons.

    Each key gets its offset in the text appended, since the parser keeps neither positions nor duplicates.
    """
    if word := token["word"]:
        quote = "'" if word[0] == "'" else '"'
        bare = word[0].isidentifier()
        if token["is_key"] is not None:
            return f"{quote}{word if bare else word[1:-1]}\\0@{token.start()}{quote}"
        return _LITERALS.get(word.lower(), word) if word[0].isascii() else f'"{word[1:-1]}"'
    if number := token["decimal_comma"]:
        # `4,096` may be a count or a fraction, so it stays text until its key's type is known.
        return f":{number.replace(',', '.')}" if values.decimal_mark(number) else f':"{number}"'
    if number := token["number"]:
        return "Infinity" if math.isinf(float(number)) else number
    return _line_ends(token[0]) if token["comment"] else ","


def _line_ends(text: str) -> str:
    return "\n" * text.count("\n")


def _with_lines(value: Any, line_ends: list[int]) -> Any:
    """Turns each dict into a JsonObject, and the offsets that `_as_json5` put in its keys into lines."""
    if isinstance(value, list):
        return [_with_lines(item, line_ends) for item in value]
    if not isinstance(value, dict):
        return value
    result = JsonObject()
    for placed_key, item in value.items():
        written, place = placed_key.rsplit("\0@", 1) if "\0@" in placed_key else (placed_key, 0)
        key = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", written.strip()).lower()
        item, result.written[key] = _with_lines(item, line_ends), written
        if key in result and result[key] != item:
            result.overwritten[key] = result[key]
        result[key], result.lines[key] = item, bisect(line_ends, int(place)) + 1
    return result
