"""Each strategy's best prediction, and the baseline to beat: worked out in turn, or on several cores."""

from collections.abc import Callable
from concurrent.futures import as_completed
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ctaflow.sim.arrays import Floats
from ctaflow.sim.case import Case
from ctaflow.sim.planner.deployment import deployable, is_deployed
from ctaflow.sim.planner.prediction import explain, share_of
from ctaflow.sim.planner.results import Engine, Prediction
from ctaflow.sim.planner.search import Progress, best_trial, ranked_trials, rival_cases
from ctaflow.sim.planner.sensitivity import doubted_us
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.processes import processes

_SCREEN_MARGIN = 1.2
"""A baseline that the analytical model puts this far behind another is not worth simulating."""
_DEVICES_WORTH_PROCESSES = 4
"""A decoder on so many takes long enough to simulate that it pays for the second in which workers start."""


class Entry(NamedTuple):
    """What a comparison needs of a trial, whose plans would be slow to send between processes."""

    prediction: Prediction
    doubted_us: Floats


class Ranking(NamedTuple):
    entries: list[Entry]
    """Fastest first, and any that doesn't fit last."""
    baseline: Prediction | None
    """For a decoder: the best that can be deployed today."""


def ranking(case: Case, engine: Engine, trace: bool, progress: Progress, jobs: int | None) -> Ranking:
    """The figures are the same for any `jobs`."""
    is_slow = case.workload.decoder and engine == "des" and case.devices >= _DEVICES_WORTH_PROCESSES
    if jobs == 1 or not is_slow:
        return _in_turn(case, engine, trace, progress)
    return _on_cores(case, trace, progress, jobs)


def _in_turn(case: Case, engine: Engine, trace: bool, progress: Progress) -> Ranking:
    searched, entries = 62 if trace else 88, []
    trials = ranked_trials(case, engine, share_of(progress, 0, searched))
    for trial in trials:
        entries.append(_entry(trial, engine, trace))
        share_of(progress, searched, 100)(len(entries), len(trials))
    baseline = _baseline(case, entries, lambda own: explain(best_trial(own, engine), engine, trace))
    return Ranking(entries, baseline)


def _on_cores(case: Case, trace: bool, progress: Progress, jobs: int | None) -> Ranking:
    """The deployed micro-batching starts last, and is dropped if it proves not to be needed."""
    import loky

    cases, contiguous = rival_cases(case), _contiguous(case)
    with processes(min(jobs or loky.cpu_count(), len(cases) + 1)) as workers:
        start = cache(lambda own: workers.submit(_simulated_entry, own, trace))
        futures = [start(each) for each in cases]
        if contiguous:
            start(contiguous)
        for done, future in enumerate(as_completed(futures), 1):
            future.result()  # One that is refused ends the others.
            progress(done, len(futures))
        entries = [future.result() for future in futures]
        entries.sort(key=lambda entry: (not entry.prediction.fits, entry.prediction.latency_us))
        return Ranking(entries, _baseline(case, entries, lambda own: start(own).result().prediction))


def _contiguous(case: Case) -> Case | None:
    return deployable(replace(case, settings=replace(case.settings, strategy="microbatch")))


def _baseline(case: Case, entries: list[Entry], predict: Callable[[Case], Prediction]) -> Prediction | None:
    """The ranking has micro-batching at its best split, so the one that is deployed may need a search too."""
    if not case.workload.decoder:
        return None
    contenders = [entry.prediction for entry in entries if entry.prediction.fits]
    best = next((result for result in contenders if is_deployed(result.case)), None)
    ahead, contiguous = contenders[: contenders.index(best)] if best else contenders, _contiguous(case)
    if contiguous is None or all(result.strategy != "microbatch" for result in ahead):
        return best
    if best and best_trial(contiguous, "analytic").latency_us("analytic") > _SCREEN_MARGIN * best.latency_us:
        return best
    rival = predict(contiguous)
    return rival if rival.fits and (best is None or rival.latency_us < best.latency_us) else best


def _simulated_entry(case: Case, trace: bool) -> Entry:
    return _entry(best_trial(case, "des"), "des", trace)


def _entry(trial: Trial, engine: Engine, trace: bool) -> Entry:
    return Entry(explain(trial, engine, trace), doubted_us(trial, engine))
