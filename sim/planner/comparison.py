"""Ranks the strategies, and finds the baseline that the winner must beat."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError, check_choice, unknown
from ctaflow.sim.planner.deployment import deployable, is_deployed, replicated
from ctaflow.sim.planner.metric import metric_of
from ctaflow.sim.planner.prediction import check_trace, explain, share_of
from ctaflow.sim.planner.results import Comparison, Engine, Prediction
from ctaflow.sim.planner.search import Progress, best_trial, omissions, ranked_trials
from ctaflow.sim.planner.sensitivity import upsets
from ctaflow.sim.planner.verdict import tied, verdict
from ctaflow.sim.strategies import STRATEGIES

_SCREEN_MARGIN = 1.2
"""A baseline that the analytical model puts this far behind another is not worth simulating."""


def compare(
    case: Case, *, engine: Engine = "des", trace: bool = False, progress: Progress | None = None
) -> Comparison:
    """Every strategy at its best. A setting that the case gives binds each strategy that uses it.

    `trace` keeps the time of every CTA, for each strategy. `progress` is called with the steps that are done
    and their total.
    """
    check_choice("engine", engine, get_args(Engine))
    check_trace(engine, trace)
    if case.as_device is not None:
        raise InputError(
            "a device's share leaves out the link, so it can't rank strategies; use predict or run"
        )
    notes = []
    if (named := case.settings.strategy) is not None:
        if named not in STRATEGIES:
            raise unknown("strategy", named, STRATEGIES)
        notes.append(f"A comparison ranks every strategy; to see {named} alone, use predict.")
        case = replace(case, settings=replace(case.settings, strategy=None))
    searched = 60 if trace else 85
    trials = ranked_trials(case, engine, share_of(progress, 0, searched))
    results: list[Prediction] = []
    for trial in trials:
        results.append(explain(trial, engine, trace))
        share_of(progress, searched, 97)(len(results), len(trials))
    contenders = [result for result in results if result.fits]
    baseline = _baseline(case, contenders, engine, trace) if case.workload.decoder else None
    doubtful = len(contenders) > 1 and not all(result.evidence.validated for result in contenders)
    comparison = Comparison(
        case=case,
        results=tuple(results),
        verdict=verdict(contenders, baseline),
        baseline=baseline,
        ties=tuple(rival.strategy for rival in contenders[1:] if tied(contenders[0], rival)),
        upsets=upsets(trials[: len(contenders)], engine) if doubtful else None,
        notes=(*_left_out(case, engine), *notes),
    )
    share_of(progress, 97, 100)(1, 1)
    return comparison


def _baseline(case: Case, contenders: Sequence[Prediction], engine: Engine, trace: bool) -> Prediction | None:
    """The ranking has micro-batching at its best split, so the one that is deployed may need a search too."""
    best = next((result for result in contenders if is_deployed(result.case)), None)
    ahead = contenders[: contenders.index(best)] if best else contenders
    contiguous = deployable(replace(case, settings=replace(case.settings, strategy="microbatch")))
    if contiguous is None or all(result.strategy != "microbatch" for result in ahead):
        return best
    if best and best_trial(contiguous, "analytic").latency_us("analytic") > _SCREEN_MARGIN * best.latency_us:
        return best
    trial = best_trial(contiguous, engine)
    wins = trial.fits and (best is None or trial.latency_us(engine) < best.latency_us)
    return explain(trial, engine, trace) if wins else best


def _left_out(case: Case, engine: Engine) -> Iterator[str]:
    """A note for each reason."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, reason in omissions(case).items():
        names[reason].append(name)
    for reason, (*others, last) in names.items():
        if others:
            yield f"{', '.join(others)} and {last} are left out: {reason}."
        elif last == "context" and case.devices > 1:
            time = metric_of(case).text(best_trial(replicated(case), engine).latency_us(engine))
            yield f"context is left out: {reason}. Replicating the weights would reach {time}."
        else:
            yield f"{last} is left out: {reason}."
