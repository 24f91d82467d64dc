"""Refuses an output that would replace another output, or a file that the same job reads.

One input can name another, as a table names a profile and that its base. So a job declares its outputs with
`writing`, and each file is checked as it is read, which is before the work.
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
    """For messages, such as `--report`."""
    path: Path
    suffix: str = ""

    def files(self) -> list[Path]:
        """In a folder, those already there count one by one, since any may be a link to somewhere else."""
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
    """Enough by itself for an output that the job reads back."""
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
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def _clash(first: Path, second: Path) -> bool:
    with suppress(OSError):
        if first.samefile(second):
            return first.is_file()  # a device such as /dev/null takes any number of outputs
    shorter, longer = sorted((first, second))
    # One may be the folder that the other needs. If that is there already, writing to it is refused anyway.
    return longer.is_relative_to(shorter) and not os.path.isdir(shorter)  # noqa: PTH112 (never raises)
