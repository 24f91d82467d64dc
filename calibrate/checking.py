"""Predicts measured rows, and condenses their errors into the records that a System keeps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ctaflow.calibrate.groups import group_of
from ctaflow.calibrate.holdout import was_fitted
from ctaflow.calibrate.measurements import MeasuredCase
from ctaflow.calibrate.results import CheckedRow, Errors, Progress
from ctaflow.sim.hardware.records import Accuracy
from ctaflow.sim.inputs.files import located
from ctaflow.sim.planner.evidence import Kind, kind_of
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import best_trial

_ROWS_FOR_A_BAND = 20
"""With fewer, a 90th percentile says little."""


def check_rows(rows: Sequence[MeasuredCase], engine: Engine, progress: Progress) -> Iterator[CheckedRow]:
    """Predicts each row, at the best values of any settings that it leaves open."""
    for done, row in enumerate(rows, 1):
        with located(row.where):
            trial = best_trial(row.case, engine)
            predicted_us = trial.latency_us(engine)
        yield CheckedRow(
            case=trial.case,
            group=group_of(trial.case, row.source).name,
            source=row.source,
            measured_us=row.latency_us,
            predicted_us=predicted_us,
            held_out=not was_fitted(row.case.workload, row.case.system),
        )
        progress("Predicting the measured rows", done, len(rows))


def accuracy_records(simulated: Sequence[CheckedRow], analytic: Sequence[CheckedRow]) -> tuple[Accuracy, ...]:
    """One for each kind of held-out row, given the rows of one GPU as each engine predicts them."""
    by_kind, analytic_by_kind = _held_out_by_kind(simulated), _held_out_by_kind(analytic)
    records = []
    for kind, rows in sorted(by_kind.items()):
        errors = Errors.of([row.error for row in rows])
        records.append(
            Accuracy(
                **kind._asdict(),
                rows=errors.rows,
                mean=round(errors.mean, 4),
                worst=round(errors.worst, 4),
                band=_band(kind, by_kind),
                analytic_band=_band(kind, analytic_by_kind),
                sources=tuple(sorted({row.source for row in rows} - {""})),
            )
        )
    return tuple(records)


def _held_out_by_kind(rows: Sequence[CheckedRow]) -> dict[Kind, list[CheckedRow]]:
    by_kind = defaultdict(list)
    for row in rows:
        if row.held_out:
            by_kind[kind_of(row.case)].append(row)
    return by_kind


def _band(kind: Kind, by_kind: dict[Kind, list[CheckedRow]]) -> float:
    """The largest 90th percentile of ever wider pools of this GPU's rows, up to one that has enough."""
    on_link = [other for other in by_kind if other.link == kind.link]
    with_kernel = [other for other in on_link if other.kernel == kind.kernel]
    alone = [other for other in by_kind if other.link == "none" != kind.link]
    band = 0.0
    for pool in ([kind], with_kernel, on_link, on_link + alone):
        errors = Errors.of([row.error for other in pool for row in by_kind[other]])
        band = max(band, errors.p90)
        if errors.rows >= _ROWS_FOR_A_BAND:
            break
    return round(band, 4)
