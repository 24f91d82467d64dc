"""What one point of a study comes to, and how that stands in the cells of a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.cells import cell_text
from ctaflow.sim.inputs.columns import SETTING_COLUMNS
from ctaflow.sim.plan.estimate import TERMS
from ctaflow.sim.planner.evidence import evidence
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import best_trial

Status = Literal["ok", "failed", "skipped"]

_TERM_COLUMNS = {term: f"{term}_us" for term in TERMS}
_FLAGS = ("validated", "extrapolated", "fits")
COLUMNS = (
    *SETTING_COLUMNS,
    "predicted_us",
    "error_band",
    *_FLAGS,
    "memory_gb",
    *_TERM_COLUMNS.values(),
    "status",
    "reason",
)


@dataclass(frozen=True, slots=True)
class Outcome:
    """Its numbers are rounded as in the CSV, so a resumed sweep finds just what a fresh one does."""

    status: Status
    reason: str = ""
    """Why it failed or was skipped."""
    settings: Mapping[str, str] = field(default_factory=dict)
    latency_us: float = 0.0
    terms_us: Mapping[str, float] = field(default_factory=dict)
    band: float = 0.0
    memory_gb: float = 0.0
    validated: bool = False
    extrapolated: bool = False
    fits: bool = False

    def cells(self) -> dict[str, object]:
        if self.status != "ok":
            return {"status": self.status, "reason": self.reason}
        return {
            **self.settings,
            "predicted_us": self.latency_us,
            "error_band": self.band,
            **{name: getattr(self, name) for name in _FLAGS},
            "memory_gb": self.memory_gb,
            **{column: self.terms_us[term] for term, column in _TERM_COLUMNS.items()},
            "status": self.status,
        }

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> "Outcome":
        """For a row whose status is `ok`. Raises KeyError or ValueError if it is damaged."""
        return cls(
            "ok",
            settings={name: cells[name] for name in SETTING_COLUMNS if cells[name]},
            latency_us=values.number("predicted_us", cells["predicted_us"]),
            terms_us={term: float(cells[column]) for term, column in _TERM_COLUMNS.items()},
            band=float(cells["error_band"]),
            memory_gb=float(cells["memory_gb"]),
            validated=values.flag("validated", cells["validated"]),
            extrapolated=values.flag("extrapolated", cells["extrapolated"]),
            fits=values.flag("fits", cells["fits"]),
        )


def evaluate(case: Case, engine: Engine) -> Outcome:
    """The case at its best settings."""
    trial = best_trial(case, engine)
    result, trust = trial.estimate(engine), evidence(trial.case, engine)
    return Outcome(
        "ok",
        settings={name: cell_text(name, value) for name, value in trial.case.settings.given().items()},
        latency_us=round(float(result.latency_us), 3),
        terms_us={term: round(float(time), 3) for term, time in result.terms_us.items()},
        band=round(trust.band, 4),
        memory_gb=round(max(trial.plan.memory_bytes()) / 1e9, 4),
        validated=trust.validated,
        extrapolated=trust.extrapolated,
        fits=trial.fits,
    )


def failure(error: BaseException) -> Outcome:
    """On one line, since a row's line end is what shows that it was written whole."""
    text = str(error) if isinstance(error, CtaflowError) else f"{type(error).__name__}: {error}"
    return Outcome("failed", " ".join(text.split()))
