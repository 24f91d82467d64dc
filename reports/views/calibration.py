"""The report of a fit: the parameters that it found, those that it couldn't, and the errors that remain."""

from collections import defaultdict

from ctaflow.calibrate.results import Calibration
from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Column, Facts, Paragraph, Section, Table
from ctaflow.reports.report import Report
from ctaflow.reports.views.system import describe_machine
from ctaflow.reports.views.validation import error_sections, validation_data


def calibration_report(calibration: Calibration) -> Report:
    """Returns the report that `ctaflow calibrate` prints."""
    system, validation = calibration.system, calibration.validation
    facts = {
        "Profile": str(calibration.profile or ""),
        "Raw rows": str(calibration.raw_rows or ""),
        "Machines in the profile": "; ".join(map(describe_machine, system.machines)),
    }
    sections = [
        Section("", [Facts.nonempty(facts)]),
        Section("Parameters", _parameters(calibration)),
        Section("Parameters that the data can't determine", _undetermined(calibration)),
        *(error_sections(validation) if validation else []),
        Section("Notes", [Paragraph(note) for note in calibration.notes]),
    ]
    data = {
        "system": system.name,
        "profile": calibration.profile,
        "raw_rows": calibration.raw_rows,
        "parameters": calibration.parameters,
        "undetermined": calibration.undetermined,
        "validation": validation and validation_data(validation),
        "notes": calibration.notes,
    }
    return Report(f"Calibration of {system.name}", sections, data)


def _parameters(calibration: Calibration) -> list[Block]:
    columns = [Column("parameter", "name"), Column("before"), Column("now"), Column("±")]
    rows = [
        (
            each.key,
            words.value(each.before),
            words.value(each.value),
            words.rough(each.uncertainty),
            each.unit,
        )
        for each in calibration.parameters
    ]
    if not rows:
        return [Paragraph("None was fitted.")]
    return [Table([*columns, Column("unit", "name")], rows), Paragraph("± is one standard error.", "note")]


def _undetermined(calibration: Calibration) -> list[Block]:
    sections = defaultdict(list)
    for key in calibration.undetermined:
        section, _, name = key.partition(".")
        sections[section].append(name)
    by_section = Facts({section: ", ".join(names) for section, names in sections.items()})
    return [Paragraph("These keep the values that they had.", "note"), by_section] if sections else []
