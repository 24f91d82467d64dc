"""The report of a lab: its verdict, how far it can be trusted, where the time went, and the fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ctaflow.calibrate.lab.results import LabResults, Outcome
from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Column, Facts, Paragraph, Section, Table
from ctaflow.reports.report import Report
from ctaflow.reports.views.calibration import calibration_report
from ctaflow.reports.views.case import describe_devices
from ctaflow.reports.views.lab_claims import claim_sections, claims_data, verdict
from ctaflow.reports.views.system import describe_machine
from ctaflow.sim.inputs.cells import cells_from_case

_SHOWN_PROBLEMS = 12
_LONGEST_DETAIL = 200
_CHECKED: dict[Outcome | None, str] = {"done": "right", "wrong": "WRONG", None: "not tried"}


def lab_report(lab: LabResults) -> Report:
    """Returns the report that `ctaflow lab` prints, and puts into its archive."""
    fit = lab.calibration and calibration_report(lab.calibration)
    warnings, sentences = list(_warnings(lab)), verdict(lab)
    facts = {"Machine": describe_machine(lab.machine), "Preset": lab.system.name, "Health": _health(lab)}
    findings = [
        *(Paragraph(each, "warning") for each in warnings),
        *(Paragraph(each, "verdict") for each in sentences),
    ]
    sections = [
        Section("", [Facts(facts)]),
        Section("Verdict", findings),
        *claim_sections(lab),
        Section("Health checks that did not pass", _health_problems(lab)),
        Section("Each strategy's result against the reference", _checks(lab)),
        Section("Where the time went", _stages(lab)),
        Section("Attempts that gave no rows", _setbacks(lab)),
        *(
            replace(section, title=f"The fit: {section.title.lower()}", page_only=True)
            for section in (fit.sections if fit else ())
            if section.title
        ),
        Section("Notes", [Paragraph(note) for note in lab.notes]),
    ]
    data = {
        "machine": lab.machine,
        "preset": lab.system.name,
        "linked_gpus": lab.gpus,
        "passed": lab.passed,
        "verdict": " ".join([*warnings, *sentences]),
        "claims": claims_data(lab),
        "health": lab.health,
        "checks": [{"case": cells_from_case(each.case), "outcome": each.outcome} for each in lab.checks],
        "stages": lab.stages,
        "setbacks": lab.setbacks,
        "calibration": fit and fit.data,
        "notes": lab.notes,
    }
    return Report(f"A lab on {lab.machine.gpus} x {lab.machine.gpu.upper()}", sections, data)


def _warnings(lab: LabResults) -> Iterator[str]:
    if any(check.outcome == "fail" for check in lab.health):
        yield (
            "The node failed a check of its health, so its times may be those of a faulty machine. "
            "`ctaflow validate --node` names the part."
        )
    if wrong := {attempt.subject for attempt in lab.setbacks if attempt.outcome == "wrong"}:
        yield f"{words.counted(len(wrong), 'case')} gave a wrong result. No time of a wrong run is kept."
    if lab.calibration and not lab.calibration.parameters:
        yield "Too little was measured to fit any parameter, so the profile only repeats the preset."
    if lab.gpus < lab.machine.gpus:
        yield f"The cases ran on {lab.gpus} of the {lab.machine.gpus} GPUs, as no more of them are linked."


def _health(lab: LabResults) -> str:
    passed = sum(check.outcome == "pass" for check in lab.health)
    return f"{passed} of {len(lab.health)} short checks passed" if lab.health else "not tested"


def _health_problems(lab: LabResults) -> list[Block]:
    problems = [
        each for outcome in ("fail", "inconclusive") for each in lab.health if each.outcome == outcome
    ]
    rows = [(each.group, each.subject, each.outcome, each.detail) for each in problems]
    return _listing(("check", "of", "outcome", "found"), rows, "log/health.csv")


def _checks(lab: LabResults) -> list[Block]:
    by_strategy: dict[str, dict[str, str]] = defaultdict(dict)
    for check in lab.checks:
        outcome = _CHECKED.get(check.outcome, str(check.outcome))
        by_strategy[str(check.case.settings.strategy)][check.case.workload.scope] = outcome
    rows = [(name, found.get("mlp", "-"), found.get("layer", "-")) for name, found in by_strategy.items()]
    if not rows:
        return []
    where = f"These ran on {describe_devices(lab.checks[0].case)}, with a process for each device."
    columns = [Column(title, "name") for title in ("strategy", "MLP", "decoder")]
    return [Table(columns, rows), Paragraph(f"{where} Every timed case is checked too.", "note")]


def _stages(lab: LabResults) -> list[Block]:
    rows = [
        (name, f"{each.done} of {each.steps}", f"{each.seconds:,.0f}") for name, each in lab.stages.items()
    ]
    table = Table([Column("stage", "name"), Column("steps done"), Column("seconds")], rows)
    if left := sum(each.steps - each.done for each in lab.stages.values()):
        return [
            table,
            Paragraph(f"The same command goes on with the {words.counted(left, 'step')} left.", "note"),
        ]
    return [table]


def _setbacks(lab: LabResults) -> list[Block]:
    worst_first = sorted(lab.setbacks, key=lambda each: each.outcome != "wrong")
    rows = [(each.stage, each.subject, each.outcome, each.detail) for each in worst_first]
    return _listing(("stage", "step", "outcome", "why"), rows, "log/attempts.csv")


def _listing(titles: tuple[str, ...], rows: Sequence[Sequence[str]], file: str) -> list[Block]:
    """Returns the first rows as a table, and says which file has the others."""
    shown = [[words.shortened(cell, _LONGEST_DETAIL) for cell in row] for row in rows[:_SHOWN_PROBLEMS]]
    blocks: list[Block] = [Table([Column(title, "text") for title in titles], shown)] if rows else []
    if len(rows) > len(shown):
        blocks.append(Paragraph(f"And {len(rows) - len(shown):,} more, which {file} lists.", "note"))
    return blocks
