"""Refuses an output that would replace another output, or a file that the same job reads.

A job's inputs aren't all known at its start: a table may name a profile, and that profile a base. So a job
declares its outputs with `writing`, and each input is checked against them when it is read.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from ctaflow.sim.errors import InputError


@dataclass(frozen=True)
class Destination:
    """A file that a job will write or, with a `suffix`, a folder in which it may write any such file."""

    what: str
    """The output's name in messages, such as `--report`."""
    path: Path
    suffix: str = ""

    def files(self) -> list[Path]:
        """Returns the paths that may be written, with a folder's existing files, since any may be a link."""
        if not self.suffix:
            return [self.path]
        return [self.path / f"*{self.suffix}", *self.path.glob(f"*{self.suffix}")]

    def replaces(self, file: Path) -> bool:
        file = _real(file)
        if file.suffix == self.suffix != "" and file.parent == _real(self.path):
            return True
        return any(_clash(_real(own), file) for own in self.files())


_declared: ContextVar[tuple[Destination, ...]] = ContextVar("destinations", default=())


@contextmanager
def writing(*destinations: Destination) -> Iterator[None]:
    """Declares outputs for the length of a job, beside those of any job that it is part of."""
    outer = _declared.get()
    try:
        for destination in destinations:
            check_destination(destination)
            _declared.set((*_declared.get(), destination))
        yield
    finally:
        _declared.set(outer)


def check_destination(new: Destination) -> None:
    """Refuses an output that collides with a declared one.

    Call this in place of `writing` for an output that the job also reads, such as a sweep that resumes.
    """
    for old in _declared.get():
        for one, other in ((old, new), (new, old)):
            if file := next(filter(other.replaces, one.files()), None):
                raise InputError(
                    f"{old.what} and {new.what} would collide at {file}. Give each a path of its own"
                )


def check_input(file: Path) -> None:
    for destination in _declared.get():
        if destination.replaces(file):
            raise InputError(
                f"{destination.what} would overwrite {file}, which is an input. Choose another path"
            )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve would raise on a loop of links.


def _clash(first: Path, second: Path) -> bool:
    """Returns whether writing one of these paths would destroy or block the other."""
    with suppress(OSError):
        if first.samefile(second):
            return first.is_file()  # A device such as /dev/null takes any number of outputs.
    shorter, longer = sorted((first, second))
    # One path may be a folder that the other needs. An existing folder is refused as an output elsewhere.
    return longer.is_relative_to(shorter) and not os.path.isdir(shorter)  # noqa: PTH112 (never raises)
