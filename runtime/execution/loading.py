"""From a Case to an Executor on this machine."""

from collections.abc import Sequence
from dataclasses import replace

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.weights.given import Array, Weights
from ctaflow.runtime.weights.parameters import make_parameters
from ctaflow.sim.case import Case
from ctaflow.sim.planner import resolve
from ctaflow.sim.strategies import make_plan


def load(
    driver: Driver, case: Case, weights: Weights | Sequence[Array] | None, options: StageOptions | None = None
) -> tuple[Case, Executor]:
    """The case with its settings filled in, and its plan loaded onto the GPUs."""
    case = resolve(case)
    host_link = case.sms is not None and case.system.link.between_partitions == "host"
    options = replace(options or StageOptions(), host_link=host_link)
    return case, Executor(driver, make_plan(case), make_parameters(driver, case.workload, weights), options)
