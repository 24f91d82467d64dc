"""Removes from a message whatever could identify the machine or its user.

Only free text needs this, such as a library's error. The tables' other cells are ctaflow's own names and
numbers, which a host that is called `h200` must not change.
"""

import getpass
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PATTERNS = {
    "<path>": r"(?<![\w/])(?:~|\.{1,2})?/[^\s'\",;:)]+",
    "<uuid>": r"(?:GPU-|MIG-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "<pci>": r"\b(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b|(?<=busId )[0-9a-f]+",
    "<address>": r"\b\d{1,3}(?:\.\d{1,3}){3}\b",
    "<serial>": r"\b\d{13}\b",
}


def anonymous(text: str, folder: Path) -> str:
    """Returns the text on one line, with a placeholder for each name, path and identifier.

    `folder` is the lab's. Known folders go first, because a pattern can't tell where a path with spaces ends.
    """
    text = " ".join(text.split())
    folders = _known(folder.absolute, Path.cwd, Path.home, tempfile.gettempdir, lambda: sys.prefix)
    for known in folders:
        if len(known) > 1:
            text = re.sub(rf"(?<![\w/]){re.escape(known)}(?!\w)", "/folder", text)
    for placeholder, pattern in _PATTERNS.items():
        text = re.sub(pattern, placeholder, text, flags=re.IGNORECASE)
    hosts = _known(socket.gethostname, lambda: socket.gethostname().partition(".")[0])
    for placeholder, names in (("<host>", hosts), ("<user>", _known(getpass.getuser))):
        for name in names:
            # A host's name may be followed by its domain.
            pattern = rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])(?:\.[\w-]+)*"
            text = re.sub(pattern, placeholder, text, flags=re.IGNORECASE)
    return text


def _known(*sources: Callable[[], object]) -> list[str]:
    """Returns what the sources give, longest first. In a container, a user may have no name and no home."""
    found = set()
    for source in sources:
        with suppress(OSError, KeyError, RuntimeError):
            found.add(str(source()))
    return sorted(found - {""}, key=len, reverse=True)
