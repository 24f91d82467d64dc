"""One point of a sweep in detail: its ranking, its breakdown and its timeline."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from ctaflow.reports.blocks import Block, Facts, Section
from ctaflow.reports.figures.ranking import draw_breakdown, draw_ranking
from ctaflow.reports.studies.findings import Contest
from ctaflow.reports.studies.hardware import planned_case
from ctaflow.reports.studies.study import VARIANT, Point, Study
from ctaflow.reports.views.case import assignments, describe_settings
from ctaflow.reports.views.charts import case_chart, draw_runs
from ctaflow.reports.views.headings import predicted_by
from ctaflow.sim.case import Case
from ctaflow.sim.planner import predict
from ctaflow.sim.planner.results import Prediction
from ctaflow.sim.planner.trial import Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TRACED = 100_000
"""A case that costs more than simulating so many CTAs gets no timeline, which would take longer than
the whole study.
"""


def point_section(study: Study, contests: Mapping[Point, Contest]) -> Section:
    """Shows the place where the winner has the widest lead, or the last place if there is one strategy.

    The place is predicted again only if its charts are drawn.
    """
    place = max(reversed(list(contests)), key=lambda place: contests[place].lead or 0.0)
    cases = [planned_case(study, place, contests[place], name) for name in contests[place].outcomes]

    @cache
    def results() -> list[Prediction]:
        return [predict(case, engine=study.engine) for case in cases]

    def draw_timeline(figure: Figure) -> None:
        draw_runs(figure, [predict(cases[0], trace=True)])

    labels = {axis.name: level.label for axis, level in zip(study.conditions, place, strict=True)}
    variant = f'The variant "{labels[VARIANT]}"' if VARIANT in labels else ""
    case, validated = cases[0], [outcome.validated for outcome in contests[place].outcomes.values()]
    origin = predicted_by(study.engine, validated)
    facts = {"Point": assignments(labels.items()), "Winner's settings": describe_settings(case.settings)}
    blocks: list[Block] = [
        Facts.nonempty(facts),
        case_chart("ranking", case, origin, lambda figure: draw_ranking(figure, results(), {}), variant),
        case_chart("breakdown", case, origin, lambda figure: draw_breakdown(figure, results()), variant),
    ]
    if _is_small(case):
        blocks.append(
            case_chart("timeline", case, predicted_by("des", validated[:1]), draw_timeline, variant)
        )
    title = "The point with the widest lead" if len(cases) > 1 else "The last point"
    return Section(f"{title}, in detail", blocks, page_only=True)


def _is_small(case: Case) -> bool:
    return Trial(case).trace_cost <= _MOST_TRACED
