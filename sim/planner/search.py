"""Gives unset settings their best values: the analytical model screens, and the simulator confirms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, product
from math import prod
from typing import Any, get_args

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.errors import check_choice
from ctaflow.sim.planner.deployment import no_room_to_replicate
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import STRATEGIES, open_options

_ENUMERATE_UP_TO = 400
"""Settings times operations. A larger space is searched by descent."""
_MANY_DEVICES = 16
"""On more, an MLP gets one plain descent."""
_LEADING = ("split", "first_tile")
"""These change what suits all other settings, so each of their values gets a descent of its own."""
_VALUES_PER_RUNNER_UP = 3
"""A tile and its band go together, so the descent also crosses this share of each setting's values."""
_MARGIN = 0.08
"""Only settings this close to the screen's best are simulated, as the two models seldom differ more."""
_SIMULATION_BUDGET = 40_000
"""CTAs for each strategy. Large cases get fewer simulations, and their ramps matter less."""
_BANDED_BUDGET, _BANDED_FINALISTS = 450_000, 3
"""For a decoder's bands of tiles. The analytical model misses how their waves interlock, by a few percent."""
_STEPS = 1000
"""Of progress: half to screen the settings, and half to confirm the best."""

Values = tuple[Any, ...]
Progress = Callable[[int, int], None]
"""Takes the steps that are done, which never fall, and their total, which never changes."""


def _silent(done: int, total: int) -> None:
    pass


def resolve(case: Case, engine: Engine = "des") -> Case:
    """The case with its best strategy, if it names none, and every setting that the strategy uses."""
    return best_trial(case, engine).case


def latency_us(case: Case, engine: Engine = "des") -> float:
    """The latency that `predict` gives, without the cost of explaining it."""
    return best_trial(case, engine).latency_us(engine)


def best_trial(case: Case, engine: Engine, progress: Progress = _silent, *, timed: bool = False) -> Trial:
    """If `timed`, it is simulated within `progress` even where it has no rival."""
    check_choice("engine", engine, get_args(Engine))
    if case.as_device is not None:  # Its settings are those that suit all devices together.
        whole = best_trial(replace(case, as_device=None), engine, progress).case
        return Trial(replace(whole, as_device=case.as_device))
    if case.settings.strategy is None:
        return ranked_trials(case, engine, progress)[0]
    return _best_of_each([case], engine, progress, timed=timed)[0]


def ranked_trials(case: Case, engine: Engine, progress: Progress = _silent) -> list[Trial]:
    """The best of each strategy that is worth comparing: fastest first, and any that doesn't fit last."""
    cases = rival_cases(case)
    if case.as_device is None:
        trials = _best_of_each(cases, engine, progress, timed=True)
    else:
        trials = [best_trial(each, engine) for each in cases]
    return sorted(trials, key=lambda trial: (not trial.fits, trial.latency_us(engine)))


def rival_cases(case: Case) -> list[Case]:
    """The case under each strategy that is worth comparing."""
    names = [name for name in STRATEGIES if not omission(case, name)]
    return [replace(case, settings=replace(case.settings, strategy=name)) for name in names]


def omissions(case: Case) -> dict[str, str]:
    """The strategies that a comparison leaves out, each with the reason."""
    return {name: reason for name in STRATEGIES if (reason := omission(case, name))}


def omission(case: Case, name: str) -> str | None:
    strategy = STRATEGIES[name]
    if case.workload.kernels and not strategy.takes_user_kernels:
        return "it cannot hold a user's kernel"
    return strategy.redundant(case) or (no_room_to_replicate(case) if strategy.replicates_weights else None)


def _best_of_each(
    cases: Sequence[Case], engine: Engine, progress: Progress, *, timed: bool = False
) -> list[Trial]:
    """All are screened first, so that one that is too large is refused before any is simulated."""
    steps = 0.0

    def advance(share: float) -> None:
        nonlocal steps
        steps += share * _STEPS / 2
        progress(int(steps), _STEPS)

    screened = [_screen(case, lambda share: advance(share / len(cases))) for case in cases]
    finalists = [_finalists(trials) if engine == "des" else [_first_to_fit(trials)] for trials in screened]
    to_simulate = list(chain(*(own for own in finalists if engine == "des" and (timed or len(own) > 1))))
    for trial in to_simulate:
        trial.check_size()
    total_cost = sum(trial.simulation_cost for trial in to_simulate)
    for trial in to_simulate:
        trial.simulate(trace=False, advance=lambda cost: advance(cost / total_cost))
    progress(_STEPS, _STEPS)
    return [own[0] if len(own) == 1 else min(own, key=lambda t: t.latency_us("des")) for own in finalists]


@collection_paused()  # Plans form no cycles, and walking them takes an eighth of the time.
def _screen(case: Case, advance: Callable[[float], None]) -> list[Trial]:
    """The settings that were tried, best first by the analytical model. `advance` gets shares of the work."""
    options = open_options(case)
    axes = [tuple(values) for values in options.values()]
    size = prod(map(len, axes))
    trials: dict[Values, Trial] = {}

    def trial(values: Values) -> Trial:
        if values not in trials:
            advance(1 / size)
            settings = Settings(case.settings.strategy, **dict(zip(options, values, strict=True)))
            trials[values] = Trial(replace(case, settings=settings))
        return trials[values]

    def rank(values: Values) -> float:
        return trial(values).latency_us("analytic")

    guess = trial(tuple(axis[0] for axis in axes))
    if size == 1:
        return [guess]
    operations = len(guess.smallest_plan.operations)
    if size * operations <= _ENUMERATE_UP_TO:
        tried = list(product(*axes))
    elif case.devices > _MANY_DEVICES and not case.workload.decoder:
        # Every shard sends to every other, so plans are slow to make. One block ranks for a stack.
        block = replace(case.workload, blocks=1)
        alone = cache(
            lambda values: Trial(replace(trial(values).case, workload=block)).latency_us("analytic")
        )
        _descend(axes, range(len(axes)), alone, crossing=False)
        advance(1 - len(trials) / size)
        return [trials[values] for values in sorted(trials, key=alone)]
    else:
        leading = [index for index, name in enumerate(options) if name in _LEADING]
        for values in product(*(axes[index] for index in leading)):
            fixed = {index: (value,) for index, value in zip(leading, values, strict=True)}
            # A tile that suits a poor band can be a trap, and so can the reverse: start with each in turn.
            for order in (range(len(axes)), range(len(axes))[::-1]):
                _descend([fixed.get(index, axis) for index, axis in enumerate(axes)], order, rank)
        tried = list(trials)
        advance(1 - len(tried) / size)
    return list({trials[values].case.settings: trials[values] for values in sorted(tried, key=rank)}.values())


def _descend(
    axes: list[Values], order: range, rank: Callable[[Values], float], *, crossing: bool = True
) -> None:
    """Varies one setting at a time and then crosses the best values of each, until neither helps."""
    best, previous = tuple(axis[0] for axis in axes), None
    while best != previous:
        previous, shortlists = best, list(axes)
        for index in order:
            axis = axes[index]
            line = sorted(((*best[:index], value, *best[index + 1 :]) for value in axis), key=rank)
            best = min(best, line[0], key=rank)
            shortlists[index] = tuple(each[index] for each in line[: 1 + len(axis) // _VALUES_PER_RUNNER_UP])
        best = min(best, *product(*shortlists), key=rank) if crossing else best


def _first_to_fit(screened: list[Trial]) -> Trial:
    """Tiles and chunks hardly change what a deep stack holds, and its plan is slow to make."""
    layouts: dict[object, Trial] = {}
    for trial in screened:
        settings = trial.case.settings
        layouts.setdefault((settings.split, settings.groups) if trial.case.workload.decoder else trial, trial)
    return next((trial for trial in layouts.values() if trial.fits), screened[0])


def _finalists(screened: list[Trial]) -> list[Trial]:
    first = _first_to_fit(screened)
    finalists, spent = [first], first.simulation_cost
    rivals, budget = screened[screened.index(first) + 1 :], _SIMULATION_BUDGET
    if first.case.workload.decoder and first.case.settings.tile:
        # On partitions it also misses the clock that a ramp's idle devices leave to the others.
        rivals, budget = rivals[: _BANDED_FINALISTS - 1], _BANDED_BUDGET * (2 if first.case.sms else 1)
    for trial in rivals:
        spent += trial.simulation_cost
        close = trial.latency_us("analytic") <= first.latency_us("analytic") * (1 + _MARGIN)
        if spent > budget or not close:
            break
        if trial.fits == first.fits:
            finalists.append(trial)
    return finalists
