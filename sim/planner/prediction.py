"""Predicts one strategy, with all that a reader needs to judge the figure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ctaflow.sim import analytic
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.derivation import STATED
from ctaflow.sim.hardware.system import System
from ctaflow.sim.planner.evidence import evidence
from ctaflow.sim.planner.evidence.changes import replaced_values
from ctaflow.sim.planner.kernel_speed import kernel_speed, misfit_note
from ctaflow.sim.planner.results import Engine, Prediction
from ctaflow.sim.planner.runnable import why_not_run
from ctaflow.sim.planner.scale_blocks import broken_blocks
from ctaflow.sim.planner.search import Progress, best_trial, share_of
from ctaflow.sim.planner.sensitivity import binding, levers, uncertainty
from ctaflow.sim.planner.trial import TOLERANCE, USABLE_MEMORY, Trial
from ctaflow.sim.planner.utilisation import attention_us
from ctaflow.sim.strategies import layout_of


def predict(
    case: Case, *, engine: Engine = "des", trace: bool = False, progress: Progress | None = None
) -> Prediction:
    """Predicts the latency of the case's strategy, or of the best one if it names none.

    Settings that the case leaves unset take their best values. `trace` keeps the time of every CTA.
    `progress` is called with the steps that are done and their total.
    """
    check_trace(engine, trace)
    trial = best_trial(case, engine, share_of(progress, 0, 90))
    prediction = explain(trial, engine, trace)
    share_of(progress, 90, 100)(1, 1)
    unused = (*unused_settings(case, prediction.case), *unused_parameters([prediction]))
    return replace(prediction, notes=(*prediction.notes, *unused))


def unused_settings(asked: Case, planned: Case) -> Iterator[str]:
    """Yields a note on each setting that was asked for, and that the planned strategy has no use for."""
    for name in asked.settings.given():
        if name not in planned.settings.given():
            yield f"{name} has no effect on {planned.settings.strategy}."
    kernels = layout_of(planned).kernels
    if kernels and (tile := asked.settings.tile) and tile != kernels.tile:
        yield (
            f"The tile is {kernels.tile}, not {tile}. A decoder takes a fitted height only in a step of "
            "one launch, and only if that pads fewer rows."
        )


def unused_parameters(results: Sequence[Prediction]) -> Iterator[str]:
    """Yields a note on each parameter that the user has changed, if its old value gives the same latencies.

    It leaves out a datasheet's figures, which other parameters follow.
    """
    system = results[0].case.system
    for key, value in replaced_values(system).items():
        before = system.varied({key: value})
        if key not in STATED and all(_takes_as_long(result, before) for result in results):
            yield f"{key} does not change the latency of any plan here, though it may have ruled out others."


def _takes_as_long(result: Prediction, system: System) -> bool:
    """Whether the result's plan has the same latency on this system. The cheaper model is asked first."""
    own, other = Trial(result.case), Trial(replace(result.case, system=system))
    return own.latency_us("analytic") == other.latency_us("analytic") and (
        other.latency_us(result.engine) == result.latency_us
    )


def unused_timing(case: Case) -> Iterator[str]:
    """Yields a note on each part of the timing that was given, and that a prediction has no use for."""
    if case.timing.repeats is not None and case.timing.duty == "rested":
        yield "repeats has no effect on a rested prediction; use duty looped."
    if case.timing.launch_us is not None and case.timing.launch == "queued":
        yield "launch_us has no effect on queued launches; use launch eager."


def check_trace(engine: Engine, trace: bool) -> None:
    if trace and engine == "analytic":
        raise InputError("the analytical model has no CTAs to trace; use the engine des")


def explain(trial: Trial, engine: Engine, trace: bool) -> Prediction:
    """Returns a trial's Prediction: its latency, with the terms, evidence, levers and notes."""
    case, recorded = trial.case, trial.trace() if trace else None
    estimate = trial.estimate(engine)
    latency_us = float(estimate.latency_us)
    looped = replace(case.timing, duty="looped", repeats=None)
    kernel, trust = kernel_speed(trial, engine), evidence(case, engine)
    return Prediction(
        case=case,
        layout=trial.layout,
        engine=engine,
        latency_us=latency_us,
        terms_us={term: float(us) for term, us in estimate.terms_us.items()},
        floor_us=float(analytic.floor_us(case)),
        looped_us=float(estimate.under(case.system, looped, trial.stand_in).latency_us),
        peak_share=analytic.peak_us(case) / latency_us,
        attention_us=attention_us(trial, estimate),
        memory_bytes=trial.memory_bytes,
        fits=trial.fits,
        evidence=trust,
        uncertainty=uncertainty(trial, trust, engine),
        kernel=kernel.name,
        speed_vs_cublas=kernel.against_cublas,
        at_cublas_speed_us=kernel.latency_at_cublas_speed_us,
        levers=levers(trial),
        binding=binding(trial),
        notes=tuple(trial_notes(trial, engine)),
        trace=recorded,
    )


def trial_notes(trial: Trial, engine: Engine) -> Iterator[str]:
    """Yields warnings on a prediction, such as an ignored option or too little GPU memory.

    With the engine `des` this simulates the trial, to warn of a schedule that had not settled.
    """
    case = trial.case
    yield from unused_timing(case)
    yield from case.workload.caveats
    if reason := why_not_run(case):
        yield reason
    if note := misfit_note(trial):
        yield note
    yield from broken_blocks(trial.plans)
    if not trial.fits:
        yield (
            f"{case.settings.strategy} does not fit in memory: it needs {trial.gpu_bytes / 1e9:,.1f} GB "
            f"on one GPU, and an engine can use {USABLE_MEMORY:.0%} of its "
            f"{case.system.gpu.memory_gb:,.1f} GB."
        )
    if engine == "des" and trial.simulate().doubt > TOLERANCE:
        yield (
            f"The schedule of {case.settings.strategy} had not settled after {trial.simulated_layers} of "
            f"{case.workload.blocks} layers, and more would pass the simulator's limits. "
            "The rest are extrapolated."
        )
