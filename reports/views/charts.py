"""The charts of one case: its ranking, its breakdown and its timeline."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ctaflow.reports import words
from ctaflow.reports.blocks import Chart, Heading, Paragraph, Section
from ctaflow.reports.figures.bands import TracedRun
from ctaflow.reports.figures.ranking import draw_breakdown, draw_ranking
from ctaflow.reports.figures.timeline import Panel, draw_timelines
from ctaflow.reports.figures.wave import draw_waves
from ctaflow.reports.views.headings import case_subject, predicted_by
from ctaflow.sim.case import Case
from ctaflow.sim.planner.metric import metric_of
from ctaflow.sim.planner.results import Prediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ctaflow.reports.measuring import MeasuredComparison
    from ctaflow.runtime.results import Measurement

_RANKING_CAPTION = (
    "Predicted time at each strategy's best setting. A whisker is the 90% interval of its ratio to the "
    "best. The ± is the error band of the time itself, part of which the strategies share."
)
_BREAKDOWN_CAPTION = "Where the time goes along the critical path. The terms add up to the whole."
TIMELINE_CAPTION = (
    "Each band is a device, with a row for each SM. Dark and light alternate from one CTA to the next, so "
    "that a stripe is a wave; a block of full height is a launch of cuBLAS or another untiled kernel, "
    "and a grey strip a second one beside it. Where they are too short to tell apart, several share a "
    "stripe. The dashed line is the end of the run."
)
_WAVE_CAPTION = (
    "A lane for each device, coloured while a layer's kernel runs there: darkest for the first band of the "
    "prompt's tokens, and palest for the last. The dashed line is the end of the run. Where the simulator "
    "ran only the first layers, their schedule is extended to all, as the predicted time is."
)
_TEXTS = {
    "ranking": ("The {} of each strategy", _RANKING_CAPTION),
    "breakdown": ("What makes up the {}", _BREAKDOWN_CAPTION),
    "timeline": ("What each device does, and when", TIMELINE_CAPTION),
}
"""The title and the caption of each chart. The title takes the name of the case's metric."""


def case_chart(name: str, case: Case, origin: str, draw: Callable[[Figure], None], remark: str = "") -> Chart:
    """Returns the ranking, breakdown or timeline that `draw` draws. `remark` ends its heading's subject."""
    title, caption = _TEXTS[name]
    if name == "timeline" and case.workload.decoder:
        caption = _WAVE_CAPTION
    subject = f"{case_subject(case)}\n{remark}".strip()
    return Chart(name, caption, draw, Heading(title.format(metric_of(case).name), subject, origin))


def ranking_chart(results: Sequence[Prediction], measurements: MeasuredComparison | None) -> Chart:
    origin = _origin(results)
    measured_us: Mapping[str, float] = {}
    if measurements and (measured_us := measurements.counted_us):
        origin += f". Diamonds are measured on {next(iter(measurements.runs.values())).hardware}"
    draw = partial(draw_ranking, results=results, measured_us=measured_us)
    return case_chart("ranking", results[0].case, origin, draw)


def breakdown_chart(results: Sequence[Prediction]) -> Chart:
    return case_chart(
        "breakdown", results[0].case, _origin(results), partial(draw_breakdown, results=results)
    )


def timeline_section(predictions: Sequence[Prediction], measurement: Measurement | None = None) -> Section:
    """Draws the runs that have traces, with the measurement first."""
    traced = [prediction for prediction in predictions if prediction.trace is not None]
    runs: list[TracedRun] = [*traced]
    origins = [_origin(traced)] if traced else []
    if measurement and measurement.trace is not None:
        runs.insert(0, measurement)
        origins.insert(0, f"Measured on {measurement.hardware}")
    if not runs:
        reason = "There is no timeline: it needs the simulator's trace, from the des engine with trace=True."
        return Section("Timeline", [Paragraph(reason, "note")], page_only=True)
    origin = "Top: {}. Bottom: {}".format(*origins) if len(origins) == 2 else origins[0]
    return Section("Timeline", [case_chart("timeline", runs[0].case, origin, partial(draw_runs, runs=runs))])


def draw_runs(figure: Figure, runs: Sequence[TracedRun]) -> None:
    """Draws the traces of predictions or measurements: a decoder's by bands, and an MLP's by SMs."""
    if runs[0].case.workload.decoder:
        return draw_waves(figure, runs)
    panels = []
    for run in runs:
        assert run.trace is not None
        strategy = str(run.case.settings.strategy)
        title = f"{strategy}: {words.time_us(run.latency_us)} µs, {run.trace.origin}"
        panels.append(Panel(title, strategy, run.trace))
    return draw_timelines(figure, panels)


def _origin(results: Sequence[Prediction]) -> str:
    return predicted_by(results[0].engine, (result.evidence.validated for result in results))
