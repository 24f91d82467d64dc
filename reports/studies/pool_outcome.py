"""Evaluates one point of a study of capacity, and converts the outcome to and from the cells of a CSV row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ctaflow.reports.studies.outcome import PACKED, Outcome
from ctaflow.sim.case import Case
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.cells import cell_text
from ctaflow.sim.inputs.columns import SETTING_COLUMNS
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import omission
from ctaflow.sim.pool.results import PoolResult
from ctaflow.sim.pool.search import TooBigError, capacity

_DEPLOYED = "deployed_"
_OF_A_LAYOUT = ("layout", "replicas", "batch_tokens", "requests_per_s", "p99_us")
_FIGURES = (
    *_OF_A_LAYOUT,
    *("p50_us", "mean_us", "tokens_per_s", "cost_per_million_tokens", "saturation_per_s", "too_long_share"),
    *("deployed", *(_DEPLOYED + name for name in _OF_A_LAYOUT)),
)
POOL_RESULT_COLUMNS = (*SETTING_COLUMNS, *_FIGURES, "error_band", "status", "reason", *PACKED)


@dataclass(frozen=True, slots=True)
class PoolOutcome(Outcome):
    """A strategy's best deployment at one point.

    The columns that start with `deployed_` are those of its best that an engine offers.
    """

    figures: Mapping[str, Any] = field(default_factory=dict)
    """The row's results by column. One that is missing or infinite is None."""

    def cells(self) -> dict[str, object]:
        return {**self.settings, **self.figures, "error_band": self.band, "status": self.status}

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> "PoolOutcome":
        """Reads a row whose status is `ok`. Raises KeyError or ValueError if the row is damaged."""
        if not all(cells[name] for name in ("layout", "replicas", "requests_per_s")):
            raise ValueError("the row has no result")
        return cls(
            "ok",
            settings={name: cells[name] for name in SETTING_COLUMNS if cells.get(name)},
            band=float(cells["error_band"]),
            figures={name: _typed(name, cells[name]) if cells[name] else None for name in _FIGURES},
        ).with_packed(cells)


def _typed(name: str, cell: str) -> object:
    if name == "deployed":
        return values.flag(name, cell)
    if name.endswith("layout"):
        return cell
    return values.count(name, cell) if name.endswith(("replicas", "batch_tokens")) else float(cell)


def evaluate_pool(case: Case, arguments: Mapping[str, Any], engine: Engine, *, named: bool) -> Outcome:
    """A strategy that a comparison would leave out, or that doesn't fit, is skipped unless it is `named`."""
    if not named and (reason := omission(case, str(case.settings.strategy))):
        return Outcome("skipped", reason)
    try:
        found = capacity(case, **arguments, engine=engine)
    except TooBigError as error:
        return Outcome("failed" if named else "skipped", str(error))
    best = found.results[0]
    offered = _figures(found.baseline) if found.baseline else {}
    return PoolOutcome(
        "ok",
        settings={name: cell_text(name, value) for name, value in best.case.settings.given().items()},
        band=round(best.evidence.band, 4),
        uncertainty=best.uncertainty(found.goal),
        deployed_uncertainty=found.baseline.uncertainty(found.goal) if found.baseline else None,
        figures=_figures(best) | {_DEPLOYED + name: offered.get(name) for name in _OF_A_LAYOUT},
    )


def _figures(result: PoolResult) -> dict[str, object]:
    attained = result.attainment
    numbers = {
        "requests_per_s": result.rate,
        **{
            name: getattr(result, name) if attained.keeps_up else None
            for name in ("p99_us", "p50_us", "mean_us")
        },
        "tokens_per_s": result.tokens_per_s,
        "cost_per_million_tokens": result.cost_per_million_tokens,
        "saturation_per_s": attained.most_rate if attained.times.too_long < 1 else None,
        "too_long_share": attained.times.too_long,
    }
    return {
        "layout": str(result.layout),
        "replicas": result.replicas,
        "batch_tokens": result.batch_tokens,
        **{name: None if x is None or math.isinf(x) else float(f"{x:.6g}") for name, x in numbers.items()},
        "deployed": result.deployed,
    }
