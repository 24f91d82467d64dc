"""Ranks the strategies, and says who wins and why."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ctaflow.sim.case import Case
from ctaflow.sim.errors import check_choice, unknown
from ctaflow.sim.planner.prediction import check_trace, explain
from ctaflow.sim.planner.results import Comparison, Engine, Prediction
from ctaflow.sim.planner.search import omissions, ranked_trials
from ctaflow.sim.planner.sensitivity import upsets
from ctaflow.sim.strategies import STRATEGIES

_CAUSES = {
    "compute": "in its busiest kernels",
    "lost_clock": "through a lower clock",
    "waiting": "waiting for memory",
    "ramp": "filling the pipeline",
    "drain": "draining the pipeline",
    "link": "on exposed communication",
    "fences": "on fences and signals",
    "launches": "on launches",
    "io": "moving the input and output",
}


def compare(case: Case, *, engine: Engine = "des", trace: bool = False) -> Comparison:
    """Every strategy at its best. A setting that the case gives binds each strategy that uses it.

    `trace` keeps the time of every CTA, for each strategy.
    """
    check_choice("engine", engine, get_args(Engine))
    check_trace(engine, trace)
    notes = [f"{name} is left out: {reason}." for name, reason in omissions(case).items()]
    if (named := case.settings.strategy) is not None:
        if named not in STRATEGIES:
            raise unknown("strategy", named, STRATEGIES)
        notes.append(f"A comparison ranks every strategy; to see {named} alone, use predict.")
        case = replace(case, settings=replace(case.settings, strategy=None))
    trials = ranked_trials(case, engine)
    results = tuple(explain(trial, engine, trace) for trial in trials)
    contenders = [result for result in results if result.fits]
    ties = tuple(rival.strategy for rival in contenders[1:] if _tied(contenders[0], rival))
    doubtful = len(contenders) > 1 and not all(result.evidence.validated for result in contenders)
    return Comparison(
        case=case,
        results=results,
        verdict=_verdict(contenders, ties),
        ties=ties,
        upsets=upsets(trials[: len(contenders)], engine) if doubtful else None,
        notes=tuple(notes),
    )


def _lead(first: Prediction, rival: Prediction) -> float:
    return 1 - first.latency_us / rival.latency_us


def _band(first: Prediction, rival: Prediction) -> float:
    return max(first.evidence.band, rival.evidence.band)


def _tied(first: Prediction, rival: Prediction) -> bool:
    return _lead(first, rival) <= _band(first, rival)


def _verdict(contenders: Sequence[Prediction], ties: Sequence[str]) -> str:
    if not contenders:
        return "No strategy fits in memory on these devices. Use more devices, or fewer tokens or blocks."
    first, *rivals = contenders
    if not rivals:
        return f"{first.strategy} is the only strategy that can run this case."
    second = rivals[0]
    if not ties:
        lead = f"{_lead(first, second):.1%} less latency than {second.strategy}"
        return f"{first.strategy} wins, with {lead}. {_why(first, second)}"
    nearest = next(rival for rival in rivals if rival.strategy in ties)
    lead = f"{_lead(first, nearest):.1%}"
    standing = (
        f"is level with {nearest.strategy}" if lead == "0.0%" else f"leads {nearest.strategy} by {lead}"
    )
    verdict = (
        f"A tie between {', '.join([first.strategy, *ties[:-1]])} and {ties[-1]}: "
        f"{first.strategy} {standing}, within the error band of {_band(first, nearest):.1%}."
    )
    if beaten := next((rival for rival in rivals if rival.strategy not in ties), None):
        verdict += f" {first.strategy} has {_lead(first, beaten):.1%} less latency than {beaten.strategy}."
    return f"{verdict} {_why(first, beaten or second)}"


def _why(first: Prediction, rival: Prediction) -> str:
    """The terms in which the rival loses most, and the one in which the first pays most for its win."""
    extra = {term: rival.terms_us[term] - us for term, us in first.terms_us.items()}
    worst, next_worst, *_, best = sorted(extra, key=extra.__getitem__, reverse=True)
    notable = extra[worst] / 4
    losses = [worst, next_worst] if extra[next_worst] > notable else [worst]
    why = f"{rival.strategy} spends " + " and ".join(f"{extra[t]:,.0f} µs more {_CAUSES[t]}" for t in losses)
    if -extra[best] > notable:
        why += f", while {first.strategy} spends {-extra[best]:,.0f} µs more {_CAUSES[best]}"
    return f"{why}."
