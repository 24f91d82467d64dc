"""A system's parameters, with their keys, units and origins."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import lru_cache
from itertools import groupby

from ctaflow.reports import words
from ctaflow.reports.blocks import Column, Facts, Paragraph, Section, Table
from ctaflow.reports.report import Report
from ctaflow.sim.hardware.parameters import Provenance, Spec
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.models.config import SHIPPED_MODELS
from ctaflow.sim.planner.evidence.changes import changed_keys


def system_report(system: System) -> Report:
    """Returns the report that `ctaflow show` prints."""
    sections = [
        Section("", [Facts(_facts(system)), *(Paragraph(note, "warning") for note in system.notes)]),
        *(
            Section(name, [Facts({key: _describe(system, key, spec) for key, spec in specs})])
            for name, specs in groupby(system.specs(), key=lambda item: item[0].partition(".")[0])
        ),
        Section(
            "", [Paragraph("Change any of them with --set KEY=VALUE. --json adds their sources.", "note")]
        ),
        Section("Models that --model takes by name", [Paragraph(", ".join(SHIPPED_MODELS))]),
    ]
    data = {
        "name": system.name,
        "description": system.description,
        "parameters": dict(_parameters_data(system)),
        "machines": system.machines,
        "measured": system.measured,
        "validation": system.validation,
        "notes": system.notes,
        "models": SHIPPED_MODELS,
    }
    return Report(f"The parameters of {system.name}", sections, data)


def parameters_section(system: System) -> Section:
    """Returns a table of all the system's parameters, which an HTML page keeps as a record."""
    columns = [Column("parameter", "name"), Column("value"), Column("unit", "name"), Column("origin", "name")]
    rows = [(key, words.value(system[key]), spec.unit, origin(system, key)) for key, spec in system.specs()]
    return Section(f"The parameters of {system.name}", [Table(columns, rows)], page_only=True)


@lru_cache(maxsize=64)
def changes(system: System) -> Mapping[str, object]:
    """Returns the value of each parameter that was overridden, or edited since the profile was saved."""
    return {key: system[key] for key in (*system.overrides, *changed_keys(system))}


def describe_machine(machine: Machine) -> str:
    parts = (
        f"{machine.gpus} x {machine.gpu}",
        machine.driver and f"driver {machine.driver}",
        machine.cuda and f"CUDA {machine.cuda}",
        machine.date,
    )
    return ", ".join(filter(None, parts))


def _facts(system: System) -> dict[str, str]:
    facts = {"System": system.description or system.name}
    if system.machines:
        facts["Measured on"] = "; ".join(map(describe_machine, system.machines))
    if sizes := system.measured:
        facts["Measured at"] = "{:,} to {:,} tokens, widths of {:,} to {:,}".format(
            *sizes.tokens, *sizes.widths
        )
    rows = sum(record.rows for record in system.validation)
    facts["Validated on"] = words.counted(rows, "held-out row") if rows else "nothing: it is unvalidated"
    return facts


def _describe(system: System, key: str, spec: Spec) -> str:
    uncertainty = _provenance(system, key).uncertainty
    parts = (words.value(system[key]), uncertainty and f"± {words.rough(uncertainty)}", spec.unit)
    return f"{' '.join(str(part) for part in parts if part)} ({origin(system, key)})\n{spec.doc}"


def _provenance(system: System, key: str) -> Provenance:
    return Provenance() if key in changes(system) else system.provenance.get(key, Provenance())


def origin(system: System, key: str) -> str:
    return "changed" if key in changes(system) else _provenance(system, key).origin


def _parameters_data(system: System) -> Iterator[tuple[str, dict[str, object]]]:
    for key, spec in system.specs():
        source = asdict(_provenance(system, key)) | {"changed": key in changes(system)}
        yield key, {"value": system[key], "unit": spec.unit, **source, "meaning": spec.doc}
