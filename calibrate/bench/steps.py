"""Takes every measurement of a calibration that the folder of raw rows doesn't hold yet."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ctaflow.calibrate.bench import cases, kernels, planning
from ctaflow.calibrate.bench.detection import linked_gpus, machine_record, noting_refusal
from ctaflow.calibrate.bench.journal import CASES, Cells, Journal, case_row
from ctaflow.calibrate.bench.micro import Microbenchmarks
from ctaflow.calibrate.groups import PLANNED, SWEPT
from ctaflow.calibrate.results import Progress
from ctaflow.calibrate.trace_tables import save_trace
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.sim.case import Case
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.cells import command_line


class Benchmark(NamedTuple):
    """One step of a calibration. Its rows are stored together, or not at all."""

    task: str
    """What the progress bar says."""
    table: str
    name: str
    """Identifies the step when a calibration resumes, so it is stable and unique within its table."""
    measure: Callable[..., Iterable[Cells]]
    case: Case | None = None
    """The case that the step times, if any. `measure` is called with it, at the planner's settings."""


def measure_machine(driver: Driver, system: System, folder: Path, progress: Progress) -> list[str]:
    """Fills `folder` with raw rows, and returns notes on what was resumed or couldn't be measured."""
    journal = Journal(folder, machine_record(driver))
    steps = list(_steps(driver, system))
    pending = [step for step in steps if not journal.has(step.table, step.name)]
    notes = []
    if resumed := len(steps) - len(pending):
        notes.append(
            f"{resumed} of {len(steps)} steps were already in {folder}. Delete it to measure afresh."
        )
    planned = planning.prepare([step.case for step in pending if step.case], driver.gpus()[0], progress)
    for done, step in enumerate(pending, resumed):
        progress(step.task, done, len(steps))
        with noting_refusal(driver, step.task, notes):
            rows = step.measure(planned[step.case]) if step.case else step.measure()
            journal.add(step.table, step.name, rows)
    if not (folder / "trace" / "case.csv").exists():
        with noting_refusal(driver, "Tracing a pipeline", notes):
            run, trace = kernels.traced(cases.traced_case(system))
            save_trace(folder / "trace", run.case, trace)
    progress("Measured", len(steps), len(steps))
    return list(dict.fromkeys(notes))


def _steps(driver: Driver, system: System) -> Iterator[Benchmark]:
    micro, sms = Microbenchmarks(driver, system.gpu.model), system.gpu.sms
    gpus = min(linked_gpus(driver), system.node.gpus)
    yield _step("Timing launches", "micro", micro.launches)
    for busy in (16, 64, sms):
        yield _step("Timing HBM and L2", "micro", micro.memory, busy)
    yield _step("Timing pinned host memory", "micro", micro.host_link)
    yield _step("Timing the protocol", "micro", partial(kernels.protocol_steps, system))
    loads = [*((busy, 8) for busy in (32, *range(80, sms, 16), sms)), *((sms, band) for band in (2, 4, 16))]
    for busy, band in loads:
        measure = partial(kernels.clock_against_load, system)
        yield _step("Timing tiles against load", "clock_vs_load", measure, busy, band)
    for case in cases.planned_cases(system, gpus):
        yield _case_step(case, PLANNED)
    for case in cases.swept_cases(system):
        yield _case_step(case, SWEPT)
    if gpus > 1:
        yield _step("Timing a link", "micro", micro.peer_link)
    for ranks in (count for count in (2, 4, 8) if count <= gpus):
        yield _step("Timing collectives", "nccl", micro.collectives, ranks)
    yield _step("Timing the clock over time", "clock_over_time", partial(kernels.clock_over_time, system))


def _step(task: str, table: str, measure: Callable[..., Iterable[Any]], *arguments: int) -> Benchmark:
    name = " ".join([task.removeprefix("Timing "), *map(str, arguments)])
    return Benchmark(task, table, name, lambda: map(asdict, measure(*arguments)))


def _case_step(case: Case, source: str) -> Benchmark:
    def measure(planned: Case) -> Iterator[Cells]:
        if planned.as_device is not None:
            # One device's share has no result to check, so its kernels are checked in the whole plan.
            sms = cases.partition_sms(planned.system, planned.devices)
            kernels.timed(replace(planned, as_device=None, sms=sms))
        yield case_row(kernels.timed(planned), source)

    name = f"case {zlib.crc32(command_line(case).encode()):08x}"
    return Benchmark(f"Timing cases: {case.settings.strategy}", CASES, name, measure, case)
