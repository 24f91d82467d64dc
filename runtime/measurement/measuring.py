"""Measures cases, by the same method for every strategy."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ctaflow.runtime import machine
from ctaflow.runtime.cuda.driver import Driver, get_driver
from ctaflow.runtime.execution.loading import load
from ctaflow.runtime.execution.runs import Graphs
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.measurement.checking import tolerance, why_unchecked
from ctaflow.runtime.measurement.kernel_speed import speed_vs_cublas
from ctaflow.runtime.measurement.timing import GATE_S
from ctaflow.runtime.measurement.tracing import record_trace
from ctaflow.runtime.measurement.trial import REST_S, TimingTrial
from ctaflow.runtime.results import Clocks, Measurement
from ctaflow.runtime.weights.given import GivenWeights
from ctaflow.sim import limits
from ctaflow.sim.case import Case
from ctaflow.sim.errors import CtaflowError, StallError, check_count
from ctaflow.sim.ops.gemm import TiledGemm, largest_gemm

SAMPLES = 7
_UNSTEADY_SPREAD = 0.10
_HOST_BOUND_SHARE = 0.8


def measure(
    case: Case,
    *,
    weights: GivenWeights | None = None,
    check: bool = True,
    against_cublas: bool = True,
    trace: bool = False,
    samples: int | None = None,
) -> Measurement:
    """Times a case on this machine's GPUs, on random input. The planner fills in any setting that is unset.

    `check` compares the output with a float64 reference; a wrong one is returned with `correct` false.
    `against_cublas` also times our kernel alone beside cuBLAS. `samples` is the number of rested runs.
    """
    subject = Subject(get_driver(), case, weights)
    take_turns([subject], samples)
    return subject.result(check=check, against_cublas=against_cublas, trace=trace)


def measure_together(
    cases: Iterable[Case], *, check: bool = False, samples: int | None = None
) -> list[Measurement]:
    """Times the cases in turns, so that a drift in the machine touches all alike. All must fit at once."""
    subjects = [Subject(get_driver(), case) for case in cases]
    take_turns(subjects, samples)
    return [subject.result(check=check) for subject in subjects]


def take_turns(subjects: Sequence["Subject"], samples: int | None = None) -> None:
    """Takes `samples` rested runs of each subject in turn, or one series of a looped one."""
    samples = SAMPLES if samples is None else samples
    check_count("samples", samples, limits.MAX_REPEATS)
    for turn in range(samples):
        for subject in subjects:
            if subject.case.timing.duty == "rested" or turn == 0:
                subject.sample(last=subject.case.timing.duty == "looped" or turn == samples - 1)


def _adding(extra: Callable[[Measurement], Measurement], result: Measurement, otherwise: str) -> Measurement:
    """Returns `extra(result)`. If that fails, it returns `result` with the note `otherwise` and the cause."""
    try:
        return extra(result)
    except (CtaflowError, MemoryError) as failure:
        return replace(result, notes=(*result.notes, f"{otherwise}: {_described(failure)}"))


def _described(failure: Exception) -> str:
    return str(failure) if isinstance(failure, CtaflowError) else f"{type(failure).__name__}: {failure}"


class Subject:
    """A case that is loaded and warm, and the samples taken of it so far."""

    def __init__(
        self,
        driver: Driver,
        case: Case,
        weights: GivenWeights | None = None,
        *,
        options: StageOptions | None = None,
    ) -> None:
        self.case, executor = load(driver, case, weights, options)
        self.trial = TimingTrial(executor, case.timing)
        self._hardware = machine.hardware(driver, executor.devices.gpus)
        self._samples_us: list[float] = []
        self._clocks: tuple[Clocks, ...] = ()

    def sample(self, *, last: bool) -> None:
        looped = self.case.timing.duty == "looped"
        self._samples_us += self.trial.looped_us() if looped else [self.trial.rested_us()]
        if last:
            self._clocks = machine.clocks(self._hardware.gpus)

    def result(
        self, *, check: bool = False, against_cublas: bool = False, trace: bool = False
    ) -> Measurement:
        """Returns the measurement. A failure of the check, the trace or the comparison becomes a note."""
        workload, executor = self.case.workload, self.trial.executor
        low, latency_us, high = np.percentile(self._counted_us, [10, 50, 90]).tolist()
        spread, gemm = (high - low) / latency_us, largest_gemm(executor.plan.operations.values())
        result = Measurement(
            case=self.case,
            latency_us=latency_us,
            samples_us=tuple(self._samples_us),
            spread=spread,
            method=self._method(),
            hardware=self._hardware,
            clocks=self._clocks,
            error=None,
            tolerance=tolerance(workload),
            kernel="cuBLAS",
            speed_vs_cublas=1.0,
            notes=tuple(self._notes(latency_us, spread, check)),
        )
        if gemm:
            kernel = executor.stages.kernels[gemm.name]
            result = replace(result, kernel=kernel.name, speed_vs_cublas=None, fallback=self._fallback)
        if trace:
            result = _adding(self._traced, result, "no trace was recorded")
        if gemm and against_cublas:
            result = _adding(partial(self._compared, gemm), result, "the kernel was not timed beside cuBLAS")
        return self._checked(result) if check and not why_unchecked(self.case) else result

    def _traced(self, result: Measurement) -> Measurement:
        trace, cycles = record_trace(self.trial.executor, gated=self.case.timing.launch == "queued")
        return replace(result, trace=trace, tile_cycles=cycles)

    def _compared(self, gemm: TiledGemm, result: Measurement) -> Measurement:
        return replace(result, speed_vs_cublas=speed_vs_cublas(self.trial.executor.driver, self.case, gemm))

    def _checked(self, result: Measurement) -> Measurement:
        try:
            return replace(result, error=self.trial.error())
        except StallError as stall:
            return replace(result, error=math.nan, notes=(*result.notes, f"the checked run stalled: {stall}"))
        except Exception as failure:  # CuPy's errors and those of a user's `reference` share no other base.
            reason = _described(failure)
            notes = (*result.notes, f"the output was not checked: {reason}")
            return replace(result, check_failure=reason, notes=notes)

    @property
    def _fallback(self) -> bool:
        return any(kernel.fallback for kernel in self.trial.executor.stages.kernels.values())

    @property
    def _settles(self) -> bool:
        return self.case.timing.duty == "looped" and self.case.timing.repeats is None

    @property
    def _counted_us(self) -> list[float]:
        return self._samples_us[len(self._samples_us) // 2 :] if self._settles else self._samples_us

    def _method(self) -> str:
        timing, count = self.case.timing, len(self._samples_us)
        runs = f"{count} runs, each after {REST_S * 1000:g} ms of rest or more"
        if timing.duty == "looped":
            runs = f"{'the last half of ' if self._settles else ''}{count} runs in a row"
        if timing.launch == "eager":
            launches = f"eager launches, which took this host {np.median(self.trial.host_us):.0f} µs each"
        elif isinstance(self.trial.launcher, Graphs):
            launches = "a graph queued behind a gate"
        else:
            launches = f"{'the first ' if self.trial.outruns_gate else ''}launches queued behind a gate"
        return f"median of {runs}; {launches}"

    def _notes(self, latency_us: float, spread: float, check: bool) -> Iterable[str]:
        if note := machine.mismatch(self.trial.executor.driver, self.case):
            yield note
        if check and (reason := why_unchecked(self.case)):
            yield f"the output was not checked, as {reason}"
        overtakes = self.trial.outruns_gate or self.case.timing.duty == "looped"
        if overtakes and math.inf > self.trial.queueing_us > _HOST_BOUND_SHARE * latency_us:
            yield (
                f"the host takes {self.trial.queueing_us:,.0f} µs to queue a run, so this time may be "
                "the host's and not the GPUs'"
            )
        if self._fallback:
            yield "the portable fallback kernel ran, so this time says nothing about the method"
        if self.trial.stopwatch.gate_expired and not self.trial.is_long_graph:
            yield (
                f"the host could not queue a run within {GATE_S:g} s, so its own time counts: launches are "
                "serialised (a profiler, CUDA_LAUNCH_BLOCKING), or too many for the driver's queue"
            )
        if spread > _UNSTEADY_SPREAD:
            yield f"the samples spread by {spread:.0%}: check that nothing else uses the GPU, and take more"
