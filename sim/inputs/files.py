"""Reads text as editors and spreadsheets save it, and writes files atomically."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs.collisions import check_input

PathLike: TypeAlias = str | os.PathLike[str]

_ENCODINGS = ("utf-8", "windows-1252", "latin-1")
"""These are tried in order on a file with no byte-order mark. Latin-1 has the 5 bytes that 1252 lacks."""
_DEBRIS = re.compile(r"\ufeff|\x1b\[[\d;]{0,20}m|^```\w{0,10}$", re.MULTILINE)
"""Byte-order marks, colour codes and code fences, which joining files or pasting text leaves behind."""
_PACKED_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it",
}


@contextmanager
def located(where: str) -> Iterator[None]:
    """Puts `where`, such as a file and a line, ahead of the message of any InputError."""
    try:
        yield
    except InputError as error:
        kind = LimitError if isinstance(error, LimitError) else InputError
        raise kind(f"{where}: {error}") from None


def as_path(path: PathLike) -> Path:
    """Expands `~`, since no shell has done so for a path inside a file or after `--option=`."""
    if "\0" in os.fspath(path):
        raise InputError(f"{os.fspath(path)!r} is not a path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user


def exists(path: PathLike) -> bool:
    return os.path.exists(as_path(path))  # noqa: PTH110 - Path.exists raises on a name that is too long


def read_text(path: PathLike, *, max_bytes: int = limits.MAX_FILE_BYTES) -> str:
    """Reads a file in any documented encoding, with `\\n` for line ends. `-` is standard input."""
    from bs4 import UnicodeDammit  # It is slow to import, and most commands read no file of the user's.

    check_input(as_path(path))
    with (
        _explained(f"cannot read {path}"),
        nullcontext(sys.stdin.buffer) if os.fspath(path) == "-" else as_path(path).open("rb") as file,
    ):
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise LimitError(f"{path} is past the limit of {max_bytes / 2**20:g} MiB for a file of its kind")
    for magic, what in _PACKED_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path}: this is not text but {what}")
    decoded = data and UnicodeDammit(data, user_encodings=list(_ENCODINGS)).unicode_markup
    if "\0" in (text := (decoded or "").rstrip("\x1a\0")):  # A crash can leave zeros at the end of a file.
        raise InputError(
            f"{path}: this is not text, or it is UTF-16 or UTF-32 with no byte-order mark; save it as UTF-8"
        )
    text = re.sub(r"\r\r\n|\r\n?", "\n", text)
    if text.count("\n") > limits.MAX_LINES:
        raise LimitError(f"{path} is past the limit of {limits.MAX_LINES:,} lines; split it")
    return _DEBRIS.sub("", text)


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Writes all of `content` or, after a failure or Ctrl-C, leaves what was there. Text is UTF-8."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with _explained(f"cannot write {path}"):
        if _is_stream(as_path(path)):
            as_path(path).write_bytes(data)
            return
        with _draft_for(path) as (draft, target):
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            draft.replace(target)


def check_writable(path: PathLike) -> None:
    """Refuses now, ahead of long work, a path that `write_atomically` would refuse later."""
    with _explained(f"cannot write {path}"):
        if not _is_stream(as_path(path)):
            with _draft_for(path):
                pass


def _is_stream(path: Path) -> bool:
    """Returns whether the path is a pipe or a device, such as /dev/stdout, which a rename would replace."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def _draft_for(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yields a private path to write to, and the file to rename it to, with any link resolved.

    Both are in one folder's file system, so that the rename is atomic.
    """
    target = Path(os.path.realpath(as_path(path)))
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a folder; name a file in it")
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".ctaflow-", dir=target.parent) as folder:
        yield Path(folder, "draft"), target


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise InputError(f"{failure}: {str(getattr(error, 'strerror', None) or error).lower()}") from None
