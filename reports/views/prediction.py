"""One prediction: its latency, its reasons and how far it can be trusted."""

from collections.abc import Sequence
from functools import partial

from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Chart, Code, Column, Facts, Paragraph, Section, Table
from ctaflow.reports.figures.ranking import draw_breakdown
from ctaflow.reports.figures.timeline import Panel, draw_timelines
from ctaflow.reports.report import Report
from ctaflow.reports.views.case import (
    case_data,
    case_section,
    describe_settings,
    notes_section,
    settings_data,
)
from ctaflow.reports.views.system import parameters_section
from ctaflow.sim.inputs.cells import command_line
from ctaflow.sim.plan.estimate import TERMS
from ctaflow.sim.planner.results import Prediction

ENGINES = {"des": "the simulator", "analytic": "the analytical model"}
RANKING_CAPTION = (
    "Predicted latency at each strategy's best setting. A whisker is the error that nine in ten held-out "
    "measurements stay within; a dotted one is borrowed from other cases, since none match this one."
)
BREAKDOWN_CAPTION = "Where the time goes along the critical path. The terms add up to the latency."
TIMELINE_CAPTION = (
    "Each band is a device, with a row for each SM. Dark and light alternate from one CTA to the next, so "
    "that a stripe is a wave; a block of full height is a launch of cuBLAS or another untiled kernel, "
    "and a grey strip a second one beside it. Where they are too short to tell apart, several share a "
    "stripe. The dashed line is the end of the run."
)


def prediction_report(prediction: Prediction) -> Report:
    """One latency with its terms, levers and evidence, and its timeline if it has a trace."""
    case = prediction.case
    headline = f"{prediction.strategy}: {words.time_us(prediction.latency_us)} µs ({band(prediction)})"
    sections = [
        case_section(case),
        Section("", [Paragraph(headline, "verdict"), *cautions([prediction]), _facts(prediction)]),
        timeline_section([prediction]),
        Section("Where the time goes", [breakdown_chart([prediction]), terms_table(prediction)]),
        levers_section(prediction),
        notes_section(case, *prediction.notes),
        Section("To measure it", [Code(command_line(case))]),
        parameters_section(case.system),
    ]
    data = prediction_data(prediction) | case_data(case)
    return Report(f"Latency predicted by {ENGINES[prediction.engine]}", sections, data)


def _facts(prediction: Prediction) -> Facts:
    memory = f"{words.gigabytes(max(prediction.memory_bytes))} GB on the fullest device"
    facts = {
        "Settings": describe_settings(prediction.case.settings),
        "Kernel": describe_kernel(prediction),
        "Looped": f"{words.time_us(prediction.looped_us)} µs, {words.rate(prediction.tokens_per_s)} tokens/s",
        "Floor": f"{words.time_us(prediction.floor_us)} µs; this is {over_floor(prediction)} that",
        "Memory": memory,
        "Evidence": describe_evidence(prediction),
    }
    return Facts.nonempty(facts)


def band(prediction: Prediction) -> str:
    """Such as "±4.2%", or "unvalidated" where no measurement stands behind a figure."""
    return f"±{prediction.evidence.band:.1%}" if prediction.evidence.validated else "unvalidated"


def over_floor(prediction: Prediction) -> str:
    return f"{prediction.latency_us / prediction.floor_us:.2f}×"


def describe_kernel(prediction: Prediction) -> str:
    if prediction.case.settings.tile is None:
        return prediction.kernel
    text = f"{prediction.kernel}, predicted at {prediction.speed_vs_cublas:.2f} of cuBLAS's speed"
    if prediction.at_cublas_speed_us is not None:
        text += f". With a kernel at cuBLAS's speed: {words.time_us(prediction.at_cublas_speed_us)} µs"
    return text


def describe_evidence(prediction: Prediction) -> str:
    return f"±{prediction.evidence.band:.1%}, {prediction.evidence.summary}"


def cautions(predictions: Sequence[Prediction]) -> list[Block]:
    """What a reader must not miss, even one who reads no further than the first number."""
    texts = []
    if too_big := [prediction.strategy for prediction in predictions if not prediction.fits]:
        texts.append(f"Not fitting in memory: {words.listed(too_big)}.")
    if any(prediction.evidence.extrapolated for prediction in predictions):
        texts.append("This is an extrapolation: the case lies outside the sizes that were measured.")
    return [Paragraph(text, "warning") for text in texts]


def terms_table(prediction: Prediction) -> Table:
    columns = [Column("term", "name"), Column("µs"), Column("share"), Column("what it is", "text")]
    rows = [
        (
            term.replace("_", " "),
            words.time_us(time),
            words.percent(time / prediction.latency_us),
            TERMS[term],
        )
        for term, time in prediction.terms_us.items()
        if time > 0
    ]
    return Table(columns, rows)


def breakdown_chart(predictions: Sequence[Prediction]) -> Chart:
    return Chart("breakdown", BREAKDOWN_CAPTION, partial(draw_breakdown, results=predictions))


def timeline_chart(panels: Sequence[Panel]) -> Chart:
    return Chart("timeline", TIMELINE_CAPTION, partial(draw_timelines, panels=panels))


def timeline_panels(predictions: Sequence[Prediction]) -> list[Panel]:
    return [
        Panel(f"{each.strategy}: {words.time_us(each.latency_us)} µs, simulated", each.strategy, each.trace)
        for each in predictions
        if each.trace is not None
    ]


def timeline_section(predictions: Sequence[Prediction]) -> Section:
    if not (panels := timeline_panels(predictions)):
        reason = "There is no timeline: it needs the simulator's trace, from the des engine with trace=True."
        return Section("Timeline", [Paragraph(reason, "note")], page_only=True)
    return Section("Timeline", [timeline_chart(panels)])


def levers_section(prediction: Prediction) -> Section:
    specs = dict(prediction.case.system.specs())
    rows = [(key, words.percent(saved), specs[key].doc) for key, saved in prediction.levers.items()]
    columns = [Column("if twice as good", "name"), Column("saves"), Column("what it is", "text")]
    return Section(f"What would help {prediction.strategy} most", [Table(columns, rows)] if rows else [])


def prediction_data(prediction: Prediction) -> dict[str, object]:
    """For JSON."""
    evidence = prediction.evidence
    return {
        "strategy": prediction.strategy,
        "latency_us": prediction.latency_us,
        "engine": prediction.engine,
        "settings": settings_data(prediction.case.settings),
        "error_band": evidence.band,
        "validated": evidence.validated,
        "extrapolated": evidence.extrapolated,
        "evidence": evidence.summary,
        "terms_us": prediction.terms_us,
        "floor_us": prediction.floor_us,
        "looped_us": prediction.looped_us,
        "tokens_per_s": prediction.tokens_per_s,
        "memory_bytes": prediction.memory_bytes,
        "fits": prediction.fits,
        "kernel": prediction.kernel,
        "speed_vs_cublas": prediction.speed_vs_cublas,
        "at_cublas_speed_us": prediction.at_cublas_speed_us,
        "levers": prediction.levers,
        "notes": prediction.notes,
        "run_command": command_line(prediction.case),
    }
