"""A Study: one case, and the axes along which it is varied."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import TypeAlias

from ctaflow.sim.inputs.pool_cells import POOL_COLUMNS
from ctaflow.sim.planner.metric import Metric, common_metric
from ctaflow.sim.planner.results import Engine

STRATEGY = "strategy"
VARIANT = "variant"


@dataclass(frozen=True, eq=False)
class Level:
    """One value on an axis."""

    label: str
    cells: Mapping[str, str] = field(repr=False)
    """What the level changes in the case, as cells of a case table."""
    number: float | None = None


@dataclass(frozen=True, eq=False)
class StudyAxis:
    """One thing that is varied. Numeric levels are in rising order."""

    name: str
    levels: tuple[Level, ...]
    unit: str = ""

    @property
    def is_numeric(self) -> bool:
        return all(level.number is not None for level in self.levels)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


Point: TypeAlias = tuple[Level, ...]
"""A level of each axis, in the study's order."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    """A what-if study, whose points are all combinations of the levels of its axes."""

    title: str
    description: str
    engine: Engine
    cells: Mapping[str, str]
    """The cells of a case table that all points have in common."""
    axes: tuple[StudyAxis, ...]
    """The last axis is always the strategy."""
    names_strategies: bool
    """Whether the file lists the strategies. If not, the sweep tries all that a comparison would."""
    text: str = field(repr=False)
    """The text of the study's file, which the report shows."""

    @property
    def size(self) -> int:
        return math.prod(len(axis.levels) for axis in self.axes)

    @property
    def conditions(self) -> tuple[StudyAxis, ...]:
        """Every axis except the strategy."""
        return self.axes[:-1]

    @property
    def longest_first(self) -> list[StudyAxis]:
        """The conditions, ordered by how well they suit a chart's x axis: numeric and long ones first."""
        return sorted(
            self.conditions,
            key=lambda axis: (
                not axis.is_numeric or len(axis.levels) == 1,
                -len(axis.levels),
                axis.name != "tokens",
            ),
        )

    @property
    def strategies(self) -> list[str]:
        return [level.label for level in self.axes[-1].levels]

    @cached_property
    def given_names(self) -> set[str]:
        """The name of every value that the study fixes or varies."""
        return {*self.cells, *(name for axis in self.axes for level in axis.levels for name in level.cells)}

    @property
    def is_of_capacity(self) -> bool:
        """Whether each point is a pool under traffic, and not one step."""
        return not self.given_names.isdisjoint(POOL_COLUMNS)

    @cached_property
    def scopes(self) -> set[str]:
        fixed = self.cells.get("scope", "mlp")
        for axis in self.conditions:
            if any("scope" in level.cells for level in axis.levels):
                return {level.cells.get("scope", fixed) for level in axis.levels}
        return {fixed}

    @property
    def metric(self) -> Metric:
        return common_metric(self.scopes)

    def lines(self, axis: StudyAxis) -> Iterator[tuple[dict[StudyAxis, Level], dict[Level, Point]]]:
        """Yields each line of places along `axis`.

        A line is a pair: the fixed level of every other condition, and the place at each level of `axis`.
        """
        position, others = self.conditions.index(axis), [each for each in self.conditions if each is not axis]
        for rest in product(*(other.levels for other in others)):
            places = {level: (*rest[:position], level, *rest[position:]) for level in axis.levels}
            yield dict(zip(others, rest, strict=True)), places

    def points(self) -> Iterator[Point]:
        return product(*(axis.levels for axis in self.axes))

    def cells_at(self, point: Point) -> dict[str, str]:
        return {**self.cells, **{name: cell for level in point for name, cell in level.cells.items()}}

    def row_inputs(self, point: Point) -> dict[str, str]:
        """Returns the cells that say which point a row is: the labels of its levels, and its case."""
        labels = {axis.name: level.label for axis, level in zip(self.axes, point, strict=True)}
        return labels | self.cells_at(point)
