"""Gives a prediction its error band, and a summary of the measurements behind that band."""

from dataclasses import dataclass

from ctaflow.sim.case import Case
from ctaflow.sim.hardware.laws import band_of_laws
from ctaflow.sim.hardware.records import Accuracy
from ctaflow.sim.planner.evidence.changes import changed_keys
from ctaflow.sim.planner.evidence.kinds import experts_kind, kind_of, record_kind
from ctaflow.sim.planner.evidence.matching import component_records, nearest_records
from ctaflow.sim.planner.evidence.wording import (
    describe_record,
    measured_and_modelled,
    sizes_out_of_range,
    unmeasured_traits,
)

ASSUMED_BAND = 0.25
"""The error band of a system that was never compared with any measurement."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A prediction's error band, and the measurements that it rests on."""

    band: float
    """The relative error that nine in ten held-out rows stay within."""
    validated: bool
    """Whether measured rows match the case's GPU, link, scope, kernel, strategy and device count."""
    extrapolated: bool
    """Whether the case lies outside the range of sizes that was measured."""
    summary: str
    """The rows behind the band, in words. Starts with "unvalidated" where none match."""
    records: tuple[Accuracy, ...] = ()
    """The record of the case's own kind or, for an unvalidated case, every record that the band draws on."""


def evidence(case: Case, engine: str = "des") -> Evidence:
    """Returns the evidence for what `engine` predicts of a case whose settings are all filled in."""
    kind = kind_of(case)
    validation = [record for record in case.system.validation if record.scope != "experts"]
    if kind.dtype == "bf16":  # Errors on FP8 and FP4 rows say nothing about a BF16 case.
        validation = [record for record in validation if record.dtype == "bf16"]
    records = nearest_records(kind, validation)
    gaps = list(unmeasured_traits(case))
    matched = bool(records) and record_kind(records[0]) == kind
    if not matched:
        gaps.insert(0, f"no measured rows of {kind} to check it against")
    if gaps:
        records += component_records(kind, validation)
    if gaps and case.system.derivation:
        records += component_records(kind, [record for record in validation if record.gpu != kind.gpu])
    if case.workload.has_experts:
        records += nearest_records(
            experts_kind(case), [each for each in case.system.validation if each.scope == "experts"]
        )
    band_of = {record: record.band if engine == "des" else record.analytic_band for record in records}
    widest = max(band_of, key=band_of.__getitem__, default=None)

    sentences = [f"unvalidated: {'; '.join(gaps)}"] if gaps else []
    if not matched and not changed_keys(case.system):
        sentences += measured_and_modelled(kind, validation)
    band, laws_band = band_of[widest] if widest else ASSUMED_BAND, band_of_laws(case.system) if gaps else 0.0
    if laws_band > band:
        sentences.append("The band is that of the scaling laws")
    elif widest is None:
        sentences.append("The band is assumed")
    else:
        sentences.append(
            f"The band is that of {describe_record(widest)}" if gaps else describe_record(widest)
        )
    if outside := list(sizes_out_of_range(case)):
        sentences.append(f"An extrapolation: {'; '.join(outside)}")
    return Evidence(
        band=max(band, laws_band),
        validated=not gaps,
        extrapolated=bool(outside),
        summary=". ".join(sentences),
        records=tuple(band_of),
    )
