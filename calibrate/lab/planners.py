"""Plans, predicts and compiles the coming cases on spare cores, while the GPUs measure earlier ones."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from contextlib import ExitStack, suppress
from typing import NamedTuple

import loky

from ctaflow.calibrate.bench.steps import Benchmark
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.launchers.stages.choice import build_ahead
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import CtaflowError
from ctaflow.sim.planner import resolve
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.processes import processes
from ctaflow.sim.strategies import make_plan

_MOST_PLANNERS = 16
_NICENESS = 10
_ANALYSES, _SIMULATIONS = 30, 2
"""A fit runs each model about this often on each row."""


class PlannedCase(NamedTuple):
    settings: Settings
    predicted_us: float
    fit_s: float
    """Roughly the time that the case's row adds to a fit on this machine."""


def plan_case(case: Case, gpu: GpuInfo) -> PlannedCase:
    """Plans and predicts a case, and compiles its kernels into the cache."""
    trial = Trial(resolve(case))
    began_s = time.process_time()
    predicted_us = trial.latency_us("des")
    simulated_s = time.process_time()
    trial.analyse(case.system)
    fit_s = _SIMULATIONS * (simulated_s - began_s) + _ANALYSES * (time.process_time() - simulated_s)
    if trial.case.settings.tile:
        build_ahead([make_plan(trial.case)], gpu)
    return PlannedCase(trial.case.settings, predicted_us, fit_s)


class Planners:
    """Plans the steps' cases in order, and leaves a core free for each rank and for the worker."""

    def __init__(self, steps: Sequence[Benchmark], gpu: GpuInfo, ranks: int) -> None:
        self._cases = {step.name: step.case for step in steps if step.case}
        self._gpu, self._jobs = gpu, min(max(loky.cpu_count() - ranks - 1, 1), _MOST_PLANNERS)
        self._plans: dict[str, Future[PlannedCase]] = {}
        self._late: set[str] = set()
        self._pool = ExitStack()

    def start(self) -> None:
        """Starts on every case that has no plan yet."""
        planned = {name for name, plan in self._plans.items() if plan.done() and not plan.exception()}
        self.stop()
        self._plans, self._late = {name: self._plans[name] for name in planned}, set()
        executor = self._pool.enter_context(processes(self._jobs))
        with suppress(BrokenExecutor):  # `plan` meets the same error, and starts again.
            for name, case in self._cases.items():
                if name not in planned:
                    self._plans[name] = executor.submit(_plan_gently, case, self._gpu)

    def wait_for(self, step: Benchmark, seconds: float) -> bool:
        """Waits for the end of planning for a step, and returns False if that takes over `seconds`."""
        if (plan := self._plans.get(step.name)) and wait([plan], max(seconds, 0)).not_done:
            self._late.add(step.name)
            return False
        return True

    def unready(self) -> set[str]:
        """Returns the names of the steps that were waited for in vain, and still have no plan."""
        return {name for name in self._late if not self._plans[name].done()}

    def plan(self, step: Benchmark) -> PlannedCase:
        """Returns a plan that was waited for. One planner's death ends them all, so they start again."""
        try:
            return self._plans[step.name].result()
        except (BrokenExecutor, KeyError):
            self.start()
            raise CtaflowError("a process that plans cases died") from None

    def stop(self) -> None:
        self._pool.close()


def _plan_gently(case: Case, gpu: GpuInfo) -> PlannedCase:
    """Plans at a low priority, so that the processes which launch timed work never wait for a core."""
    os.nice(max(_NICENESS - os.nice(0), 0))
    try:
        return plan_case(case, gpu)
    except CtaflowError:
        raise
    except Exception as error:
        raise CtaflowError(f"planning failed with {type(error).__name__}: {error}") from None
