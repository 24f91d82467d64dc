"""Measures the strategies of a comparison, and says what the measurements show."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ctaflow.reports import words
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import CtaflowError, InputError, is_failed_run
from ctaflow.sim.planner import latency_us
from ctaflow.sim.planner.kernel_speed import BAD_PICK
from ctaflow.sim.planner.results import Comparison, Prediction

if TYPE_CHECKING:
    from ctaflow.reports.keeping import KeptMeasurements
    from ctaflow.runtime.results import Measurement


@dataclass(frozen=True, eq=False)
class MeasuredComparison:
    """The outcome of running each strategy of a comparison. The mappings are by `Prediction.name`."""

    runs: Mapping[str, Measurement]
    predicted_us: Mapping[str, float]
    """The predicted latency at the settings that were measured, which a sweep may have changed."""
    skipped: Mapping[str, str]
    """The reason for each strategy that could not run."""
    notes: tuple[str, ...] = ()
    failed: bool = False
    """Whether a skipped strategy started, and then stalled or faulted."""

    @property
    def correct(self) -> bool:
        return not self.failed and all(run.correct for run in self.runs.values())

    @property
    def counted_us(self) -> dict[str, float]:
        """The measured times, fastest first, without the runs that `objection` discards."""
        counted = {name: run.latency_us for name, run in self.runs.items() if not objection(run)}
        return dict(sorted(counted.items(), key=lambda item: item[1]))

    @property
    def verdict(self) -> str:
        left_out = [
            f"{name} is left out: {why}." for name, run in self.runs.items() if (why := objection(run))
        ]
        return " ".join([self._winner(), *left_out, *self._weakened()])

    def _weakened(self) -> Iterator[str]:
        """Yields a warning for each losing baseline on partitions that was far slower than predicted.

        How cuBLAS's clusters fit a partition differs from GPU to GPU, so only a run shows a bad fit.
        """
        for name, time_us in list(self.counted_us.items())[1:]:
            case, slower = self.runs[name].case, time_us / self.predicted_us[name]
            if case.sms is not None and case.settings.tile is None and slower > BAD_PICK:
                yield (
                    f"{name} took {words.percent(slower - 1)} longer than predicted. cuBLAS has likely "
                    "picked badly for a partition, which flatters any gain over it."
                )

    def _winner(self) -> str:
        if len(self.counted_us) < 2:
            return "Too few strategies were measured to name a winner."
        winner, runner_up = list(self.counted_us)[:2]
        first, second = self.runs[winner], self.runs[runner_up]
        lead = 1 - first.latency_us / second.latency_us
        if lead <= max(first.spread, second.spread):
            return f"Measured, {winner} and {runner_up} tie: the gap is within their spread."
        margin = f"{words.percent(lead)} less latency than {runner_up}"
        return f"Measured, {winner} wins, with {margin}."


def objection(run: Measurement) -> str | None:
    """Returns the reason to discard a run's time (a wrong result, the fallback kernel or a slow host).

    A time whose result could not be checked still counts.
    """
    return run.unfit_reason if run.fallback or run.distortion or not run.correct else None


def measure_at_best(case: Case, planned: Case, **options: Any) -> Measurement:
    """Measures a pipeline as planned, and a baseline at the best of a measured sweep.

    The sweep covers the settings that `case` leaves open, so that no error of the models can weaken a
    baseline. `options` are those of `runtime.measure`.
    """
    from ctaflow import runtime  # A comparison that measures nothing never loads the runtime.

    if planned.settings.tile is not None:
        return runtime.measure(planned, **options)
    return runtime.measure_best(_to_measure(case, planned), **options)


def _to_measure(case: Case, planned: Case) -> Case:
    """Returns the planned case, with a baseline's open settings left for a measured sweep to choose."""
    if planned.settings.tile is not None:
        return planned
    # A decoder's layout is what its row in the ranking stands for, so the sweep keeps that.
    given = (
        case.settings.given().keys()
        | {"strategy"}
        | ({"split", "groups"} if case.workload.decoder else set())
    )
    return replace(planned, settings=Settings(**{name: getattr(planned.settings, name) for name in given}))


def _measure(case: Case, result: Prediction, kept: KeptMeasurements | None) -> Measurement:
    if not result.fits:
        raise InputError(f"{result.name} does not fit in memory")
    measure = partial(measure_at_best, case, result.case)
    if kept is None:
        return measure()
    planned_freely = case.settings.given().keys() <= {"strategy"}
    return kept.get(_to_measure(case, result.case), measure, planned=result.case if planned_freely else None)


def measure_comparison(
    comparison: Comparison,
    *,
    kept: KeptMeasurements | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> MeasuredComparison:
    """Runs every strategy that `kept` has no measurement of.

    A strategy that can't run is skipped with its reason. If none can, the first one's error is raised.
    """
    runs, predicted_us, errors = {}, {}, {}
    for done, result in enumerate(comparison.results):
        if progress:
            progress(done, len(comparison.results))
        try:
            runs[result.name] = run = _measure(comparison.case, result, kept)
        except CtaflowError as error:
            errors[result.name] = error
        else:
            predicted_us[result.name] = latency_us(run.case, result.engine)
    if not runs:
        raise errors[comparison.results[0].name]
    skipped = {name: str(error) for name, error in errors.items()}
    failed = any(map(is_failed_run, errors.values()))
    return MeasuredComparison(runs, predicted_us, skipped, (kept.note,) if kept else (), failed)
