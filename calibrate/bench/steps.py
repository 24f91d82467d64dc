"""Lists the steps of a calibration, most valuable first, and takes those that a folder doesn't hold yet."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ctaflow.calibrate.bench import cases, kernels, key_cases, planning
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

Stage = Literal["health", "correctness", "links", "paper", "models", "mechanisms", "sweeps", "rest"]
"""The groups of steps, most valuable first. Only `lab` takes the first two."""

SPREAD = "x_spread"
"""The column that holds the spread of a case's samples, as a share of their median."""
TRACE_FOLDER = "trace"
_CHECKED_LAYERS = 8
"""The most layers with which the whole plan of one device's share is checked, as it must fit on one GPU."""


class Benchmark(NamedTuple):
    """One step of a calibration. Its rows are stored together, or not at all.

    A step can be pickled, so that another process can take it.
    """

    stage: Stage
    task: str
    """What the progress bar says."""
    table: str
    name: str
    """Identifies the step when a calibration resumes, so it is stable and unique within its table."""
    measure: Callable[..., Iterable[Cells]]
    """Is called with the step's case at the planner's settings, or with the driver if there is no case."""
    case: Case | None = None
    ranks: int = 0
    """How many processes the step starts, one for each device."""
    expected_s: float = 2.0
    """Roughly how long the step takes on an H200, once its kernels are compiled and its ranks run."""

    def rows(self, driver: Driver, planned: Case | None) -> list[Cells]:
        return list(self.measure(planned or driver))


def measure_machine(driver: Driver, system: System, folder: Path, progress: Progress) -> list[str]:
    """Fills `folder` with raw rows, and returns notes on what was resumed or couldn't be measured."""
    journal = Journal(folder, machine_record(driver))
    steps = calibration_steps(system, linked_gpus(driver), folder)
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
            journal.add(step.table, step.name, step.rows(driver, step.case and planned[step.case]))
    progress("Measured", len(steps), len(steps))
    return list(dict.fromkeys(notes))


def calibration_steps(system: System, gpus: int, folder: Path) -> list[Benchmark]:
    """Returns every step once, for a machine on which `gpus` GPUs can reach one another.

    The numbers of ranks fall and rise from stage to stage, so that each stage can reuse the last one's ranks.
    """
    gpus = min(gpus, system.node.gpus)
    # No shipped row of this runtime crosses a link, so cases on several GPUs come before those on one.
    planned = sorted(cases.planned_cases(system, gpus), key=lambda case: -ranks_of(case))
    steps: dict[str, Benchmark] = {}
    for step in chain(
        _link_steps(system, gpus),
        _case_steps("paper", key_cases.paper_cases(system, gpus)),
        _case_steps("models", key_cases.model_cases(system, gpus)),
        _mechanism_steps(system),
        _case_steps("sweeps", key_cases.paper_sweeps(system, gpus)),
        _case_steps("rest", chain(key_cases.further_model_cases(system, gpus), planned)),
        _case_steps("rest", cases.swept_cases(system)),
        _last_steps(system, folder),
    ):
        steps.setdefault(step.name, step)
    return list(steps.values())


def case_name(case: Case) -> str:
    """Returns the name of the step that times this case."""
    return f"case {zlib.crc32(command_line(case).encode()):08x}"


def ranks_of(case: Case) -> int:
    """Returns how many processes a case starts by itself. Only one on several whole GPUs starts any."""
    return case.devices if case.devices > 1 and case.sms is None and case.as_device is None else 0


def _link_steps(system: System, gpus: int) -> Iterator[Benchmark]:
    for ranks in reversed(cases.device_counts(gpus)):
        step = _micro_step("links", "Timing collectives", "nccl", system, "collectives", ranks)
        yield step._replace(ranks=ranks, expected_s=5.0)
    if gpus > 1:
        yield _micro_step("links", "Timing a link", "micro", system, "peer_link")


def _mechanism_steps(system: System) -> Iterator[Benchmark]:
    sms = system.gpu.sms
    yield _micro_step("mechanisms", "Timing launches", "micro", system, "launches")
    for busy in (16, 64, sms):
        yield _micro_step("mechanisms", "Timing HBM and L2", "micro", system, "memory", busy)
    yield _micro_step("mechanisms", "Timing pinned host memory", "micro", system, "host_link")
    yield _step(
        "mechanisms", "Timing the protocol", "micro", partial(_traced, kernels.protocol_steps, system)
    )
    loads = [*((busy, 8) for busy in (32, *range(80, sms, 16), sms)), *((sms, band) for band in (2, 4, 16))]
    for busy, band in loads:
        measure = partial(_traced, kernels.clock_against_load, system)
        yield _step("mechanisms", "Timing tiles against load", "clock_vs_load", measure, busy, band)


def _last_steps(system: System, folder: Path) -> Iterator[Benchmark]:
    measure = partial(_traced, kernels.clock_over_time, system)
    yield _step("rest", "Timing the clock over time", "clock_over_time", measure)._replace(expected_s=5.0)
    trace = partial(_keep_trace, system, folder / TRACE_FOLDER)
    yield Benchmark("rest", "Tracing a pipeline", f"{TRACE_FOLDER}/summary", "trace", trace)


def _micro_step(stage: Stage, task: str, table: str, system: System, method: str, *sizes: int) -> Benchmark:
    return _step(stage, task, table, partial(_micro, system.gpu.model, method), *sizes)


def _step(stage: Stage, task: str, table: str, measure: Callable[..., list[Cells]], *sizes: int) -> Benchmark:
    name = " ".join([task.removeprefix("Timing "), *map(str, sizes)])
    return Benchmark(stage, task, table, name, partial(measure, sizes))


def _micro(model: str, method: str, sizes: tuple[int, ...], driver: Driver) -> list[Cells]:
    return [asdict(row) for row in getattr(Microbenchmarks(driver, model), method)(*sizes)]


def _traced(
    benchmark: Callable[..., Iterable[Any]], system: System, sizes: tuple[int, ...], _: Driver
) -> list[Cells]:
    return [asdict(row) for row in benchmark(system, *sizes)]


def _keep_trace(system: System, folder: Path, _: Driver) -> Iterator[Cells]:
    run, trace = kernels.traced(cases.traced_case(system))
    save_trace(folder, run.case, trace)
    yield {"tiles": len(trace.ctas)}


def _case_steps(stage: Stage, wanted: Iterable[Case]) -> Iterator[Benchmark]:
    for case in wanted:
        measure = partial(_time_case, PLANNED if case.settings.given().keys() <= {"strategy"} else SWEPT)
        task, expected_s = f"Timing cases: {case.settings.strategy}", 2.0 + case.workload.blocks / 8
        yield Benchmark(stage, task, CASES, case_name(case), measure, case, ranks_of(case), expected_s)


def _time_case(source: str, planned: Case) -> Iterator[Cells]:
    if planned.as_device is not None:
        # One device's share has no result to check, so its kernels are checked in the whole plan.
        sms = cases.partition_sms(planned.system, planned.devices)
        workload = replace(planned.workload, blocks=min(planned.workload.blocks, _CHECKED_LAYERS))
        kernels.checked(replace(planned, workload=workload, as_device=None, sms=sms))
    run = kernels.timed(planned)
    yield {**case_row(run, source), SPREAD: round(run.spread, 4)}
