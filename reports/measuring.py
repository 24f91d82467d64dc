"""Measures the strategies of a comparison, and says what the measurements show."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ctaflow.reports import words
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import CtaflowError, InputError
from ctaflow.sim.planner import latency_us
from ctaflow.sim.planner.kernel_speed import BAD_PICK
from ctaflow.sim.planner.results import Comparison, Prediction

if TYPE_CHECKING:
    from ctaflow.runtime.results import Measurement


@dataclass(frozen=True, eq=False)
class MeasuredComparison:
    """What came of running each strategy, by its name."""

    runs: Mapping[str, Measurement]
    predicted_us: Mapping[str, float]
    """At the settings that were measured."""
    skipped: Mapping[str, str]
    """Why a strategy couldn't run."""

    @property
    def correct(self) -> bool:
        return all(run.correct for run in self.runs.values())

    @property
    def counted_us(self) -> dict[str, float]:
        """The times that may enter a verdict, fastest first."""
        counted = {name: run.latency_us for name, run in self.runs.items() if not objection(run)}
        return dict(sorted(counted.items(), key=lambda item: item[1]))

    @property
    def verdict(self) -> str:
        left_out = [
            f"{name} is left out: {why}." for name, run in self.runs.items() if (why := objection(run))
        ]
        return " ".join([self._winner(), *left_out, *self._weakened()])

    def _weakened(self) -> Iterator[str]:
        """How cuBLAS's clusters fall on a partition differs between GPUs, so only a run shows the worst."""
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
        first, second = (self.runs[name] for name in list(self.counted_us)[:2])
        lead = 1 - first.latency_us / second.latency_us
        if lead <= max(first.spread, second.spread):
            return f"Measured, {first.strategy} and {second.strategy} tie: the gap is within their spread."
        margin = f"{words.percent(lead)} less latency than {second.strategy}"
        return f"Measured, {first.strategy} wins, with {margin}."


def objection(run: Measurement) -> str | None:
    """Why a time says nothing about its strategy, if that is so."""
    if not run.correct:
        return "its result was wrong"
    return "it ran on the fallback kernel, which is slow whatever the strategy" if run.fallback else None


def measure_at_best(case: Case, planned: Case, **options: Any) -> Measurement:
    """A pipeline runs as planned. A baseline gets a measured sweep of the settings that `case` leaves open,
    so that no error of the model can weaken it. `options` are those of `runtime.measure`.
    """
    from ctaflow import runtime  # a comparison that measures nothing never loads it

    if planned.settings.tile is not None:
        return runtime.measure(planned, **options)
    given = case.settings.given().keys() | {"strategy"}
    kept = {name: getattr(planned.settings, name) for name in given}
    return runtime.measure_best(replace(planned, settings=Settings(**kept)), **options)


def _measure(case: Case, result: Prediction) -> Measurement:
    if not result.fits:
        raise InputError(f"{result.strategy} does not fit in memory")
    return measure_at_best(case, result.case)


def measure_comparison(
    comparison: Comparison, *, progress: Callable[[int, int], None] | None = None
) -> MeasuredComparison:
    """Runs every strategy. One that can't run is skipped with its reason; if none can, that is raised."""
    runs, predicted_us, errors = {}, {}, {}
    for done, result in enumerate(comparison.results):
        if progress:
            progress(done, len(comparison.results))
        try:
            runs[result.strategy] = run = _measure(comparison.case, result)
        except CtaflowError as error:
            errors[result.strategy] = error
        else:
            predicted_us[result.strategy] = latency_us(run.case, result.engine)
    if not runs:
        raise errors[comparison.results[0].strategy]
    return MeasuredComparison(runs, predicted_us, {name: str(error) for name, error in errors.items()})
