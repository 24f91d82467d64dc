"""Keeps each measurement of `compare --measure` and `reproduce --measure` on disk as soon as it is taken.

The folder has the layout of a calibration's raw rows, so `calibrate` can fit it. A command that was
interrupted reads back what it had measured, and measures only the rest.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import get_type_hints

import msgspec

from ctaflow.calibrate.bench.detection import machine_record, this_machine
from ctaflow.calibrate.bench.journal import CASES, Journal, case_row
from ctaflow.calibrate.groups import PLANNED, SWEPT
from ctaflow.reports.traces import read_trace, write_trace
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.results import Measurement
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.cells import case_from_cells, cells_from_case, command_line
from ctaflow.sim.inputs.collisions import Destination, check_destination
from ctaflow.sim.inputs.files import PathLike, as_path, write_atomically

_DETAILS = {name: kind for name, kind in get_type_hints(Measurement).items() if name not in ("case", "trace")}
"""The fields of a Measurement that are stored as they are, with their types."""


class KeptMeasurements:
    """A folder of this machine's measurements. By default it is named for the GPUs and their driver.

    `cases.csv` has a row for each measurement. `details/` has what else a report needs, such as the samples.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self._driver = get_driver()
        machine = machine_record(self._driver)
        default = re.sub(r"[^\w.-]+", "-", f"measured-{machine.gpus}x-{machine.gpu}-{machine.driver}.rows")
        self.folder = as_path(default if folder is None else folder)
        check_destination(Destination("the measured rows", self.folder, ".csv"))
        self._journal = Journal(self.folder, machine)
        self._resumed = 0

    @property
    def note(self) -> str:
        """A sentence that says where the rows are, and how many times come from an earlier command."""
        kept = f"Each measurement is kept in {self.folder}, which `ctaflow calibrate` takes."
        if not self._resumed:
            return kept
        resumed = f"{self._resumed} were already there and were not run again."
        return f"{kept} {resumed} Delete the folder to measure afresh."

    def get(
        self,
        asked: Case,
        measure: Callable[[], Measurement],
        *,
        planned: Case | None = None,
        trace: bool = False,
    ) -> Measurement:
        """Returns the kept measurement of `asked`, or calls `measure` and keeps its result.

        `planned` is the case at the planner's own settings, if it has been planned with none of them given.
        """
        step = self._step(asked, trace)
        if self._journal.has(CASES, step) and (kept := self._read(step, asked, trace)):
            self._resumed += 1
            return kept
        run = measure()
        if not run.unfit_reason:  # A run that no fit may use is measured again next time.
            self._write(step, run)
        described = replace(run.case, system=this_machine(self._driver, run.case.system))
        source = PLANNED if planned and planned.settings == run.case.settings else SWEPT
        self._journal.add(CASES, step, [case_row(replace(run, case=described), source)])
        return run

    def _step(self, case: Case, trace: bool) -> str:
        """Names a measurement. Two nodes of one kind may share a folder, so the name covers the GPUs."""
        workload, gpus = case.workload, [gpu.uuid for gpu in self._driver.gpus()]
        identity = repr((command_line(case), workload.dims, workload.decoder, trace, gpus))
        return f"run-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def _write(self, step: str, run: Measurement) -> None:
        if run.trace is not None:
            write_trace(run.trace, self._path(step, "trace.json"))
        details = {name: getattr(run, name) for name in _DETAILS} | {"case": cells_from_case(run.case)}
        write_atomically(self._path(step, "json"), msgspec.json.encode(details))

    def _read(self, step: str, asked: Case, trace: bool) -> Measurement | None:
        """Returns None if the details are missing or damaged, so that the case is measured again."""
        try:
            stored = msgspec.json.decode(self._path(step, "json").read_bytes(), type=dict)
            return Measurement(
                case=replace(asked, settings=case_from_cells(stored["case"], system=asked.system).settings),
                trace=read_trace(self._path(step, "trace.json")) if trace else None,
                **{name: msgspec.convert(stored[name], kind) for name, kind in _DETAILS.items()},
            )
        except (OSError, KeyError, msgspec.MsgspecError, InputError):
            return None

    def _path(self, step: str, suffix: str) -> Path:
        return self.folder / "details" / f"{step}.{suffix}"
