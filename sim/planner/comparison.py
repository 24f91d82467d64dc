"""Compares the strategies: their ranking, its verdict, and what was left out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError, check_choice, check_count, unknown
from ctaflow.sim.limits import MAX_JOBS
from ctaflow.sim.planner.deployment import replicated
from ctaflow.sim.planner.metric import metric_of
from ctaflow.sim.planner.prediction import check_trace, share_of
from ctaflow.sim.planner.ranking import ranking
from ctaflow.sim.planner.results import Comparison, Engine
from ctaflow.sim.planner.search import Progress, best_trial, omissions
from ctaflow.sim.planner.sensitivity import upsets
from ctaflow.sim.planner.verdict import tied, verdict
from ctaflow.sim.strategies import STRATEGIES


def compare(
    case: Case,
    *,
    engine: Engine = "des",
    trace: bool = False,
    progress: Progress | None = None,
    jobs: int | None = 1,
) -> Comparison:
    """Every strategy at its best. A setting that the case gives binds each strategy that uses it.

    `trace` keeps the time of every CTA, for each strategy. `progress` is called with the steps that are done
    and their total. A decoder on four or more devices is simulated in `jobs` processes: None is one a core.
    """
    check_choice("engine", engine, get_args(Engine))
    check_trace(engine, trace)
    if jobs is not None:
        check_count("jobs", jobs, MAX_JOBS)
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
    entries, baseline = ranking(case, engine, trace, share_of(progress, 0, 97), jobs)
    results = [entry.prediction for entry in entries]
    contenders = [result for result in results if result.fits]
    doubted_us = {result.strategy: times for result, times in entries if result.fits}
    doubtful = len(contenders) > 1 and not all(result.evidence.validated for result in contenders)
    comparison = Comparison(
        case=case,
        results=tuple(results),
        verdict=verdict(contenders, baseline),
        baseline=baseline,
        ties=tuple(rival.strategy for rival in contenders[1:] if tied(contenders[0], rival)),
        upsets=upsets(case.system, doubted_us) if doubtful else None,
        notes=(*_left_out(case, engine), *notes),
    )
    share_of(progress, 97, 100)(1, 1)
    return comparison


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
