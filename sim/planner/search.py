"""Gives unset settings their best values: the analytical model screens, and the simulator confirms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

from ctaflow.sim.case import Case
from ctaflow.sim.errors import check_choice
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.screening import screen
from ctaflow.sim.planner.trial import Advance, Trial
from ctaflow.sim.strategies import STRATEGIES

_MARGIN = 0.08
"""Only settings this close to the screen's best are simulated, as the two models seldom differ more."""
_LIBRARY_MARGIN = 0.03
"""The same for a decoder on the vendor's kernels and whole GPUs, where the models agree more closely."""
_CLEAR = 0.01
"""The analytical model's usual error on a whole model, and so the least gap that it can vouch for."""
_SIMULATION_BUDGET = 40_000
"""The most CTAs to simulate in choosing among the screen's best settings.

Large cases therefore get fewer simulations, but their ramps also matter less.
"""
_BANDED_BUDGET, _BANDED_FINALISTS = 160_000, 3
"""The budget in CTAs and the most finalists for a decoder on our kernels.

The analytical model misses how the waves of its bands interlock. That is a few percent where launches have
few tiles, and about one where they have many.
"""
_TP_BY_TILES_BUDGET = 120_000
"""The budget in CTAs for TP by tiles. A budget a third larger finds settings less than 0.1% faster.

It may have any number of finalists, since only a probe shows with which settings early rows get ahead.
"""

Progress = Callable[[int, int], None]
"""Takes the steps that are done, which never fall, and their total, which never changes."""


def share_of(progress: Progress | None, start: float, stop: float) -> Progress:
    """Returns the Progress of a part of the work, which takes the whole from one percentage to another."""

    def report(done: int, total: int) -> None:
        if progress:
            progress(int(start + (stop - start) * done / total), 100)

    return report


def resolve(case: Case, engine: Engine = "des") -> Case:
    """Returns the case with its best strategy, if it names none, and every setting that the strategy uses."""
    return best_trial(case, engine).case


def latency_us(case: Case, engine: Engine = "des") -> float:
    """Returns the latency that `predict` gives, without the cost of explaining it."""
    return best_trial(case, engine).latency_us(engine)


def best_trial(case: Case, engine: Engine, progress: Progress | None = None) -> Trial:
    """Returns the fastest setting that fits in memory or, if none does, the fastest."""
    check_choice("engine", engine, get_args(Engine))
    if case.as_device is not None:  # Its settings are those that suit all devices together.
        whole = best_trial(replace(case, as_device=None), engine, progress).case
        return Trial(replace(whole, as_device=case.as_device))
    if case.settings.strategy is not None:
        return best_trials(case, engine, progress, with_deployed=False)[0]
    rivals = [under(case, name) for name in STRATEGIES if not omission(case, name)]
    step = 100 / len(rivals)
    trials = (
        best_trial(own, engine, share_of(progress, i * step, (i + 1) * step)) for i, own in enumerate(rivals)
    )
    return min(trials, key=lambda trial: _standing(trial, engine))


def best_trials(
    case: Case, engine: Engine, progress: Progress | None = None, *, with_deployed: bool = True
) -> list[Trial]:
    """Returns a strategy's best setting and then, if no engine offers that, the best that one does offer."""
    screened = screen(case, share_of(progress, 0, 30))
    trials = [_confirmed(screened, engine, share_of(progress, 30, 80))]
    if progress and engine == "des":  # A setting with no rival has not been simulated yet.
        trials[0].probe(_advancing(share_of(progress, 80, 90), 1))
    offered = [trial for trial in screened if trial.layout.is_deployed]
    if with_deployed and case.workload.decoder and offered and not trials[0].layout.is_deployed:
        trials.append(_confirmed(offered, engine, share_of(progress, 90, 100)))
        if _standing(trials[1], engine) <= _standing(trials[0], engine):
            del trials[0]  # The screen had the two in the wrong order.
    share_of(progress, 0, 100)(1, 1)
    return trials


def _standing(trial: Trial, engine: Engine) -> tuple[bool, float]:
    """Returns a sort key that puts trials which fit in memory first, and then the fastest."""
    return not trial.fits, trial.latency_us(engine)


def under(case: Case, strategy: str) -> Case:
    """Returns the case with this strategy and its other settings unchanged."""
    return replace(case, settings=replace(case.settings, strategy=strategy))


def omission(case: Case, name: str) -> str | None:
    """Says why a comparison leaves a strategy out, if it does."""
    strategy = STRATEGIES[name]
    if case.workload.kernels and not strategy.takes_user_kernels:
        return "it cannot hold a user's kernel"
    return strategy.redundant(case)


def _confirmed(screened: Sequence[Trial], engine: Engine, progress: Progress) -> Trial:
    """Returns the best of the screened trials, which come in the analytical model's order."""
    fitting = (trial for trial in screened if trial.fits)
    first = next(fitting, None) if len(screened) > 1 else None
    if first is None or engine == "analytic":
        return first or screened[0]
    finalists, spent, budget = [first], first.probe_cost, _SIMULATION_BUDGET
    is_banded = bool(first.case.workload.decoder and first.layout.kernels)
    is_tp_by_tiles = first.layout.sums == "tiles" and not first.layout.is_ring
    if is_banded:  # On partitions the model also misses the clock that a ramp's idle devices leave to others.
        budget = (_TP_BY_TILES_BUDGET if is_tp_by_tiles else _BANDED_BUDGET) * (3 if first.case.sms else 1)
    margin = _LIBRARY_MARGIN if first.case.workload.decoder and not (is_banded or first.case.sms) else _MARGIN
    most = _BANDED_FINALISTS if is_banded and not is_tp_by_tiles else len(screened)
    for trial in fitting:
        spent += trial.probe_cost
        is_close = trial.latency_us("analytic") <= first.latency_us("analytic") * (1 + margin)
        if spent > budget or not is_close or len(finalists) == most:
            break
        finalists.append(trial)
    if len(finalists) == 1:
        return first
    advance = _advancing(progress, len(finalists))
    # Probes of one layout on the same layers are off by about as much, so they decide among its settings.
    leaders: dict[tuple[int, str, int], Trial] = {}
    for trial in sorted(finalists, key=lambda trial: trial.probe(advance).latency_us):
        leaders.setdefault((trial.layout.groups, trial.layout.split, trial.probed_layers), trial)
    best, *rivals = (trial for trial in finalists if trial in leaders.values())
    for rival in rivals:
        if _may_win(rival, best) and rival.latency_us("des") < best.latency_us("des"):
            best = rival
    return best


def _may_win(rival: Trial, best: Trial) -> bool:
    """Whether a rival with another layout or another probe is worth simulating in depth.

    Its probe gets the benefit of the doubt, unless the analytical model also puts it clearly behind.
    """
    probe = rival.probe()
    is_behind = rival.latency_us("analytic") > best.latency_us("analytic") * (1 + _CLEAR)
    return bool(probe.latency_us - (0 if is_behind else probe.doubt_us) < best.latency_us("des"))


def _advancing(progress: Progress, simulations: int) -> Advance:
    """Returns an Advance that reports the finished shares of this many simulations to `progress`."""
    done = 0.0

    def advance(share: float) -> None:
        nonlocal done
        done += share
        progress(int(100 * done), 100 * simulations)

    return advance
