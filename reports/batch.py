"""Predicts or measures a time for each row of a case table, in the table's order."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from ctaflow.reports.measuring import measure_at_best, objection
from ctaflow.reports.studies.outcome import DETAILS, TERM_COLUMNS, failure, outcome_of
from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError, is_failed_run
from ctaflow.sim.inputs.cases import CaseTable
from ctaflow.sim.inputs.tables import safe_cell
from ctaflow.sim.planner import resolve
from ctaflow.sim.planner.evidence import evidence
from ctaflow.sim.planner.prediction import trial_notes, unused_settings
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import best_trial
from ctaflow.sim.processes import processes

_SAMPLE_S = 0.5
"""The first rows run in this process for this many seconds, to learn how long a row takes."""
_WORTH_PROCESSES_S = 4.0
"""Workers start only if this many seconds of work remain, which is a few times their start-up."""
_CHUNK_S = 0.2
"""Rows go to a worker in chunks of this much work, since sending one costs more than predicting it."""


@dataclass(frozen=True)
class RowTime:
    """The predicted or measured time of one row of the table."""

    time_us: float | None
    """The time is None for a row that failed."""
    notes: tuple[str, ...] = ()
    """The caveats on the time or, for a row that failed, the reason."""
    wrong: bool = False
    """Whether a run stalled, was wrong or used the fallback kernel, as opposed to being refused."""
    details: Mapping[str, object] = field(default_factory=dict)
    """The cells that a sweep would write for this prediction, if the table is a sweep's output."""


RowTimes: TypeAlias = Generator[RowTime, None, None]
_Predict: TypeAlias = Callable[[Case], RowTime]


def predict_rows(table: CaseTable, *, engine: Engine = "des", jobs: int | None = None) -> RowTimes:
    """Predicts each row. A long table moves to `jobs` processes, by default one for each core.

    A sweep's output has the terms and other details of its earlier predictions. Each row's `cells` get those
    of its new prediction before its time is yielded, and lose any that only a sweep can work out.
    """
    outdated = _sweep_columns(table)
    predict = partial(_predict, engine=engine, detailed=bool(outdated))
    with closing(_predict_all([row.case for row in table.rows], predict, jobs)) as times:
        for row, predicted in zip(table.rows, times, strict=True):
            row.cells.update({name: safe_cell(predicted.details.get(name)) for name in outdated})
            yield predicted


def _sweep_columns(table: CaseTable) -> list[str]:
    """Returns the columns in which a sweep described its predictions, if a sweep wrote the table.

    A user's own table may well have a `status` or a `link_us`, but hardly a predicted time and several terms.
    """
    terms = set(table.columns).intersection(TERM_COLUMNS.values())
    is_sweep = "predicted_us" in table.columns and len(terms) > 1
    return [name for name in (*DETAILS, "key") if is_sweep and name in table.columns]


def _predict_all(cases: Sequence[Case], predict: _Predict, jobs: int | None) -> RowTimes:
    spent_s = 0.0
    for done, case in enumerate(cases, 1):
        start_s = time.process_time()
        predicted = predict(case)
        spent_s += time.process_time() - start_s
        yield predicted
        row_s = spent_s / done
        if jobs != 1 and spent_s > _SAMPLE_S and row_s * (len(cases) - done) > _WORTH_PROCESSES_S:
            yield from _on_cores(cases[done:], predict, jobs, chunk=math.ceil(_CHUNK_S / row_s))
            return


def _on_cores(cases: Sequence[Case], predict: _Predict, jobs: int | None, chunk: int) -> Iterator[RowTime]:
    with processes(jobs) as executor:
        # `executor.map` would cancel its futures on Ctrl-C, and loky would then print a traceback.
        chunks = (cases[start : start + chunk] for start in range(0, len(cases), chunk))
        for future in [executor.submit(_predict_chunk, each, predict) for each in chunks]:
            yield from future.result()


def _predict_chunk(cases: Sequence[Case], predict: _Predict) -> list[RowTime]:
    return [predict(case) for case in cases]


def _predict(case: Case, *, engine: Engine, detailed: bool) -> RowTime:
    """Gives the time and the notes of `predict`, without the rest of its report, which takes far longer."""
    try:
        trial = best_trial(case, engine)
        latency_us, trust = float(trial.estimate(engine).latency_us), evidence(trial.case, engine)
        notes = [*unused_settings(case, trial.case), *trial_notes(trial, engine)]
    except CtaflowError as error:
        failed = failure(error)
        return RowTime(None, (failed.reason,), details=failed.cells())
    if trust.extrapolated:
        notes.append("an extrapolation beyond the sizes that were measured")
    if not trust.validated:
        notes.append("unvalidated: no measured rows match")
    details = outcome_of([trial], engine).cells() if detailed else {}
    return RowTime(round(latency_us, 3), tuple(notes), details=details)


def measure_rows(table: CaseTable, *, engine: Engine = "des", processes: bool = False) -> RowTimes:
    """Measures each row. A row that can't run, is wrong or ran the fallback kernel gets only the reason."""
    for row in table.rows:
        try:
            run = measure_at_best(row.case, resolve(row.case, engine), processes=processes)
        except CtaflowError as error:
            yield RowTime(None, (str(error),), wrong=is_failed_run(error))
            continue
        if reason := objection(run):
            # The time stays out of the table, since a fit would otherwise take it for a measurement.
            yield RowTime(
                None, (f"took {run.latency_us:.1f} µs, but {reason}",), wrong=run.fallback or not run.correct
            )
        else:
            yield RowTime(round(run.latency_us, 3), (*unused_settings(row.case, run.case), *run.notes))
