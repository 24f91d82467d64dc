"""Evaluates one point of a study, and converts the outcome to and from the cells of a CSV row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import log1p
from typing import Literal, Self

from ctaflow.reports.studies.packing import packed, unpacked
from ctaflow.sim.analytic import peak_us
from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.cells import cell_text
from ctaflow.sim.inputs.columns import SETTING_COLUMNS
from ctaflow.sim.plan.estimate import TERMS
from ctaflow.sim.planner.evidence import evidence
from ctaflow.sim.planner.intervals import Uncertainty
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import best_trial, best_trials, omission
from ctaflow.sim.planner.sensitivity import uncertainty
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.planner.utilisation import attention_us

Status = Literal["ok", "failed", "skipped"]

TERM_COLUMNS = {term: f"{term}_us" for term in TERMS}
_FLAGS = ("validated", "extrapolated", "fits")
_OF_DECODERS = ("peak_share", "attention_us", "deployed_us")
PACKED = ("uncertainty", "deployed_uncertainty")
DETAILS = (
    "error_band",
    *_FLAGS,
    "memory_gb",
    *_OF_DECODERS,
    *TERM_COLUMNS.values(),
    "status",
    "reason",
    *PACKED,
)
"""The columns that go with a row's `predicted_us`, and hold only for that prediction."""
COLUMNS = (*SETTING_COLUMNS, "predicted_us", *DETAILS)


@dataclass(frozen=True, slots=True)
class Outcome:
    """The prediction for one point, or the reason that it has none.

    The numbers are rounded as in the CSV, so that a resumed sweep reports exactly what a fresh one does.
    """

    status: Status
    reason: str = ""
    """Why the point failed or was skipped."""
    settings: Mapping[str, str] = field(default_factory=dict)
    latency_us: float = 0.0
    terms_us: Mapping[str, float] = field(default_factory=dict)
    band: float = 0.0
    memory_gb: float = 0.0
    validated: bool = False
    extrapolated: bool = False
    fits: bool = False
    peak_share: float | None = None
    attention_us: float | None = None
    deployed_us: float | None = None
    """The strategy's latency as a serving engine offers it, if one does. Only a decoder has one."""
    uncertainty: Uncertainty = field(default_factory=Uncertainty, repr=False)
    deployed_uncertainty: Uncertainty | None = field(default=None, repr=False)
    """The uncertainty of `deployed_us`, if that is the time of another layout than the strategy's best."""

    def packed_cells(self) -> dict[str, str]:
        """Returns the cells that only the sweep itself reads, when it resumes."""
        values = {name: getattr(self, name) for name in PACKED if self.status == "ok"}
        return {name: packed(value) for name, value in values.items() if value}

    def cells(self) -> dict[str, object]:
        if self.status != "ok":
            return {"status": self.status, "reason": self.reason}
        return {
            **self.settings,
            "predicted_us": self.latency_us,
            "error_band": self.band,
            **{name: getattr(self, name) for name in (*_FLAGS, *_OF_DECODERS)},
            "memory_gb": self.memory_gb,
            **{column: self.terms_us[term] for term, column in TERM_COLUMNS.items()},
            "status": self.status,
        }

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> "Outcome":
        """Reads a row whose status is `ok`. Raises KeyError or ValueError if the row is damaged."""
        peak_share, attention_us, deployed_us = (float(cells.get(name) or 0) or None for name in _OF_DECODERS)
        return cls(
            "ok",
            settings={name: cells[name] for name in SETTING_COLUMNS if cells.get(name)},
            latency_us=values.number("predicted_us", cells["predicted_us"]),
            terms_us={term: float(cells[column]) for term, column in TERM_COLUMNS.items()},
            band=float(cells["error_band"]),
            memory_gb=float(cells["memory_gb"]),
            validated=values.flag("validated", cells["validated"]),
            extrapolated=values.flag("extrapolated", cells["extrapolated"]),
            fits=values.flag("fits", cells["fits"]),
            peak_share=peak_share,
            attention_us=attention_us,
            deployed_us=deployed_us,
        ).with_packed(cells)

    def with_packed(self, cells: Mapping[str, str]) -> Self:
        """Returns the outcome with what `packed_cells` wrote among the `cells`.

        A row without them, such as an earlier release's, shares none of its error band with its rivals.
        """
        own = (
            unpacked(cell) if (cell := cells.get("uncertainty")) else Uncertainty(own_error=log1p(self.band))
        )
        deployed = unpacked(cell) if (cell := cells.get("deployed_uncertainty")) else None
        return replace(self, uncertainty=own, deployed_uncertainty=deployed)


def evaluate_point(case: Case, engine: Engine, *, named: bool) -> Outcome:
    """Predicts a case at its best settings, with all that a study's report needs.

    A strategy that a comparison would leave out is skipped, unless the study `named` it.
    """
    strategy = str(case.settings.strategy)
    if not named and (reason := omission(case, strategy)):
        return Outcome("skipped", reason)
    trials = best_trials(case, engine) if case.as_device is None else [best_trial(case, engine)]
    return outcome_of(trials, engine)


def outcome_of(trials: Sequence[Trial], engine: Engine) -> Outcome:
    """Returns the outcome of the first trial. A second trial is the best layout that an engine offers."""
    trial, case = trials[0], trials[0].case
    outcome = _outcome(trial, engine)
    if not case.workload.decoder:
        return outcome
    deployed = next((each for each in trials if each.layout.is_deployed), None)
    if deployed and deployed is not trial:
        outcome = replace(outcome, deployed_uncertainty=_outcome(deployed, engine).uncertainty)
    return replace(
        outcome,
        peak_share=round(peak_us(case) / outcome.latency_us, 6),
        attention_us=round(attention_us(trial, trial.estimate(engine)), 3),
        deployed_us=round(deployed.latency_us(engine), 3) if deployed and deployed.fits else None,
    )


def _outcome(trial: Trial, engine: Engine) -> Outcome:
    result, trust = trial.estimate(engine), evidence(trial.case, engine)
    return Outcome(
        "ok",
        settings={name: cell_text(name, value) for name, value in trial.case.settings.given().items()},
        latency_us=round(float(result.latency_us), 3),
        terms_us={term: round(float(time), 3) for term, time in result.terms_us.items()},
        band=round(trust.band, 4),
        memory_gb=round(max(trial.memory_bytes) / 1e9, 4),
        validated=trust.validated,
        extrapolated=trust.extrapolated,
        fits=trial.fits,
        uncertainty=uncertainty(trial, trust, engine),
    )


def failure(error: BaseException) -> Outcome:
    """Returns a failed outcome for an error. Its reason is one line, as a line end marks a whole row."""
    text = str(error) if isinstance(error, CtaflowError) else f"{type(error).__name__}: {error}"
    return Outcome("failed", " ".join(text.split()))
