"""The outcome of every point of a study, as rows, contests and crossovers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ctaflow.reports.studies.findings import Contest, Crossover, contests, crossovers
from ctaflow.reports.studies.outcome import Outcome
from ctaflow.reports.studies.study import Point, Study


@dataclass(frozen=True, kw_only=True, eq=False)
class StudyResults:
    """A study with the outcome of every point, which the file `csv` holds too."""

    study: Study
    outcomes: Mapping[Point, Outcome] = field(repr=False)
    csv: Path
    resumed: int
    """How many points were read from the CSV and not run again."""
    backup: Path | None
    """The copy of the earlier CSV, if it held results that no longer belong to the study."""

    @cached_property
    def rows(self) -> list[dict[str, object]]:
        """A row for each point, with its results and numeric axes as numbers, ready for a data frame."""
        return [
            {**self.study.row_inputs(point), **outcome.cells(), **self._numbers(point)}
            for point, outcome in self.outcomes.items()
        ]

    @property
    def failures(self) -> int:
        """How many points failed. Each has its reason in `rows`."""
        return sum(outcome.status == "failed" for outcome in self.outcomes.values())

    @cached_property
    def contests(self) -> Mapping[Point, Contest]:
        """The ranking of the strategies at each place, which is a level of every other axis.

        It ranks by one step's latency, so a study of capacity has none.
        """
        return {} if self.study.is_of_capacity else contests(self.outcomes)

    @cached_property
    def crossovers(self) -> list[Crossover]:
        """Where the fastest strategy changes, along the longest numeric axis first."""
        return crossovers(self.study, self.contests)

    def _numbers(self, point: Point) -> dict[str, object]:
        return {
            axis.name: int(level.label) if level.label.isdigit() else level.number
            for axis, level in zip(self.study.axes, point, strict=True)
            if axis.is_numeric
        }
