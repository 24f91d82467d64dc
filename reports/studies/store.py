"""A sweep's CSV file, which is also its memory: rows are appended as they come, and put in order at the end.

The file is read again before it is rewritten, so whatever its user has added by then is kept.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from ctaflow.reports.studies.keys import point_keys
from ctaflow.reports.studies.merging import merge, own_cells
from ctaflow.reports.studies.outcome import Outcome
from ctaflow.reports.studies.sheet import Sheet, read_sheet
from ctaflow.reports.studies.study import Point, Study
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.files import check_writable, write_atomically


class Store:
    """The outcomes of a study's points, and the file that holds them. Open it with `locked_store`."""

    def __init__(self, path: Path, study: Study) -> None:
        self._path, self._study, self._keys = path, study, point_keys(study)
        self._sheet = Sheet()
        self._last_written: tuple[int, int] | None = None
        self.outcomes: dict[Point, Outcome] = {}
        self.backup: Path | None = None
        """Where the file was copied to, if it held results that no longer belong to the study."""

    def synchronise(self) -> None:
        """Adds the file's reusable rows to `outcomes`, and rewrites the file with all outcomes in order."""
        merged = merge(read_sheet(self._path), self._study, self._keys, self.outcomes)
        if merged.needs_backup:
            self.backup = backup_path(self._path)
            write_atomically(self.backup, self._path.read_bytes())
        write_atomically(self._path, merged.sheet.text())
        self._sheet, self.outcomes, self._last_written = merged.sheet, merged.outcomes, self._stamp()

    def append(self, point: Point, result: Outcome) -> None:
        self.outcomes[point] = result
        if self._stamp() != self._last_written:  # Someone has saved the file, perhaps with other columns.
            self.synchronise()
            return
        row = self._sheet.spelt(own_cells(self._study, point, result, self._keys[point]))
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._sheet.line(row))
        except OSError as error:
            raise InputError(
                f"cannot write {self._path}: {error.strerror}. The same command resumes from the rows so far"
            ) from None
        self._last_written = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        """Returns the file's size and time of change, or None if the file is gone."""
        with suppress(FileNotFoundError):
            status = self._path.stat()
            return status.st_size, status.st_mtime_ns
        return None


def backup_path(path: Path) -> Path:
    """Returns the first of `NAME.previous.csv`, `NAME.previous-2.csv` and so on that doesn't exist."""
    names = (f"{path.stem}.previous{f'-{number}' if number > 1 else ''}.csv" for number in count(1))
    return next(path.parent / name for name in names if not os.path.lexists(path.parent / name))


@contextmanager
def locked_store(path: Path, study: Study) -> Iterator[Store]:
    """Opens the file for one sweep at a time. The operating system frees the lock of a killed process."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: a sweep needs a plain file, which it can resume from")
    check_writable(path)
    real = path.resolve()
    lock_path = real.with_name(f".{real.name}.lock")
    try:
        lock = filelock.FileLock(lock_path).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another sweep is writing {path}. Let it finish, or name another file") from None
    with lock:
        yield Store(path, study)
        with suppress(OSError):  # Windows can't delete a file that is open.
            lock_path.unlink()
