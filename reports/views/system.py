"""A system's parameters, with their keys, units and origins."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import lru_cache
from itertools import groupby

from ctaflow.reports import words
from ctaflow.reports.blocks import Column, Facts, Paragraph, Section, Table
from ctaflow.reports.report import Report
from ctaflow.sim.hardware.laws import band_of_laws
from ctaflow.sim.hardware.parameters import Provenance, Spec
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.models.config import SHIPPED_MODELS
from ctaflow.sim.inputs.peaks import peak_tflop_s
from ctaflow.sim.inputs.typed import PEAKS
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
        "basis": _basis(system),
        "derivation": system.derivation,
        "parameters": dict(_parameters_data(system)),
        "machines": system.machines,
        "measured": system.measured,
        "validation": system.validation,
        "pair_validation": system.pair_validation,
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
    facts = {
        "System": system.description or system.name,
        "Basis": _basis(system),
        "Dense peaks": _peaks(system),
    }
    if system.machines:
        facts["Measured on"] = "; ".join(map(describe_machine, system.machines))
    if sizes := system.measured:
        facts["Measured at"] = "{:,} to {:,} tokens, widths of {:,} to {:,}".format(
            *sizes.tokens, *sizes.widths
        )
    # A derived system keeps other GPUs' records only to borrow their error bands.
    rows = sum(
        each.rows for each in system.validation if not system.derivation or each.gpu == system.gpu.model
    )
    facts["Validated on"] = words.counted(rows, "held-out row") if rows else "nothing: it is unvalidated"
    return facts


def _basis(system: System) -> str:
    """Says whether the system was fitted or derived, and from what."""
    origins = Counter(origin(system, key) for key, _ in system.specs())
    counts = f"Of its parameters, {origins['fitted'] + origins['measured']} are fitted or measured"
    if system.derivation is None:
        return f"{'Fitted' if origins['fitted'] else 'Given'}. {counts}"
    return (
        f"{'Fitted' if system.is_measured and not changed_keys(system) else 'Derived'}. {counts}, and "
        f"scaling laws derive {origins['derived']} from {words.listed(system.derivation.sources)}. "
        f"An unvalidated prediction has a band of at least ±{band_of_laws(system):.0%}"
    )


def _peaks(system: System) -> str:
    keys = [key for key, peak in PEAKS.items() if system.gpu.multiplies(peak.element_bytes)]
    return ", ".join(f"{key} = {peak_tflop_s(system, key):,.0f}" for key in keys)


def _describe(system: System, key: str, spec: Spec) -> str:
    uncertainty = _provenance(system, key).uncertainty
    parts = (words.value(system[key]), uncertainty and f"± {words.rough(uncertainty)}", spec.unit)
    how = origin(system, key)
    if how == "derived":
        how += f" {system.origin_of(key).source}".rstrip()
    return f"{' '.join(str(part) for part in parts if part)} ({how})\n{spec.doc}"


def _provenance(system: System, key: str) -> Provenance:
    return Provenance() if key in changes(system) else system.provenance.get(key, Provenance())


def origin(system: System, key: str) -> str:
    return "changed" if key in changes(system) else _provenance(system, key).origin


def _parameters_data(system: System) -> Iterator[tuple[str, dict[str, object]]]:
    for key, spec in system.specs():
        source = asdict(_provenance(system, key)) | {"changed": key in changes(system)}
        yield key, {"value": system[key], "unit": spec.unit, **source, "meaning": spec.doc}
