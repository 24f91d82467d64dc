"""Runs a lab against the clock: its steps, each in a process that can be killed, and then the fit."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ctaflow.calibrate.bench.journal import CASES, Cells
from ctaflow.calibrate.bench.kernels import UnfitTimeError, WrongResultError
from ctaflow.calibrate.bench.steps import Benchmark, calibration_steps
from ctaflow.calibrate.lab.agenda import Agenda
from ctaflow.calibrate.lab.checks import Survey, checking_steps, survey
from ctaflow.calibrate.lab.planners import Planners
from ctaflow.calibrate.lab.records import PREDICTED, LabFolder
from ctaflow.calibrate.lab.results import Attempt, LabResults, Outcome
from ctaflow.calibrate.lab.timely_fit import FIT_S, cost_s, fit_by
from ctaflow.calibrate.lab.worker import DeadlineError, Worker
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError, HardwareError, InputError

Say = Callable[[str], None]
"""A callback that gets a line of progress."""

_SURVEY_S = 150.0
"""How long CUDA may take to start on a cold machine, together with a kernel's self-check."""
_PLAN_WAIT_S = 8.0
"""How long the GPUs may idle for a step's plan. Some whole models take a minute to plan."""
_BARE_FIT_S = 12.0
"""The time to stop the worker, to start the fit's processes, and to fit the benchmarks of mechanisms."""
_FIT_MARGIN, _MOST_FIT_SHARE = 1.5, 0.3
"""The fit gets this multiple of its estimated time, but no more than this share of the lab's."""


def measure_and_fit(
    folder: Path, preset: str | None, deadline_s: float, say: Say
) -> tuple[LabResults, dict[str, bytes]]:
    """Measures what `folder` lacks and fits all its rows, by `deadline_s` on the clock of `time.monotonic`.

    Returns the results, and the tables to send back by their names.
    """
    if sys.platform != "linux":
        raise HardwareError("a lab needs Linux and an NVIDIA GPU")
    worker, lab_s = Worker(), deadline_s - time.monotonic()
    try:
        found = _survey(worker, preset, min(lab_s, _SURVEY_S))
        steps = [
            *checking_steps(found, lab_s),
            *calibration_steps(found.system, found.linked, folder.absolute()),
        ]
        records = LabFolder(folder, found, steps)
        say(
            f"Found {found.machine.gpus} x {found.gpu.name}, planned for as {found.system.name}. "
            f"{len(records.pending())} of {len(steps)} steps are left to take."
        )
        _StepTaker(worker, records, found, deadline_s, say).take_all()
    finally:
        worker.stop()
    tables = records.raw_rows()
    cases = tables[CASES]
    say(f"Fitting {len(cases)} cases and the benchmarks, in about {sum(map(cost_s, cases)):.0f} s")
    calibration, notes = fit_by(deadline_s, found.system, tables)
    say(" ".join(notes) or "Fitted every row")
    return records.results(calibration, notes), records.files()


def _survey(worker: Worker, preset: str | None, seconds: float) -> Survey:
    try:
        found: Survey = worker.call(partial(survey, preset), seconds)
    except DeadlineError:
        raise HardwareError(f"CUDA had not started after {seconds:.0f} s. Try `ctaflow doctor`") from None
    return found


class _StepTaker:
    """Takes a folder's pending steps until only the time for the fit is left."""

    def __init__(
        self, worker: Worker, records: LabFolder, found: Survey, deadline_s: float, say: Say
    ) -> None:
        self._worker, self._records, self._deadline_s, self._say = worker, records, deadline_s, say
        self._most_fit_s = _MOST_FIT_SHARE * (deadline_s - time.monotonic())
        self._fit_s = sum(map(cost_s, records.raw_rows()[CASES]))
        self._agenda = Agenda(records.pending(), self._left_s, records.lost())
        self._planners = Planners(self._agenda.pending, found.gpu, found.linked)
        self._leftovers: str | None = None
        """The stage whose state is still in the worker, if that must not be there for other stages."""

    @property
    def _left_s(self) -> float:
        reserved_s = min(_BARE_FIT_S + _FIT_MARGIN * self._fit_s, max(self._most_fit_s, _BARE_FIT_S))
        return self._deadline_s - reserved_s - time.monotonic()

    def take_all(self) -> None:
        try:
            self._planners.start()
            while step := self._agenda.next_step(self._left_s, self._planners.unready()):
                began_s = time.monotonic()
                self._ready_worker(step)
                if self._planners.wait_for(step, min(_PLAN_WAIT_S, self._left_s)):
                    self._take(step, began_s)
                else:
                    self._agenda.spend(step, time.monotonic() - began_s)
                    self._say(f"{step.stage}: {_subject(step)}: put off until it is planned and compiled")
        finally:
            self._planners.stop()

    def _ready_worker(self, step: Benchmark) -> None:
        if self._leftovers not in (None, step.stage):
            self._worker.stop()
        # Loads leave peer mappings behind, and partitions in processes an MPS daemon.
        is_untidy = step.stage == "health" or bool(step.case and step.case.sms and step.ranks)
        self._leftovers = step.stage if is_untidy else None
        self._worker.start()

    def _take(self, step: Benchmark, began_s: float) -> None:
        subject, waited_s = _subject(step), time.monotonic() - began_s
        outcome, detail, rows = self._attempt(step)
        if outcome in ("failed", "hung", "out of time"):
            self._worker.stop()
        seconds = round(time.monotonic() - began_s, 1)
        attempt = Attempt(stage=step.stage, subject=subject, outcome=outcome, seconds=seconds, detail=detail)
        self._records.add(step, attempt, rows)
        self._agenda.record(step, outcome, seconds)
        waited = f", of which {waited_s:.1f} s waiting for its plan or a new worker" * (waited_s >= 0.1)
        self._say(
            f"{step.stage}: {subject}: {outcome} after {seconds:.1f} s{waited}{detail and f': {detail}'}"
        )

    def _attempt(self, step: Benchmark) -> tuple[Outcome, str, list[Cells]]:
        limit_s = self._agenda.limit_s(step)
        given_s = min(limit_s, self._left_s)
        try:
            planned, cells = self._plan(step)
            outcome, detail, rows = self._worker.call(partial(take_step, step, planned), given_s)
        except DeadlineError:
            return "hung" if given_s == limit_s else "out of time", "", []
        except CtaflowError as error:
            return "left out" if isinstance(error, InputError) else "failed", str(error), []
        rows = [{**row, **cells} for row in rows]
        self._fit_s += sum(cost_s(row) for row in rows if step.table == CASES)
        return outcome, detail, rows

    def _plan(self, step: Benchmark) -> tuple[Case | None, Cells]:
        """Returns the step's case at the planner's settings, and the cells that planning adds to its row."""
        if step.case is None:
            return None, {}
        plan = self._planners.plan(step)
        cells = {PREDICTED: round(plan.predicted_us, 1), FIT_S: max(round(plan.fit_s, 2), 0.01)}
        return replace(step.case, settings=plan.settings), cells if step.table == CASES else {}


def take_step(step: Benchmark, planned: Case | None) -> tuple[Outcome, str, list[Cells]]:
    """Takes a step in the worker. An error that this raises may have left the process unusable."""
    try:
        return "done", "", step.rows(get_driver(), planned)
    except WrongResultError as error:
        return "wrong", str(error), []
    except UnfitTimeError as error:
        return "left out", str(error), []


def _subject(step: Benchmark) -> str:
    if (case := step.case) is None:
        return step.name
    workload, settings = case.workload, case.settings.given()
    what = workload.model or "-".join(map(str, dict.fromkeys(workload.dims)))
    layers = f" (depth {workload.blocks if workload.decoder else workload.depth})"
    devices = (
        f"{case.devices} x {case.sms} SMs" if case.sms else f"{case.devices} GPU{'s' * (case.devices > 1)}"
    )
    given = "".join(f" {name}={value}" for name, value in settings.items() if name != "strategy")
    share = "one GPU's share of " * (case.as_device is not None)
    return f"{settings['strategy']}{given}, {what}{layers}, {workload.tokens} tokens, {share}{devices}"
