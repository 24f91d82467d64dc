"""How far a prediction can be trusted, from the errors that validation found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ctaflow.sim.case import Case
from ctaflow.sim.hardware.records import Accuracy

ASSUMED_BAND = 0.25
"""For a system that was never compared with any measurement."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A prediction's error band, and the measurements that it rests on."""

    band: float
    """The relative error that nine in ten held-out rows stay within."""
    validated: bool
    """Whether measured rows match the case's GPU, link, strategy and device count."""
    extrapolated: bool
    """Whether the case lies outside the range of sizes that was measured."""
    summary: str
    """The rows behind the band, in words. Starts with "unvalidated" where none match."""
    records: tuple[Accuracy, ...] = ()
    """The matching record, or all that an unvalidated case leans on."""


class Kind(NamedTuple):
    """What a measured row must share with a case to vouch for it, the weightiest trait first."""

    link: str
    gpu: str
    kernel: str
    strategy: str
    devices: int

    def __str__(self) -> str:
        gpu = self.gpu.upper()
        kernel = "cuBLAS" if self.kernel == "cublas" else f"{self.kernel} kernel"
        partitions = f"{self.devices} partition{'s' if self.devices > 1 else ''} of one {gpu}"
        places = {"none": f"one {gpu}", "partitions": partitions, "host": f"{partitions} through host memory"}
        place = places.get(self.link, f"{self.devices} {gpu}s with {self.link} links")
        return f"{self.strategy} ({kernel}) on {place}"


def kind_of(case: Case) -> Kind:
    """For a case whose settings are filled in."""
    settings = case.settings
    kernel = (settings.kernel or "tuned") if settings.tile else "cublas"
    if settings.strategy == "single" and case.layout in ("native", "first"):
        case = replace(case, devices=1)  # The others stand idle.
    return Kind(_link(case), case.system.gpu.model, kernel, str(settings.strategy), case.devices)


def evidence(case: Case, engine: str = "des") -> Evidence:
    """For a case whose settings are filled in."""
    kind = kind_of(case)
    records = _nearest(kind, case.system.validation)
    gaps = list(_gaps(case))
    if not records or _record_kind(records[0]) != kind:
        gaps.insert(0, f"no measured rows of {kind}")
    if gaps:  # What was never measured is known no better than its GPU's GEMMs, or its kernel elsewhere.
        records += _nearest(Kind("none", kind.gpu, "cublas", "single", 1), case.system.validation)
        if kind.kernel != "cublas":
            records += tuple(record for record in case.system.validation if record.kernel == kind.kernel)
    band_of = {record: record.band if engine == "des" else record.analytic_band for record in records}
    widest = max(band_of, key=band_of.__getitem__, default=None)

    if widest is None:
        summary = f"unvalidated: {'; '.join(gaps)}. The band is assumed"
    elif gaps:
        summary = f"unvalidated: {'; '.join(gaps)}. The band is that of {_describe(widest)}"
    else:
        summary = _describe(widest)
    outside = list(_outside_range(case))
    if outside:
        summary += f". An extrapolation: {'; '.join(outside)}"
    return Evidence(
        band=band_of[widest] if widest else ASSUMED_BAND,
        validated=not gaps,
        extrapolated=bool(outside),
        summary=summary,
        records=tuple(band_of),
    )


def _link(case: Case) -> str:
    if case.sms is not None:
        return "host" if case.system.link.between_partitions == "host" else "partitions"
    return "none" if case.devices == 1 else case.system.link.topology


def _record_kind(record: Accuracy) -> Kind:
    return Kind(record.link, record.gpu, record.kernel, record.strategy, record.devices)


def _nearest(kind: Kind, records: Sequence[Accuracy]) -> tuple[Accuracy, ...]:
    """The records that share the weightiest traits with `kind`."""

    def likeness(record: Accuracy) -> tuple[bool, ...]:
        both_linked = {kind.link, record.link} <= {"switch", "direct"}
        same = [ours == theirs for ours, theirs in zip(kind, _record_kind(record), strict=True)]
        return (same[0] or both_linked, *same)

    best = max(map(likeness, records), default=None)
    return tuple(record for record in records if likeness(record) == best)


def _gaps(case: Case) -> Iterator[str]:
    """What sets a case apart from every measured row, whatever its kind."""
    if case.workload.dtype != "bf16":
        yield f"nothing was measured in {case.workload.dtype.upper()}"
    if case.workload.kernels:
        yield "the time of a user's kernel is taken as given"
    if changed := [key for key in case.system.overrides if key != "node.gpus"]:
        yield f"{', '.join(changed)} changed after validation"


def _outside_range(case: Case) -> Iterator[str]:
    if (measured := case.system.measured) is None:
        return
    for name, sizes, (low, high) in (
        ("tokens", (case.workload.tokens,), measured.tokens),
        ("widths", case.workload.dims, measured.widths),
    ):
        if outside := [size for size in sizes if not low <= size <= high]:
            yield f"{name} were measured from {low:,} to {high:,}, not at {outside[0]:,}"


def _describe(record: Accuracy) -> str:
    rows = f"{record.rows} held-out row{'s' if record.rows > 1 else ''}"
    return f"{rows} of {_record_kind(record)}, with a mean error of {record.mean:.1%}"
