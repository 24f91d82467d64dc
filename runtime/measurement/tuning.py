"""Finds a strategy's best settings by measuring them, as a baseline's users would."""

import math
from dataclasses import replace

from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.measurement.measuring import Subject, measure, take_turns
from ctaflow.runtime.results import Measurement
from ctaflow.runtime.weights.given import GivenWeights
from ctaflow.sim.case import Case
from ctaflow.sim.errors import HardwareError, LimitError, is_failed_run
from ctaflow.sim.planner import latency_us, resolve
from ctaflow.sim.strategies import candidates

_MOST_SCREENED = 48
_SCREEN_SAMPLES = 3
_FINALISTS = 4


def measure_best(
    case: Case,
    *,
    weights: GivenWeights | None = None,
    check: bool = True,
    against_cublas: bool = True,
    trace: bool = False,
    samples: int | None = None,
    processes: bool = False,
) -> Measurement:
    """As `measure`, but unset settings get the values that measure fastest, not those that the planner picks.

    The winner is measured afresh, so that the luck that helped it to win is not reported. Of a space of more
    than 48 settings, the 48 that the analytical model ranks first are tried.
    """
    if case.settings.strategy is None:
        case = replace(case, settings=replace(case.settings, strategy=resolve(case).settings.strategy))
    cases = candidates(case)
    if len(cases) > _MOST_SCREENED:
        cases = sorted(cases, key=lambda each: latency_us(each, "analytic"))[:_MOST_SCREENED]
    tried = len(cases)
    for kept, runs in ((_FINALISTS, _SCREEN_SAMPLES), (1, None)):
        if len(cases) > kept:
            cases = sorted(cases, key=lambda each: _latency_us(each, runs, processes))[:kept]
    best = measure(
        cases[0],
        weights=weights,
        check=check,
        against_cublas=against_cublas,
        trace=trace,
        samples=samples,
        processes=processes,
    )
    return replace(best, method=f"{best.method}; the best of {tried} settings") if tried > 1 else best


def _latency_us(case: Case, samples: int | None, processes: bool) -> float:
    """Measures a case. One that can't run here gets infinity, and raises only if it is picked as the best."""
    try:
        subject = Subject(get_driver(), case, processes=processes)
    except (HardwareError, LimitError) as error:
        if is_failed_run(error):
            raise
        return math.inf
    take_turns([subject], samples)
    return subject.result().latency_us
