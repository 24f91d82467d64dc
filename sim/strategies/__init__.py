"""From a strategy's name and settings to a Plan.

A strategy is only a name for a region of the space of layouts. `table` says which region, and `options` which
settings are worth trying there. `placing` then places any Layout, and knows no strategy's name.
"""

from dataclasses import replace
from itertools import product

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError, unknown
from ctaflow.sim.plan.device_share import device_share
from ctaflow.sim.plan.lowering import lower
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.strategies.layout import RING_SPLITS, Layout
from ctaflow.sim.strategies.options import Options
from ctaflow.sim.strategies.placing import place
from ctaflow.sim.strategies.table import STRATEGIES, Strategy

__all__ = ["STRATEGIES", "Layout", "Strategy", "candidates", "layout_of", "make_plan", "open_options"]


def strategy_of(case: Case) -> Strategy:
    """Returns the strategy that the case names, or refuses one that cannot hold the workload."""
    name = case.settings.strategy
    if name is None or name not in STRATEGIES:
        raise unknown("strategy", name, STRATEGIES)
    strategy = STRATEGIES[name]
    if case.workload.scope == "mlp" and case.settings.split in RING_SPLITS:
        raise InputError(
            f"split {case.settings.split} deals out whole layers, so it needs --scope layer or model"
        )
    if case.workload.kernels and not strategy.takes_user_kernels:
        raise InputError(f"strategy {name} cannot hold a user's kernel; use pipeline")
    return strategy


def open_options(case: Case) -> Options:
    """Returns the values to try for each setting that the strategy uses: only one if the case gives it."""
    given = case.settings.given()
    options = strategy_of(case).options(case)
    return {name: [given[name]] if name in given else values for name, values in options.items()}


def with_values(case: Case, values: dict[str, object]) -> Case:
    """Returns the case with these settings, less any that the others leave without effect."""
    name = case.settings.strategy
    case = replace(case, settings=Settings(name, **values))  # type: ignore[arg-type]
    used = strategy_of(case).options(case)
    if all(each in used for each in values):
        return case
    return with_values(case, {each: value for each, value in values.items() if each in used})


def candidates(case: Case) -> list[Case]:
    """Returns every complete setting of the case's strategy. Settings that it doesn't use are dropped."""
    options = open_options(case)
    cases = (with_values(case, dict(zip(options, each, strict=True))) for each in product(*options.values()))
    return list({each.settings: each for each in cases}.values())


def layout_of(case: Case) -> Layout:
    """Returns the Layout of a case that gives every setting which its strategy uses."""
    strategy, given, options = strategy_of(case), case.settings.given(), open_options(case)
    undecided = (name for name, values in options.items() if len(values) > 1 and None not in values)
    if missing := [name for name in undecided if name not in given]:
        raise InputError(f"a plan for {strategy.name} needs {' and '.join(missing)}")
    settings = Settings(strategy.name, **{name: values[0] for name, values in options.items()})
    return strategy.layout(replace(case, settings=settings))


def make_plan(case: Case, *, slots: int | None = None) -> Plan:
    """Returns the Plan of all layers and all ranks, for a case whose settings are filled in.

    With `slots`, a model's Plan serves any batch of up to that many requests, and not just the workload's.
    """
    layout = layout_of(case)
    plan = lower(case.workload, case.placement, place(case, layout, case.workload, slots))
    return plan if case.as_device is None else device_share(plan, case.as_device)
