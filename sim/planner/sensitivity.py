"""How a prediction moves with the hardware's parameters. All variations go through one call on arrays."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from ctaflow.sim.arrays import Floats
from ctaflow.sim.hardware.laws import dependants
from ctaflow.sim.hardware.system import System
from ctaflow.sim.planner.draws import DOUBT, DRAWS, UNMEASURED, drawn_values
from ctaflow.sim.planner.evidence import Evidence
from ctaflow.sim.planner.evidence.changes import changed_keys
from ctaflow.sim.planner.evidence.pairs import pair_and_own_errors
from ctaflow.sim.planner.intervals import Uncertainty, as_draws
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.trial import Trial

_LEVERS = 3
_SMALLEST_LEVER = 0.005

WORSE = 1.1
"""The factor by which a parameter is made worse, to see whether it binds."""
_SMALLEST_BINDING = 0.03

Change = tuple[str, float]
"""A parameter's key, and the factor on its value."""

_known_ratios: WeakKeyDictionary[Trial, Floats] = WeakKeyDictionary()


def uncertainty(trial: Trial, trust: Evidence, engine: Engine) -> Uncertainty:
    """Returns what the trial contributes to the interval of a ratio. `trust` is its own evidence."""
    return Uncertainty(drawn_times(trial), *pair_and_own_errors(trial.case, trust, engine))


def drawn_times(trial: Trial) -> bytes:
    """Returns the `draws` of the trial's `Uncertainty`. The analytical model gives them for either engine."""
    return as_draws(np.log(_all_ratios(trial)[-DRAWS:]))


def levers(trial: Trial) -> dict[str, float]:
    """Returns the parameters that would help most, with the share of latency each saves if twice as good."""
    changes = _doublings(trial.case.system)
    savings = 1 - _ratios(trial, changes)
    best = np.argsort(-savings, kind="stable")[:_LEVERS]
    return {changes[index][0]: float(savings[index]) for index in best if savings[index] >= _SMALLEST_LEVER}


def binding(trial: Trial) -> dict[str, float]:
    """Returns the unmeasured parameters that decide the latency, with the share each adds if it is `WORSE`.

    They are the assumed and derived ones and, on a changed system, all that it inherits. Levers would miss
    them: where two rates bind together, doubling either one saves nothing.
    """
    changes = _worsenings(trial.case.system)
    costs = _ratios(trial, changes) - 1
    order = np.argsort(-costs, kind="stable")
    return {changes[index][0]: float(costs[index]) for index in order if costs[index] >= _SMALLEST_BINDING}


def doubted_us(trial: Trial, engine: Engine) -> Floats:
    """Returns the trial's latency with each assumed or derived parameter in turn varied by `DOUBT`."""
    return trial.latency_us(engine) * _ratios(trial, _doubts(trial.case.system))


def upsets(system: System, ranked: Mapping[str, Floats]) -> tuple[str, ...]:
    """Describes each change that gives another winner. `ranked` has each one's `doubted_us`, best first."""
    names, winners = list(ranked), np.argmin(list(ranked.values()), axis=0)
    return tuple(
        f"{names[winner]} wins if {key} is {DOUBT:.0%} {'higher' if factor > 1 else 'lower'}"
        for (key, factor), winner in zip(_doubts(system), winners, strict=True)
        if winner
    )


def _doublings(system: System) -> list[Change]:
    """Returns the changes that each make one continuous parameter twice as good."""
    return [
        (key, 2.0 if spec.better == "higher" else 0.5)
        for key, spec in system.specs()
        if spec.better and isinstance(system[key], float)
    ]


def _worsenings(system: System) -> list[Change]:
    """Returns the changes that each make one unmeasured or inherited parameter `WORSE`."""
    changed = changed_keys(system)
    return [
        (key, 1 / WORSE if spec.better == "higher" else WORSE)
        for key, spec in system.specs()
        if spec.better
        and isinstance(system[key], float)
        and key not in changed
        and (changed or system.origin_of(key).origin in UNMEASURED)
    ]


def _doubts(system: System) -> list[Change]:
    """Returns the changes that each lower or raise one unmeasured parameter by `DOUBT`."""
    changed = changed_keys(system)
    return [
        (key, factor)
        for key, spec in system.specs()
        if isinstance(system[key], float)
        and not spec.what_if
        and key not in changed
        and system.origin_of(key).origin in UNMEASURED
        for factor in (1 - DOUBT, 1 + DOUBT)
    ]


def _ratios(trial: Trial, changes: Sequence[Change]) -> Floats:
    """Returns the latency under each change alone, divided by the latency with no change."""
    columns = _variations(trial.case.system)[0]
    return _all_ratios(trial)[[columns[change] for change in changes]]


def _all_ratios(trial: Trial) -> Floats:
    """Returns the latency under each of the system's `_variations`, divided by the latency with no change."""
    if trial not in _known_ratios:
        columns, varied = _variations(trial.case.system)
        latencies = np.zeros(1 + len(columns) + DRAWS) + trial.analyse(varied).latency_us
        _known_ratios[trial] = latencies / latencies[0]
    return _known_ratios[trial]


@lru_cache(maxsize=64)
def _variations(system: System) -> tuple[dict[Change, int], System]:
    """Returns the system with arrays for its values, and the index of each change in them.

    The arrays hold the system as it is, then each doubling, worsening and doubt alone, and then the draws.
    """
    specs, drawn = dict(system.specs()), drawn_values(system)
    changes = dict.fromkeys((*_doublings(system), *_worsenings(system), *_doubts(system)))
    columns = {change: index for index, change in enumerate(changes, start=1)}
    keys = (*drawn, *(key for key, _ in changes))
    values = {key: np.full(1 + len(columns) + DRAWS, system[key]) for key in keys}
    for (key, factor), index in columns.items():
        values[key][index] = min(max(system[key] * factor, specs[key].low), specs[key].high)
    for key, draws in drawn.items():
        values[key][-DRAWS:] = draws
    # A datasheet's figure moves its dependants, so that each ratio is what `--set` would give.
    for key, moved in dependants(system, values).items():
        values[key] = values.get(key, system[key]) * moved / (system[key] or 1.0)
    return columns, system.varied(values)
