"""Measurements beside their predictions: one run, or one for each strategy of a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Column, Facts, Paragraph, Section, Table
from ctaflow.reports.measuring import MeasuredComparison, objection
from ctaflow.reports.report import Report
from ctaflow.reports.views import prediction as view
from ctaflow.reports.views.case import (
    case_data,
    case_section,
    describe_settings,
    notes_section,
    settings_data,
)
from ctaflow.reports.views.charts import breakdown_chart, timeline_section
from ctaflow.reports.views.system import parameters_section
from ctaflow.sim.planner.metric import metric_of
from ctaflow.sim.planner.results import Prediction

if TYPE_CHECKING:
    from ctaflow.runtime.results import Clocks, Measurement


def run_report(prediction: Prediction, measurement: Measurement) -> Report:
    """Returns a report of a measurement beside its prediction, with a timeline of each that has a trace."""
    case, metric = measurement.case, metric_of(measurement.case)
    headline = (
        f"{measurement.strategy}: {metric.text(measurement.latency_us)} measured, "
        f"{metric.text(prediction.latency_us)} predicted "
        f"({_miss(prediction.latency_us, measurement)})"
    )
    blocks: list[Block] = [Paragraph(headline, "verdict")]
    if reason := objection(measurement):
        blocks.append(Paragraph(f"Don't judge the strategy by this time: {reason}.", "warning"))
    sections = [
        case_section(case),
        Section("", [*blocks, _facts(prediction, measurement)]),
        timeline_section([prediction], measurement),
        Section(
            "Where the time goes, as predicted",
            [breakdown_chart([prediction]), view.terms_table(prediction)],
        ),
        notes_section(case, *measurement.notes, *prediction.notes),
        parameters_section(case.system),
    ]
    data = {
        "strategy": measurement.strategy,
        "latency_us": measurement.latency_us,
        "measured_us": measurement.latency_us,
        "predicted_us": prediction.latency_us,
        **_measurement_data(measurement),
        **case_data(case),
        "prediction": view.prediction_data(prediction),
    }
    return Report(f"Measured {metric.name}", sections, data)


def measured_section(results: Sequence[Prediction], measurements: MeasuredComparison) -> Section:
    """Lists a comparison's measured times, fastest first. Wrong runs and fallback kernels come last."""
    runs, metric = measurements.runs, metric_of(results[0].case)
    times = f"measured {metric.unit}", "spread", f"predicted {metric.unit}"
    titles = (*times, "prediction is off by", "error against float64")
    rows = [
        (
            name,
            metric.number(run.latency_us),
            words.percent(run.spread),
            metric.number(measurements.predicted_us[name]),
            _miss(measurements.predicted_us[name], run),
            "unchecked" if run.error is None else f"{run.error:.1e}",
        )
        for name, run in sorted(runs.items(), key=lambda item: (bool(objection(item[1])), item[1].latency_us))
    ]
    facts = {name: _describe_run(run) for name, run in runs.items()}
    facts |= {name: f"not run: {reason}" for name, reason in measurements.skipped.items()}
    sample = next(iter(runs.values()))
    notes = dict.fromkeys(note for run in runs.values() for note in run.notes)
    blocks: list[Block] = [
        Paragraph(" ".join([measurements.verdict, *_regret(results[0], measurements)]), "verdict"),
        Table([Column("strategy", "name"), *map(Column, titles)], rows),
        Facts(facts | {"Method": sample.method, "Hardware": str(sample.hardware)}),
        *map(Paragraph, (*notes, *measurements.notes)),
    ]
    return Section("Measured", blocks)


def measured_data(result: Prediction, measurements: MeasuredComparison) -> dict[str, object]:
    """Returns the JSON fields that a comparison's measurements add to one strategy's result."""
    if (run := measurements.runs.get(result.name)) is None:
        return {"measured_us": None, "not_measured": measurements.skipped[result.name]}
    details = _measurement_data(run) | {"predicted_us": measurements.predicted_us[result.name]}
    return {"measured_us": run.latency_us, "measurement": details}


def _regret(pick: Prediction, measurements: MeasuredComparison) -> list[str]:
    """Returns a sentence on how much slower the predicted winner ran than the fastest, if it was slower."""
    times_us = measurements.counted_us
    if pick.name not in times_us or times_us[pick.name] == min(times_us.values()):
        return []
    lost = times_us[pick.name] / min(times_us.values()) - 1
    return [f"The predicted winner, {pick.name}, took {words.percent(lost)} longer than the best."]


def _miss(predicted_us: float, run: Measurement) -> str:
    return words.percent(predicted_us / run.latency_us - 1, signed=True)


def _facts(prediction: Prediction, run: Measurement) -> Facts:
    facts = {
        "Result": _describe_check(run),
        "Settings": describe_settings(run.case.settings),
        "Kernel": _describe_kernel(run),
        "Method": f"{run.method}; spread {words.percent(run.spread)}",
        "Hardware": str(run.hardware),
        "Clocks": "\n".join(map(_describe_clocks, run.clocks)),
        "Prediction": view.describe_evidence(prediction),
    }
    return Facts.nonempty(facts)


def _describe_check(run: Measurement) -> str:
    if run.error is None:
        return "not checked" if run.check_failure is None else f"NOT CHECKED: {run.check_failure}"
    judgement = "correct" if run.correct else "WRONG"
    return f"{judgement}: error {run.error:.1e} against float64, with a tolerance of {run.tolerance:.1e}"


def _describe_kernel(run: Measurement) -> str:
    if run.case.settings.tile is None or run.speed_vs_cublas is None:
        return run.kernel
    return f"{run.kernel}, measured at {run.speed_vs_cublas:.2f} of cuBLAS's speed"


def _describe_run(run: Measurement) -> str:
    return "; ".join(filter(None, (describe_settings(run.case.settings), _describe_kernel(run))))


def _describe_clocks(clocks: Clocks) -> str:
    throttled = f", throttled by {words.listed(clocks.throttled_by)}" if clocks.throttled_by else ""
    return (
        f"GPU {clocks.gpu}: {clocks.sm_mhz} MHz, {clocks.power_w:.0f} W, {clocks.temperature_c} °C{throttled}"
    )


def _measurement_data(run: Measurement) -> dict[str, object]:
    return {
        "settings": settings_data(run.case.settings),
        "error": run.error,
        "tolerance": run.tolerance,
        "correct": run.correct,
        "check_failure": run.check_failure,
        "spread": run.spread,
        "samples_us": run.samples_us,
        "method": run.method,
        "kernel": run.kernel,
        "speed_vs_cublas": run.speed_vs_cublas,
        "fallback": run.fallback,
        "hardware": run.hardware,
        "clocks": run.clocks,
        "notes": run.notes,
    }
