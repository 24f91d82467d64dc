"""The steps that a lab takes before it times anything: finding the GPUs, their health, and correctness."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from ctaflow.calibrate.bench import cases, detection, kernels, key_cases
from ctaflow.calibrate.bench.journal import Cells
from ctaflow.calibrate.bench.steps import Benchmark, case_name
from ctaflow.calibrate.lab.results import HealthCheck
from ctaflow.calibrate.node import accept_node
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.launchers.stages.choice import choose_kernel
from ctaflow.runtime.machine import start_driver
from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.strategies import candidates, make_plan

HEALTH, CORRECTNESS = "log/health", "log/correctness"
_LOAD_SHARE, _LOAD_S = 1 / 300, (1.0, 20.0)
"""Each load on all GPUs at once lasts this share of the lab's time, within these bounds."""
_PART_S, _NCCL_S = 0.5, 15.0
"""Roughly how long the acceptance test takes to load one part alone, and to start NCCL on several GPUs."""


class Survey(NamedTuple):
    """What a machine has."""

    machine: Machine
    system: System
    gpu: GpuInfo
    linked: int
    """How many GPUs can reach one another, and are within the system's node."""


def survey(preset: str | None) -> Survey:
    """Asks the driver about this machine. `preset` is by default the nearest one."""
    driver = start_driver()
    system = detection.this_machine(driver, load_system(preset) if preset else None)
    gpu = driver.gpus()[0]
    # Choosing a kernel runs any self-check that it needs. The planners would each run it on a GPU in use.
    with suppress(CtaflowError):
        choose_kernel(next(iter(make_plan(candidates(cases.traced_case(system))[0]).tiled.values())), gpu)
    linked = min(detection.linked_gpus(driver), system.node.gpus)
    return Survey(detection.machine_record(driver), system, gpu, linked)


def checking_steps(found: Survey, lab_s: float) -> Iterator[Benchmark]:
    """Yields a short acceptance test of the GPUs that are there, and then a check of each strategy."""
    gpus, load_s = found.machine.gpus, min(max(lab_s * _LOAD_SHARE, _LOAD_S[0]), _LOAD_S[1])
    expected_s = _PART_S * gpus * (gpus + 2) + 3 * load_s + _NCCL_S * (gpus > 1)
    health = partial(_test_health, found.system.profile, gpus, load_s)
    yield Benchmark("health", "Testing every GPU and link", HEALTH, "health", health, expected_s=expected_s)
    for case in key_cases.checked_cases(found.system, found.linked):
        task = f"Checking {case.settings.strategy}"
        yield Benchmark("correctness", task, CORRECTNESS, case_name(case), _check, case, case.devices)


def _test_health(preset: str | None, gpus: int, load_s: float, _: Driver) -> Iterator[Cells]:
    for each in accept_node(preset, gpus=gpus, seconds=load_s).checks:
        yield asdict(
            HealthCheck(group=each.group, subject=each.subject, outcome=each.outcome, detail=each.detail)
        )


def _check(case: Case) -> Iterator[Cells]:
    """Checks a case's result, with a process for each device. Its time is never kept."""
    run = kernels.checked(case) if case.sms is None else kernels.checked(case, processes=True)
    yield {
        "strategy": run.strategy,
        "scope": case.workload.scope,
        "devices": case.devices,
        "sms": case.sms,
        "kernel": run.kernel,
        "error": f"{run.error:.3g}",
        "tolerance": f"{run.tolerance:.3g}",
    }
