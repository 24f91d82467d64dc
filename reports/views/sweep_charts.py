"""The charts of a whole sweep: the map of winners, and the curves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ctaflow.reports import words
from ctaflow.reports.blocks import Chart
from ctaflow.reports.figures.sweep_curves import draw_curves, draw_variants
from ctaflow.reports.figures.sweep_layout import MOST_PANELS, Facets, lay_out
from ctaflow.reports.figures.sweep_winners import draw_winners
from ctaflow.reports.studies.findings import Contest
from ctaflow.reports.studies.hardware import hardware_axes
from ctaflow.reports.studies.results import StudyResults
from ctaflow.reports.views.headings import study_heading

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def sweep_charts(sweep: StudyResults) -> Iterator[Chart]:
    study, contests, metric = sweep.study, sweep.contests, sweep.study.metric.name
    if not contests or not study.conditions:
        return

    def chart(name: str, title: str, caption: str, draw: Callable[[Figure], None], left_out: str) -> Chart:
        return Chart(name, caption + left_out, draw, study_heading(sweep, title, left_out))

    alone = len(study.strategies) == 1
    if len({contest.winner for contest in contests.values()}) > 1:
        grid = lay_out(study, contests, crossed=True)
        caption = "The fastest strategy, and its lead over the next. In a pale cell the winner is in doubt."
        among = f"The strategies are {words.listed(study.strategies)}. " if study.names_strategies else ""
        heading = study_heading(
            sweep, f"The strategy with the lowest {metric}", among + _panels_left_out(grid).strip()
        )
        yield Chart("winners", caption + _panels_left_out(grid), partial(draw_winners, facets=grid), heading)
    lines = lay_out(study, contests, crossed=alone)
    if lines.across or not alone:  # The times themselves would lie on one another.
        draw = partial(draw_curves, facets=lines, strategies=lines.contenders, relative=True)
        title = f"The {metric} of each strategy over the fastest's"
        if alone:
            title = f"Differences in the {metric} of {study.strategies[0]}"
        left_out = _strategies_left_out(lines) + _panels_left_out(lines)
        yield chart("curves", title, "The times as ratios, shown up to twice as long.", draw, left_out)
    draw = partial(draw_curves, facets=lines, strategies=_leaders(contests.values()), relative=False)
    title = f"The {metric} of {study.strategies[0] if alone else 'the leading strategies'}"
    yield chart("times", title, f"Predicted {metric} at the best settings.", draw, _panels_left_out(lines))
    across = next((axis for axis in hardware_axes(study) if axis is not lines.along), None)
    if across and across is not lines.across:
        overlaid = replace(lines, across=across)
        draw = partial(draw_variants, facets=overlaid, strategies=_leaders(contests.values()))
        caption = "The leading strategies, with the variants of the hardware laid over one another."
        title = f"The {metric} of the leading strategies as the hardware changes"
        yield chart("variants", title, caption, draw, _panels_left_out(overlaid))


def _strategies_left_out(facets: Facets) -> str:
    names = [strategy for strategy in facets.study.strategies if strategy not in facets.contenders]
    return f" Never near the best, and left out: {words.listed(names)}." if names else ""


def _leaders(contests: Collection[Contest]) -> list[str]:
    """Returns every winner, the commonest runner-up if one strategy always wins, and CTA-pipelining."""
    winners = Counter(contest.winner for contest in contests).most_common()
    seconds = Counter(contest.runner_up for contest in contests if contest.runner_up).most_common(1)
    tiled = Counter(contest.best_tiled for contest in contests if contest.best_tiled).most_common(1)
    ahead = winners if len(winners) > 1 else winners + seconds
    return list(dict.fromkeys(name for name, _ in (*ahead, *tiled)))


def _panels_left_out(facets: Facets) -> str:
    count = facets.panel_count
    return f" These are the first {MOST_PANELS} of {count:,} panels." if count > MOST_PANELS else ""
