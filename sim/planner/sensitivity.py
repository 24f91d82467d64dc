"""How a prediction moves with the hardware's parameters. All variations go through one call on arrays."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from ctaflow.sim.arrays import Floats
from ctaflow.sim.hardware.laws import dependants
from ctaflow.sim.hardware.system import System
from ctaflow.sim.planner.evidence.changes import changed_keys
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.trial import Trial

_LEVERS = 3
_SMALLEST_LEVER = 0.005
DOUBT = 0.25
"""How far each assumed or derived parameter is varied, either way."""
_UNMEASURED = ("assumed", "derived")

WORSE = 1.1
"""The factor by which a parameter is made worse, to see whether it binds."""
_SMALLEST_BINDING = 0.03

Change = tuple[str, float]
"""A parameter's key, and the factor on its value."""

_known_ratios: WeakKeyDictionary[Trial, dict[Change, float]] = WeakKeyDictionary()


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
        and (changed or system.origin_of(key).origin in _UNMEASURED)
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
        and system.origin_of(key).origin in _UNMEASURED
        for factor in (1 - DOUBT, 1 + DOUBT)
    ]


def _ratios(trial: Trial, changes: Sequence[Change]) -> Floats:
    """Returns the latency under each change alone, divided by the latency with no change."""
    if trial not in _known_ratios:
        _known_ratios[trial] = _all_ratios(trial)
    return np.array([_known_ratios[trial][change] for change in changes])


def _all_ratios(trial: Trial) -> dict[Change, float]:
    """Works out the ratios for all doublings, worsenings and doubts in one call of the analytical model."""
    system = trial.case.system
    specs, changes = dict(system.specs()), [*_doublings(system), *_worsenings(system), *_doubts(system)]
    values = {key: np.full(len(changes) + 1, system[key]) for key, _ in changes}
    for index, (key, factor) in enumerate(changes, start=1):
        values[key][index] = min(max(system[key] * factor, specs[key].low), specs[key].high)
    # A datasheet's figure moves its dependants, so that each ratio is what `--set` would give.
    for key, moved in dependants(system, values).items():
        values[key] = values.get(key, system[key]) * moved / (system[key] or 1.0)
    latencies = np.zeros(len(changes) + 1)
    latencies += trial.analyse(system.varied(values)).latency_us
    return dict(zip(changes, latencies[1:] / latencies[0], strict=True))
