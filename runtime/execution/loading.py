"""Plans a Case and loads it onto this machine's GPUs."""

import warnings
from dataclasses import replace

from ctaflow.runtime import machine
from ctaflow.runtime.cuda.driver import Driver, get_driver
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.weights.given import GivenWeights
from ctaflow.runtime.weights.parameters import make_parameters
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.planner import resolve
from ctaflow.sim.planner.runnable import check_runnable
from ctaflow.sim.strategies import make_plan


def load(
    driver: Driver, case: Case, weights: GivenWeights | None, options: StageOptions | None = None
) -> tuple[Case, Executor]:
    """Returns the case with its settings filled in, and an Executor that has its plan on the GPUs."""
    check_runnable(case)
    case = resolve(case)
    host_link = case.sms is not None and case.system.link.between_partitions == "host"
    options = replace(options or StageOptions(), host_link=host_link)
    return case, Executor(driver, make_plan(case), make_parameters(driver, case.workload, weights), options)


def load_for_calls(
    case: Case, weights: GivenWeights | None, *, deadline_s: float | None, stream_wait: bool = False
) -> tuple[Case, Executor]:
    """Like `load`, for `prepare` and `prepare_model`, which need a plan that computes the whole result."""
    driver = get_driver()
    if deadline_s is not None and not 0 < deadline_s < 1e6:
        raise InputError(f"deadline_s must be a positive time, not {deadline_s!r}")
    if case.as_device is not None:
        raise InputError("one device's share of a plan gives no result, so it can only be measured")
    if note := machine.mismatch(driver, case):
        warnings.warn(note, stacklevel=3)
    return load(driver, case, weights, StageOptions(deadline_s=deadline_s, stream_wait=stream_wait))
