"""Every strategy, ranked: the verdict, the reasons and the evidence."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Chart, Code, Column, Facts, Paragraph, Section, Table
from ctaflow.reports.figures.ranking import draw_ranking
from ctaflow.reports.measuring import MeasuredComparison
from ctaflow.reports.report import Report
from ctaflow.reports.views import prediction as view
from ctaflow.reports.views.case import (
    case_data,
    case_section,
    describe_devices,
    describe_settings,
    notes_section,
)
from ctaflow.reports.views.run import measured_data, measured_section
from ctaflow.reports.views.system import parameters_section
from ctaflow.sim.inputs.cells import command_line
from ctaflow.sim.plan.estimate import TERMS
from ctaflow.sim.planner.results import Comparison, Prediction
from ctaflow.sim.planner.sensitivity import DOUBT

_UPSETS = 3


def comparison_report(comparison: Comparison, measurements: MeasuredComparison | None = None) -> Report:
    """The verdict, the ranking and the reasons, with the measured times if there are any."""
    case, results = comparison.case, comparison.results
    pick = results[0]
    others_evidence = [_by_strategy(results[2:], view.describe_evidence)] if results[2:] else []
    sections = [
        case_section(case),
        Section("Verdict", _verdict(comparison)),
        Section(f"Ranking, as predicted by {view.ENGINES[pick.engine]}", _ranking(comparison, measurements)),
        *([measured_section(results, measurements)] if measurements else []),
        view.timeline_section(_contrasted(results)),
        Section("Where the time goes (µs)", [view.breakdown_chart(results), _terms_table(results)]),
        Section("What the terms mean", [_glossary()], page_only=True),
        Section("Best settings and kernels", [_by_strategy(results, _describe_choice)]),
        view.levers_section(pick),
        Section("Evidence for the first two", [_by_strategy(results[:2], view.describe_evidence)]),
        Section("Evidence for the others", others_evidence, page_only=True),
        notes_section(case, *comparison.notes, *(note for result in results for note in result.notes)),
        Section("To measure the pick", [Code(command_line(pick.case))] if pick.fits else []),
        parameters_section(case.system),
    ]
    data = {
        "results": [
            view.prediction_data(result) | (measured_data(result, measurements) if measurements else {})
            for result in results
        ],
        "verdict": comparison.verdict,
        **({"measured_verdict": measurements.verdict} if measurements else {}),
        "ties": comparison.ties,
        "upsets": comparison.upsets,
        "notes": comparison.notes,
        **case_data(case),
    }
    return Report(f"Strategies on {case.system.name}, {describe_devices(case)}", sections, data)


def _verdict(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = [Paragraph(comparison.verdict, "verdict"), *view.cautions(comparison.results)]
    if comparison.upsets:
        more = len(comparison.upsets) - _UPSETS
        changes = "; ".join(comparison.upsets[:_UPSETS])
        if more > 0:
            changes += f"; and {more} more in --json"
        blocks.append(
            Paragraph(f"The winner does not survive varying the assumed parameters: {changes}.", "warning")
        )
    elif comparison.upsets is not None:
        blocks.append(
            Paragraph(f"The winner survives varying each assumed parameter by {DOUBT:.0%} either way.")
        )
    return blocks


def _ranking(comparison: Comparison, measurements: MeasuredComparison | None) -> list[Block]:
    columns = [
        Column("strategy", "name"),
        *map(Column, ("latency µs", "error band", "behind best")),
        *(Column(title, optional=True) for title in ("over floor", "looped µs", "tokens/s")),
        Column("memory GB"),
    ]
    rows = [
        (
            result.strategy,
            words.time_us(result.latency_us),
            view.band(result),
            _standing(result, comparison),
            view.over_floor(result),
            words.time_us(result.looped_us),
            words.rate(result.tokens_per_s),
            words.gigabytes(max(result.memory_bytes)),
        )
        for result in comparison.results
    ]
    measured_us = measurements.counted_us if measurements else {}
    draw = partial(draw_ranking, results=comparison.results, measured_us=measured_us)
    key = (
        f"The physical floor is {words.time_us(comparison.results[0].floor_us)} µs. Looped and tokens/s are "
        "for requests back to back, and memory is that of the fullest device."
    )
    return [
        Chart("ranking", view.RANKING_CAPTION, draw),
        Table(columns, rows),
        Paragraph(key, "note"),
    ]


def _standing(result: Prediction, comparison: Comparison) -> str:
    if not result.fits:
        return "too big"
    if result is comparison.results[0]:
        return "best"
    behind = result.latency_us / comparison.results[0].latency_us - 1
    text = f"{behind:+.1%}" if behind < 0.0995 else f"{behind:+.0%}"
    return f"{text} tie" if result.strategy in comparison.ties else text


def _contrasted(results: Sequence[Prediction]) -> list[Prediction]:
    """The best strategy that pipelines CTAs and the best that doesn't, the faster first."""
    best: dict[bool, Prediction] = {}
    for result in results:
        best.setdefault(result.case.settings.tile is None, result)
    return list(best.values())


def _terms_table(results: Sequence[Prediction]) -> Table:
    rows = [
        (term.replace("_", " "), *(words.time_us(time) if time >= 0.05 else "-" for time in times))
        for term in TERMS
        if max(times := [result.terms_us[term] for result in results]) >= 0.05
    ]
    rows.append(("total", *(words.time_us(result.latency_us) for result in results)))
    return Table([Column("term", "name"), *(Column(result.strategy) for result in results)], rows)


def _glossary() -> Facts:
    return Facts({term.replace("_", " "): meaning for term, meaning in TERMS.items()})


def _describe_choice(result: Prediction) -> str:
    return "; ".join(filter(None, (describe_settings(result.case.settings), view.describe_kernel(result))))


def _by_strategy(results: Sequence[Prediction], describe: Callable[[Prediction], str]) -> Facts:
    """Strategies that have the same description share a line."""
    sharing = defaultdict(list)
    for result in results:
        sharing[describe(result)].append(result.strategy)
    return Facts({", ".join(strategies): text for text, strategies in sharing.items()})
