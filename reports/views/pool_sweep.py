"""A study of capacity: the best layout at each point, beside the best that is deployed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Code, Column, Paragraph, Section, Table
from ctaflow.reports.report import Report
from ctaflow.reports.studies.pool_outcome import PoolOutcome
from ctaflow.reports.studies.results import StudyResults
from ctaflow.reports.studies.study import Point
from ctaflow.reports.views.capacity_verdict import digits, duration
from ctaflow.reports.views.sweep import failures_blocks, study_data, study_facts
from ctaflow.sim.planner.intervals import Ratio, Uncertainty


class _Entry(NamedTuple):
    """One layout at one place."""

    name: str
    rate: float
    p99_us: float
    pipelines_tiles: bool
    is_deployed: bool
    uncertainty: Uncertainty

    @property
    def text(self) -> str:
        return f"{digits(self.rate)}/s at {duration(self.p99_us)}" if self.rate else "misses"


def pool_sweep_report(sweep: StudyResults) -> Report:
    """Returns the report that `ctaflow sweep` prints for a study of capacity."""
    study, places = sweep.study, _places(sweep)
    intro: list[Block] = [Paragraph(study.description)] if study.description else []
    served = [entries for entries in places.values() if entries[0].rate]
    verdict = (
        f"CTA-pipelining is the best at {sum(entries[0].pipelines_tiles for entries in served):,} of "
        f"{words.counted(len(places), 'point')}, and a layout that is deployed today at "
        f"{sum(entries[0].is_deployed for entries in served):,}."
    )
    if doubted := sum(not _ratio(*rivals).is_decided for rivals in map(_rivals, served) if rivals):
        verdict += f" At {doubted:,}, the interval leaves open which of those two is better."
    if len(served) < len(places):
        verdict += f" At {len(places) - len(served):,}, no layout meets the goal."
    caution = "These are predicted, and no replay has been measured."
    sections = [
        Section("", [*intro, study_facts(sweep)]),
        Section("Verdict", [Paragraph(verdict, "verdict"), Paragraph(caution, "warning")]),
        Section("The best at each point, as predicted", _table(sweep, places) if places else []),
        Section("Points that failed", failures_blocks(sweep)),
        Section("The study", [Code(study.text.strip())], page_only=True),
    ]
    return Report(study.title, sections, study_data(sweep) | {"verdict": verdict, "rows": sweep.rows})


def _places(sweep: StudyResults) -> dict[Point, list[_Entry]]:
    """Returns the layouts at each level of every axis but the strategy, best first."""
    places: dict[Point, list[_Entry]] = defaultdict(list)
    for point, outcome in sweep.outcomes.items():
        if not isinstance(outcome, PoolOutcome):
            continue
        for prefix in ("", "deployed_"):
            layout, replicas, rate, p99_us = (
                outcome.figures[prefix + name] for name in ("layout", "replicas", "requests_per_s", "p99_us")
            )
            if layout:
                name = f"{point[-1].label} as {f'{replicas} replicas of ' * (replicas > 1)}{layout}"
                tiles = point[-1].label in ("pipeline", "hybrid")
                is_deployed = bool(prefix or outcome.figures["deployed"])
                known = (outcome.deployed_uncertainty if prefix else None) or outcome.uncertainty
                entry = _Entry(name, rate or 0.0, p99_us or math.inf, tiles, is_deployed, known)
                places[point[:-1]].append(entry)
    return {place: sorted(own, key=lambda each: (-each.rate, each.p99_us)) for place, own in places.items()}


def _table(sweep: StudyResults, places: dict[Point, list[_Entry]]) -> list[Block]:
    conditions = sweep.study.conditions
    columns = [
        *(Column(axis.title, "text") for axis in conditions),
        *(Column("the best", "text"), Column("serves")),
        *(Column("the best deployed", "text"), Column("serves")),
        Column("tiles against deployed"),
    ]
    rows = []
    for place, entries in places.items():
        deployed = next((each for each in entries if each.is_deployed), None)
        offered = (deployed.name, deployed.text) if deployed else ("-", "-")
        labels = (words.shortened(level.label, 40) for level in place)
        rows.append([*labels, entries[0].name, entries[0].text, *offered, _gain(entries)])
    key = (
        "A layout serves so many requests a second at that p99. The last column is what the best layout that "
        "pipelines CTAs gains on the best deployed one: in rate or, at equal rates, in p99. Its 90% interval "
        "follows in brackets."
    )
    return [Table(columns, rows, keys=max(len(conditions), 1)), Paragraph(key, "note")]


def _rivals(entries: Sequence[_Entry]) -> tuple[_Entry, _Entry] | None:
    """Returns the best layout that pipelines CTAs and the best deployed one, if the second meets the goal."""
    tiled = next((each for each in entries if each.pipelines_tiles), None)
    deployed = next((each for each in entries if each.is_deployed), None)
    return (tiled, deployed) if tiled and deployed and deployed.rate else None


def _ratio(tiled: _Entry, deployed: _Entry) -> Ratio:
    """Returns the ratio of two layouts' rates or, if those are equal, of their p99s."""
    value = tiled.p99_us / deployed.p99_us if tiled.rate == deployed.rate else tiled.rate / deployed.rate
    return Ratio(value, tiled.uncertainty.half_width(deployed.uncertainty))


def _gain(entries: Sequence[_Entry]) -> str:
    if not (rivals := _rivals(entries)):
        return "-"
    (tiled, deployed), ratio = rivals, _ratio(*rivals)
    if not tiled.rate:
        return "misses"
    sign = -1 if tiled.rate == deployed.rate else 1
    least, gain, most = sorted(sign * (each - 1) for each in (ratio.low, ratio.value, ratio.high))
    return f"{gain:+z.0%} ({words.span(least, most)}) {ratio.doubt}".strip()
