"""Gives unset settings their best values: the analytical model screens, and the simulator confirms."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, get_args

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import check_choice
from ctaflow.sim.planner.deployment import no_room_to_replicate
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import STRATEGIES, open_options

_ENUMERATE_UP_TO = 400
"""Settings times operations. A larger space is searched by descent."""
_LEADING = ("split", "first_tile")
"""These change what suits all other settings, so each of their values gets a descent of its own."""
_VALUES_PER_RUNNER_UP = 3
"""A tile and its band go together, so the descent also crosses this share of each setting's values."""
_MARGIN = 0.08
"""Only settings this close to the screen's best are simulated, as the two models seldom differ more."""
_SIMULATION_BUDGET = 40_000
"""CTAs for each strategy. Large cases get fewer simulations, and their ramps matter less."""
_CTAS_PER_LAUNCH = 8
"""A launch takes about as long to simulate as this many CTAs."""
_TARGETS_PER_CTA = 4
"""Storing a tile to this many devices takes about as long to simulate as the tile itself."""
_STEPS = 100
"""Of progress, for each strategy: half to screen its settings, and half to confirm the best."""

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


def best_trial(case: Case, engine: Engine, progress: Progress = _silent) -> Trial:
    check_choice("engine", engine, get_args(Engine))
    if case.as_device is not None:  # Its settings are those that suit all devices together.
        whole = best_trial(replace(case, as_device=None), engine, progress).case
        return Trial(replace(whole, as_device=case.as_device))
    if case.settings.strategy is None:
        return ranked_trials(case, engine, progress)[0]
    screened = _screen(case, lambda done, total: progress(_STEPS * done // total // 2, _STEPS))
    finalists = _finalists(screened) if engine == "des" else screened[:1]
    for done, trial in enumerate(finalists if len(finalists) > 1 else ()):
        progress(_STEPS * (len(finalists) + done) // len(finalists) // 2, _STEPS)
        trial.latency_us("des")
    progress(_STEPS, _STEPS)
    return finalists[0] if len(finalists) == 1 else min(finalists, key=lambda t: t.latency_us("des"))


def ranked_trials(case: Case, engine: Engine, progress: Progress = _silent) -> list[Trial]:
    """The best of each strategy that is worth comparing: fastest first, and any that doesn't fit last."""
    left_out = omissions(case)
    names = [name for name in STRATEGIES if name not in left_out]
    trials: list[Trial] = []

    def report(done: int, _: int) -> None:
        progress(len(trials) * _STEPS + done, len(names) * _STEPS)

    for name in names:
        trial = best_trial(replace(case, settings=replace(case.settings, strategy=name)), engine, report)
        trial.latency_us(engine)
        trials.append(trial)
    return sorted(trials, key=lambda trial: (not trial.fits, trial.latency_us(engine)))


def omissions(case: Case) -> dict[str, str]:
    """The strategies that a comparison leaves out, each with the reason."""
    return {name: reason for name in STRATEGIES if (reason := omission(case, name))}


def omission(case: Case, name: str) -> str | None:
    strategy = STRATEGIES[name]
    if case.workload.kernels and not strategy.takes_user_kernels:
        return "it cannot hold a user's kernel"
    return strategy.redundant(case) or (no_room_to_replicate(case) if strategy.replicates_weights else None)


def _screen(case: Case, progress: Progress) -> list[Trial]:
    """The settings that were tried, best first by the analytical model."""
    options = open_options(case)
    axes = [tuple(values) for values in options.values()]
    size = prod(map(len, axes))
    trials: dict[Values, Trial] = {}

    def trial(values: Values) -> Trial:
        if values not in trials:
            progress(len(trials), size)
            settings = Settings(case.settings.strategy, **dict(zip(options, values, strict=True)))
            trials[values] = Trial(replace(case, settings=settings))
        return trials[values]

    def rank(values: Values) -> tuple[bool, float]:
        return not trial(values).fits, trial(values).latency_us("analytic")

    guess = trial(tuple(axis[0] for axis in axes))
    if size == 1:
        return [guess]
    if size * len(guess.plan.operations) <= _ENUMERATE_UP_TO:
        tried = list(product(*axes))
    else:
        leading = [index for index, name in enumerate(options) if name in _LEADING]
        for values in product(*(axes[index] for index in leading)):
            fixed = {index: (value,) for index, value in zip(leading, values, strict=True)}
            # A tile that suits a poor band can be a trap, and so can the reverse: start with each in turn.
            for order in (range(len(axes)), range(len(axes))[::-1]):
                _descend([fixed.get(index, axis) for index, axis in enumerate(axes)], order, rank)
        tried = list(trials)
    return list({trials[values].case.settings: trials[values] for values in sorted(tried, key=rank)}.values())


def _descend(axes: list[Values], order: range, rank: Callable[[Values], tuple[bool, float]]) -> None:
    """Varies one setting at a time and then crosses the best values of each, until neither helps."""
    best, previous = tuple(axis[0] for axis in axes), None
    while best != previous:
        previous, shortlists = best, list(axes)
        for index in order:
            axis = axes[index]
            line = sorted(((*best[:index], value, *best[index + 1 :]) for value in axis), key=rank)
            best = min(best, line[0], key=rank)
            shortlists[index] = tuple(each[index] for each in line[: 1 + len(axis) // _VALUES_PER_RUNNER_UP])
        best = min(best, *product(*shortlists), key=rank)


def _finalists(screened: list[Trial]) -> list[Trial]:
    first, *others = screened
    finalists, spent = [first], _simulation_cost(first)
    for trial in others:
        spent += _simulation_cost(trial)
        close = trial.latency_us("analytic") <= first.latency_us("analytic") * (1 + _MARGIN)
        if spent > _SIMULATION_BUDGET or not close or trial.fits != first.fits:
            break
        finalists.append(trial)
    return finalists


def _simulation_cost(trial: Trial) -> int:
    plan = trial.plan
    fan_out = max(len(op.targets) for op in plan.operations.values())
    events = (plan.ctas + _CTAS_PER_LAUNCH * plan.launch_count) * ceil_div(fan_out, _TARGETS_PER_CTA)
    return int(events) + sum(device.sms for device in plan.devices)
