"""A time for each row of a case table, predicted or measured, in the table's order."""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeAlias

from ctaflow.reports.measuring import measure_at_best, objection
from ctaflow.reports.studies.outcome import Outcome, evaluate, failure
from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError, StallError
from ctaflow.sim.inputs.cases import CaseTable
from ctaflow.sim.planner import resolve
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.processes import processes

_SAMPLE_S = 0.5
"""Rows run in this process for this long at first, to learn how long a row takes."""
_WORTH_PROCESSES_S = 4.0
"""The remaining work that pays for starting worker processes: a few times their start-up."""
_CHUNK_S = 0.2
"""Sending a row alone to a process costs more than predicting a simple one."""


@dataclass(frozen=True)
class RowTime:
    """What one row of the table comes to."""

    time_us: float | None
    """None for a row that failed."""
    notes: tuple[str, ...] = ()
    """What a reader must know of the time, or why there is none."""
    wrong: bool = False
    """Whether a run stalled, was wrong or used the fallback kernel, as opposed to being refused."""


RowTimes: TypeAlias = Generator[RowTime, None, None]


def predict_rows(table: CaseTable, *, engine: Engine = "des", jobs: int | None = None) -> RowTimes:
    """A long table moves to `jobs` processes, by default one a core. The times are the same either way."""
    with closing(_outcomes([row.case for row in table.rows], engine, jobs)) as outcomes:
        for outcome in outcomes:
            if outcome.status == "ok":
                yield RowTime(outcome.latency_us, tuple(_cautions(outcome)))
            else:
                yield RowTime(None, (outcome.reason,))


def _outcomes(cases: Sequence[Case], engine: Engine, jobs: int | None) -> Generator[Outcome, None, None]:
    spent_s = 0.0
    for done, case in enumerate(cases, 1):
        start_s = time.process_time()
        outcome = _outcome(case, engine)
        spent_s += time.process_time() - start_s
        yield outcome
        row_s = spent_s / done
        if jobs != 1 and spent_s > _SAMPLE_S and row_s * (len(cases) - done) > _WORTH_PROCESSES_S:
            yield from _on_cores(cases[done:], engine, jobs, chunk=math.ceil(_CHUNK_S / row_s))
            return


def _on_cores(cases: Sequence[Case], engine: Engine, jobs: int | None, chunk: int) -> Iterator[Outcome]:
    with processes(jobs) as executor:
        # Not `executor.map`: on Ctrl-C it cancels its futures, and loky then prints a traceback.
        chunks = (cases[start : start + chunk] for start in range(0, len(cases), chunk))
        for future in [executor.submit(_chunk_outcomes, each, engine) for each in chunks]:
            yield from future.result()


def _chunk_outcomes(cases: Sequence[Case], engine: Engine) -> list[Outcome]:
    return [_outcome(case, engine) for case in cases]


def _outcome(case: Case, engine: Engine) -> Outcome:
    try:
        return evaluate(case, engine)
    except CtaflowError as error:
        return failure(error)


def _cautions(outcome: Outcome) -> Iterator[str]:
    if not outcome.fits:
        yield "does not fit in memory"
    if outcome.extrapolated:
        yield "an extrapolation beyond the sizes that were measured"
    if not outcome.validated:
        yield "unvalidated: no measured rows match"


def measure_rows(table: CaseTable, *, engine: Engine = "des") -> RowTimes:
    """A row that can't run, or whose time says nothing about its strategy, gets the reason in its place."""
    for row in table.rows:
        try:
            run = measure_at_best(row.case, resolve(row.case, engine))
        except CtaflowError as error:
            yield RowTime(None, (str(error),), wrong=isinstance(error, StallError))
            continue
        if reason := objection(run):
            # Left out of the table, since a fit would otherwise take it for a measurement.
            yield RowTime(None, (f"took {run.latency_us:.1f} µs, but {reason}",), wrong=True)
        else:
            yield RowTime(round(run.latency_us, 3), run.notes)
