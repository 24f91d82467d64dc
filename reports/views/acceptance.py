"""The report of a node's acceptance test."""

from collections.abc import Sequence

from ctaflow.calibrate.node.report import Check, NodeReport, worst_outcome
from ctaflow.reports.blocks import Column, Paragraph, Section, Table
from ctaflow.reports.report import Report
from ctaflow.reports.words import counted

_SHOWN_PROBLEMS = 12


def acceptance_report(node: NodeReport) -> Report:
    """Returns the report that `ctaflow validate --node` prints."""
    sections = [_verdict(node), _summary(node)]
    # Failures first: a fault leaves many skipped checks behind it.
    problems = [
        check for outcome in ("fail", "inconclusive") for check in node.checks if check.outcome == outcome
    ]
    if problems:
        sections.append(_problems(problems))
    sections.append(Section("Not checked", [Paragraph(note) for note in node.notes]))
    sections += [_gpus(node), Section("Every check", [_listing(node.checks)], page_only=True)]
    return Report(f"Acceptance test against {node.preset}", sections, node.as_dict())


def _verdict(node: NodeReport) -> Section:
    outcomes = [check.outcome for check in node.checks]
    total, unsure = counted(len(outcomes), "check"), outcomes.count("inconclusive")
    headline = {
        "pass": f"PASS: all {total} passed.",
        "fail": f"FAIL: {outcomes.count('fail')} of {total} failed.",
        "inconclusive": f"INCONCLUSIVE: none failed, but {unsure} of {total} could not be judged.",
    }[node.verdict]
    method = (
        f"Each load on all GPUs at once lasts {node.seconds:g} s. "
        f"A rate may fall {node.tolerance:.0%} short of the preset's, and of the other GPUs' or links'."
    )
    culprits = [Paragraph(f"Culprit: {culprit}", "warning") for culprit in node.culprits]
    return Section("", [Paragraph(headline, "verdict"), *culprits, Paragraph(method, "note")])


def _summary(node: NodeReport) -> Section:
    columns = [Column("Check", "name"), Column("Outcome", "name"), Column("Passed")]
    columns += [Column("Lowest"), Column("Highest"), Column("Preset"), Column("Unit", "name")]
    return Section("Checks", [Table(columns, [_group_row(*group) for group in node.groups().items()])])


def _group_row(group: str, checks: Sequence[Check]) -> list[str]:
    rates = [check.rate for check in checks if check.rate is not None]
    figures = (min(rates, default=None), max(rates, default=None), checks[0].preset_rate)
    passed = sum(check.outcome == "pass" for check in checks)
    cells = ["" if figure is None else f"{figure:,.0f}" for figure in figures]
    return [group, worst_outcome(checks), f"{passed}/{len(checks)}", *cells, checks[0].unit]


def _problems(problems: Sequence[Check]) -> Section:
    hidden = len(problems) - _SHOWN_PROBLEMS
    more = [Paragraph(f"And {hidden:,} more, which --json and --junit list.", "note")] if hidden > 0 else []
    return Section("Checks that did not pass", [_listing(problems[:_SHOWN_PROBLEMS]), *more])


def _listing(checks: Sequence[Check]) -> Table:
    columns = [
        Column("Check", "text"),
        Column("Of", "text"),
        Column("Outcome", "name"),
        Column("Found", "text"),
    ]
    return Table(columns, [[check.group, check.subject, check.outcome, check.detail] for check in checks])


def _gpus(node: NodeReport) -> Section:
    columns = [Column("GPU"), Column("UUID", "name"), Column("PCI address", "name"), Column("Name", "text")]
    rows = [
        ["-" if gpu.index is None else str(gpu.index), gpu.uuid, gpu.pci_address, gpu.name]
        for gpu in node.gpus
    ]
    return Section("GPUs", [Table(columns, rows)] if rows else [])
