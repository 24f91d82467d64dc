"""`lab`: measures a node within a time limit, and leaves a profile, a report and an archive to send back."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import filelock

from ctaflow.calibrate import archives
from ctaflow.calibrate.lab.measuring import measure_and_fit
from ctaflow.calibrate.lab.results import LabResults
from ctaflow.calibrate.lab.timely_fit import PROFILE
from ctaflow.reports.page import render_page
from ctaflow.reports.report import Report
from ctaflow.reports.views.lab import lab_report
from ctaflow.sim.errors import InputError, check_choice
from ctaflow.sim.inputs.files import PathLike, as_path, check_writable, write_atomically
from ctaflow.sim.inputs.profile_files import profile_text
from ctaflow.sim.inputs.profiles import PRESETS

MINUTES = (1, 24 * 60)
"""The shortest and the longest lab."""
_CLOSING_S = 8.0
"""The time that is kept for drawing the report, packing the archive, and Python's own start and end."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Lab:
    """What a lab found, and where it left its files."""

    results: LabResults
    profile: Path | None
    """The fitted profile, or None if no fit ended in time."""
    page: Path
    archive: Path

    @property
    def passed(self) -> bool:
        return self.results.passed

    def report(self) -> Report:
        """Returns the report with the verdict on the paper's claims."""
        return lab_report(self.results)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def lab(
    output: PathLike,
    *,
    minutes: float = 60,
    preset: str | None = None,
    progress: Callable[[str], None] | None = None,
    began_s: float | None = None,
) -> Lab:
    """Measures this machine into the folder `output`, most valuable steps first, within `minutes`.

    Steps that the folder already holds are not taken again. The profile and the report go into the folder,
    and the archive beside it. `preset` is the system to plan with, by default the nearest to this machine.
    `progress` gets a line for each step. The minutes count from now, or from `began_s` on `time.monotonic`.
    """
    start_s = time.monotonic() if began_s is None else began_s
    _check_options(minutes, preset)
    folder = as_path(output)
    archive = _archive_of(folder)

    def say(line: str) -> None:
        if progress:
            progress(f"[{time.monotonic() - start_s:6.1f} s] {line}")

    with _claiming(folder, archive):
        results, files = measure_and_fit(folder, preset, start_s + 60 * minutes - _CLOSING_S, say)
        made = _products(results)
        for name, content in made.items():
            write_atomically(folder / name, content)
        archives.write_archive(archive, files | made)
    say("Packed the archive")
    profile = folder / PROFILE if results.calibration else None
    return Lab(results=results, profile=profile, page=folder / "report.html", archive=archive)


def _products(results: LabResults) -> dict[str, bytes]:
    report = lab_report(results)
    texts = {"report.html": render_page(report.title, report.sections, ""), "report.json": report.to_json()}
    if results.calibration:
        texts[PROFILE] = profile_text(results.calibration.system)
    return {name: text.encode() for name, text in texts.items()}


def _check_options(minutes: float, preset: str | None) -> None:
    shortest, longest = MINUTES
    is_number = isinstance(minutes, Real) and not isinstance(minutes, bool) and math.isfinite(minutes)
    if not (is_number and shortest <= minutes <= longest):
        raise InputError(f"minutes must be a number from {shortest} to {longest:,}, not {minutes!r}")
    if preset is not None:
        check_choice("preset", preset, PRESETS)


def _archive_of(folder: Path) -> Path:
    if folder.name.endswith(archives.SUFFIX):
        raise InputError(
            f"the output is a folder, and {archives.SUFFIX} is added for its archive. Leave that out"
        )
    # A folder such as `.` has no name of its own, and resolving would follow a link to another name.
    named = folder if folder.name not in ("", "..") else Path(os.path.abspath(folder))  # noqa: PTH100
    return Path(f"{named}{archives.SUFFIX}")


@contextmanager
def _claiming(folder: Path, archive: Path) -> Iterator[None]:
    """Refuses outputs that can't be written, that hold other work, or that another lab is using."""
    check_writable(archive)
    check_writable(folder / PROFILE)
    if not (folder / "machine.csv").exists():
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} holds files that are not a lab's. Name a new or an empty folder")
        if archive.exists():
            raise InputError(
                f"{archive} is left from another lab, and would be replaced. Move it, or name another folder"
            )
    try:
        claim = filelock.FileLock(folder / ".lab.lock", blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(f"another lab is at work in {folder}") from None
    with claim:
        yield
