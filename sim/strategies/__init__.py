"""Strategies: each places a Graph's nodes on devices. A new one is a file here and a line below."""

from dataclasses import replace
from itertools import product

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError, unknown
from ctaflow.sim.plan.device_share import device_share
from ctaflow.sim.plan.lowering import lower
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.strategies.block import place_blocks
from ctaflow.sim.strategies.context import CONTEXT
from ctaflow.sim.strategies.decoder import place_decoder
from ctaflow.sim.strategies.hybrid import HYBRID
from ctaflow.sim.strategies.microbatch import MICROBATCH
from ctaflow.sim.strategies.pipeline import PIPELINE
from ctaflow.sim.strategies.ring import RING_SPLITS
from ctaflow.sim.strategies.single import SINGLE
from ctaflow.sim.strategies.strategy import Options, Strategy
from ctaflow.sim.strategies.tp import TP, TP_OVERLAP
from ctaflow.sim.strategies.tp_async import TP_ASYNC

STRATEGIES: dict[str, Strategy] = {
    strategy.name: strategy
    for strategy in (SINGLE, PIPELINE, MICROBATCH, TP, TP_OVERLAP, TP_ASYNC, HYBRID, CONTEXT)
}


def strategy_of(case: Case) -> Strategy:
    """The strategy that the case names. It is refused if it cannot hold the workload."""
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
    """The values to try for each setting that the case's strategy uses: just one where the case gives it."""
    given = case.settings.given()
    options = strategy_of(case).options(case)
    return {name: [given[name]] if name in given else values for name, values in options.items()}


def candidates(case: Case) -> list[Case]:
    """Every complete setting of the case's strategy. Settings that it doesn't use are dropped."""
    options = open_options(case)
    combinations = (dict(zip(options, values, strict=True)) for values in product(*options.values()))
    distinct = dict.fromkeys(Settings(case.settings.strategy, **values) for values in combinations)
    return [replace(case, settings=settings) for settings in distinct]


def make_plan(case: Case) -> Plan:
    """The case must give every setting that its strategy uses. Any other is dropped."""
    strategy, given = strategy_of(case), case.settings.given()
    options = open_options(case)
    undecided = (name for name, values in options.items() if len(values) > 1 and None not in values)
    if missing := [name for name in undecided if name not in given]:
        raise InputError(f"a plan for {strategy.name} needs {' and '.join(missing)}")
    settings = Settings(strategy.name, **{name: values[0] for name, values in options.items()})
    case = replace(case, settings=settings)
    surround = place_blocks if case.workload.scope == "mlp" else place_decoder
    plan = lower(case.workload, case.placement, surround(case, strategy.place))
    return plan if case.as_device is None else device_share(plan, case.as_device)
