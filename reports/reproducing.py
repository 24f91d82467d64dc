"""`reproduce`: the paper's experiments, predicted and, where there is a GPU, measured."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import get_args

from ctaflow import runtime
from ctaflow.reports.keeping import KeptMeasurements
from ctaflow.reports.paper.bench import PAPER_SYSTEM, PaperBench, fitted_band, measure_time, predict_time
from ctaflow.reports.paper.checks import run_checks
from ctaflow.reports.paper.experiments import STEPS, run_experiments
from ctaflow.reports.paper.results import LocalRun, PaperResults
from ctaflow.reports.report import Report
from ctaflow.reports.views.paper import reproduction_report
from ctaflow.sim.errors import InputError, check_choice
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.planner.results import Engine


class Reproduction(PaperResults):
    """The results of the paper's experiments, with their report."""

    def report(self) -> Report:
        """Returns a report that sets these results beside the paper's own figures."""
        return reproduction_report(self)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def reproduce(
    *,
    engine: Engine = "des",
    measure: bool = False,
    system: System | None = None,
    raw: PathLike | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Reproduction:
    """Predicts the paper's experiments on `system`, by default `paper-b200`.

    `measure` also runs them on this machine: on its GPUs, or on SM partitions if it has just one.
    Each measurement is kept in the folder `raw`, by default one in the current folder that is named for
    this machine, and those that are already there are not taken again.
    `progress` is called with the steps that are done and their total.
    """
    check_choice("engine", engine, get_args(Engine))
    if raw is not None and not measure:
        raise InputError("raw is where measurements are kept, so it needs measure")
    here = load_system(runtime.detect_preset()) if measure else None
    kept = KeptMeasurements(raw) if measure else None
    done, total = count(), STEPS * (3 if measure else 1) + 1

    def step() -> None:
        if progress:
            progress(next(done), total)

    step()
    band, chosen = fitted_band(), system or load_system(PAPER_SYSTEM)
    bench = PaperBench(
        system=chosen, band=band, timer=partial(predict_time, engine=engine), gpus=chosen.node.gpus
    )
    classical = replace(bench, system=system or load_system("hgx-h200"))
    predicted = run_experiments(bench, classical, step)
    checks = run_checks(band, engine)
    step()
    local = None
    if here and kept:
        local = _run_here(replace(bench, system=here, gpus=len(runtime.doctor().gpus)), kept, step)
    return Reproduction(
        system=chosen, engine=engine, band=band, predicted=predicted, checks=checks, local=local
    )


def _run_here(model: PaperBench, kept: KeptMeasurements, step: Callable[[], None]) -> LocalRun:
    """Measures the experiments on this machine, and predicts the same cases with the bench `model`."""
    notes: list[str] = []
    machine = replace(model, timer=partial(measure_time, notes=notes, kept=kept))
    return LocalRun(
        system=model.system,
        partitions=model.gpus == 1,
        measured=run_experiments(machine, machine, step),
        predicted=run_experiments(model, model, step),
        notes=(*dict.fromkeys(notes), kept.note),
    )
