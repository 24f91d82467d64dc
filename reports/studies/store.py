"""A sweep's CSV file, which is also its memory: rows are appended as they come, and put in order at the end.

Each row ends in a key, a hash of all that its result depends on. A row is reused only by a point of that key.
"""

import csv
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock

from ctaflow import sim
from ctaflow.reports.studies import outcome
from ctaflow.reports.studies.outcome import Outcome
from ctaflow.reports.studies.study import Point, Study
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.files import check_writable, write_atomically
from ctaflow.sim.inputs.models import load_model, read_decoder
from ctaflow.sim.inputs.profile_files import profile_text
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.inputs.tables import csv_line

_KEY = "key"
_LAST_COLUMNS = ["status", "reason", _KEY]


class Store:
    """Open it with `locked_store`."""

    def __init__(self, path: Path, study: Study) -> None:
        self._path, self._study = path, study
        varied = (name for axis in study.axes for level in axis.levels for name in level.cells)
        names = (*(axis.name for axis in study.axes), *varied, *study.cells, *outcome.COLUMNS, _KEY)
        self.columns = tuple(dict.fromkeys(names))
        self._sources = {
            (name, cells[name]): _source_digest(name, cells[name])
            for cells in (study.cells, *(level.cells for axis in study.axes for level in axis.levels))
            for name in ("system", "model")
            if name in cells
        }
        self.backup: Path | None = None
        """Where the file was copied to, if it held results that this study has no place for."""

    def resume(self) -> dict[Point, Outcome]:
        """The points that the file has results for. From here on it holds those alone."""
        text = self._path.read_bytes().decode(errors="replace") if self._path.exists() else ""
        saved = dict(self._saved_rows(text))
        done = {}
        for point in self._study.points() if saved else ():
            if (key := self._key(point)) in saved:
                done[point] = saved[key]
        if saved.keys() - set(map(self._key, done)):
            self.backup = backup_path(self._path)
            write_atomically(self.backup, text)
        self.rewrite(done)
        return done

    def append(self, point: Point, result: Outcome) -> None:
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._line(point, result))
        except OSError as error:
            raise InputError(
                f"cannot write {self._path}: {error.strerror}. The same command resumes from the rows so far"
            ) from None

    def rewrite(self, results: Mapping[Point, Outcome]) -> None:
        lines = (self._line(point, results[point]) for point in self._study.points() if point in results)
        write_atomically(self._path, csv_line(self.columns) + "".join(lines))

    def _line(self, point: Point, result: Outcome) -> str:
        cells = result.cells() | row_inputs(self._study, point) | {_KEY: self._key(point)}
        return csv_line(cells.get(name) for name in self.columns)

    def _key(self, point: Point) -> str:
        cells = sorted(self._study.cells_at(point).items())
        # A file counts by what it holds, so that it may move but not change.
        inputs = [(name, self._sources.get((name, cell), cell)) for name, cell in cells]
        # The letter stops a spreadsheet from reading a key as a number.
        return "k" + _digest([repr((inputs, self._study.engine, _model_digest())).encode()])

    def _saved_rows(self, text: str) -> Iterator[tuple[str, Outcome]]:
        """Failed points get another try, and so does a row that a kill or a full disk cut short."""
        if not text.strip():
            return
        header, *lines = text.split("\n")
        columns = header.lstrip("\ufeff").rstrip("\r").split(",")
        if columns[-len(_LAST_COLUMNS) :] != _LAST_COLUMNS:
            raise InputError(
                f"{self._path} exists and is not a sweep's output. Move it, or name another file"
            )
        for line in lines[:-1]:
            with suppress(csv.Error, KeyError, ValueError):
                cells = dict(zip(columns, next(csv.reader([line]), []), strict=True))
                if cells["status"] == "ok":
                    yield cells[_KEY], Outcome.from_cells(cells)


def backup_path(path: Path) -> Path:
    return path.parent / f"{path.stem}.previous.csv"


def row_inputs(study: Study, point: Point) -> dict[str, str]:
    """The cells of a row that say which point it is."""
    labels = {axis.name: level.label for axis, level in zip(study.axes, point, strict=True)}
    return labels | study.cells_at(point)


@contextmanager
def locked_store(path: Path, study: Study) -> Iterator[Store]:
    """The system lets go of the lock when its process ends, however that happens."""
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
        with suppress(OSError):  # Windows keeps a file that is open
            lock_path.unlink()


def _source_digest(name: str, reference: str) -> str:
    """Of what a profile or a model holds once it is loaded, wherever its file lies."""
    text = profile_text(load_system(reference)) if name == "system" else _model_text(reference)
    return _digest([text.replace(reference, "").encode()])


def _model_text(reference: str) -> str:
    """Its MLP and, as points may differ in their scope, its whole decoder if that can be read."""
    text = repr(load_model(reference))
    with suppress(InputError):
        text += repr(read_decoder(reference))
    return text


@cache
def _model_digest() -> str:
    """Of the models' code and the presets: rows from before an upgrade or a refit are stale too."""
    folder = Path(sim.__file__).parent
    return _digest(path.read_bytes() for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
