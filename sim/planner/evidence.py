"""How far a prediction can be trusted, from the errors that validation found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ctaflow.sim.case import Case
from ctaflow.sim.hardware.records import Accuracy
from ctaflow.sim.hardware.system import System

ASSUMED_BAND = 0.25
"""For a system that was never compared with any measurement."""
LINKED = ("switch", "direct")
"""The links of a `Kind` on several GPUs."""
SHARE = "share"
"""The link of a `Kind` that is one GPU's share of a plan for several, run alone."""

_WORKLOADS = {"mlp": "MLPs", "layer": "decoder layers", "model": "whole models"}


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
    """The matching record, or all that an unvalidated case leans on."""


class Kind(NamedTuple):
    """What a measured row must share with a case to vouch for it."""

    link: str
    gpu: str
    kernel: str
    strategy: str
    devices: int
    scope: str = "mlp"
    dtype: str = "bf16"

    @property
    def is_decoder(self) -> bool:
        return self.scope != "mlp"

    @property
    def kernel_name(self) -> str:
        if self.kernel == "cublas":
            return "cuBLAS and cuDNN" if self.is_decoder else "cuBLAS"
        return f"{self.kernel} kernel"

    @property
    def place(self) -> str:
        gpu = self.gpu.upper().replace("STOCK", "stock")
        partitions = f"{self.devices} partition{'s' if self.devices > 1 else ''} of one {gpu}"
        places = {"none": f"one {gpu}", "partitions": partitions, "host": f"{partitions} through host memory"}
        places[SHARE] = f"one {gpu} that runs its share of {self.devices}"
        return places.get(self.link, f"{self.devices} {gpu}s with {self.link} links")

    def __str__(self) -> str:
        if self.scope == "experts":
            return f"serving engines' experts in {self.dtype.upper()} on {self.place}"
        narrow = f" in {self.dtype.upper()}" if self.dtype != "bf16" else ""
        workloads = f"{_WORKLOADS.get(self.scope, self.scope)} under " if self.is_decoder else ""
        return f"{workloads}{self.strategy} ({self.kernel_name}){narrow} on {self.place}"


def kind_of(case: Case) -> Kind:
    """For a case whose settings are filled in."""
    settings, gpu = case.settings, case.system.gpu.model
    kernel = (settings.kernel or "tuned") if settings.tile else "cublas"
    if settings.strategy == "single" and case.layout in ("native", "first"):
        case = replace(case, devices=1)  # The others stand idle.
    scope, dtype = case.workload.scope, case.workload.dtype
    return Kind(_link(case), gpu, kernel, str(settings.strategy), case.devices, scope, dtype)


def experts_kind(case: Case) -> Kind:
    """Of rows that time the case's experts alone, which are the same kernels under every strategy."""
    return Kind("none", case.system.gpu.model, "grouped", "single", 1, "experts", case.workload.dtype)


def record_kind(record: Accuracy) -> Kind:
    return Kind(*(getattr(record, name) for name in Kind._fields))


def evidence(case: Case, engine: str = "des") -> Evidence:
    """For a case whose settings are filled in."""
    kind = kind_of(case)
    validation = [record for record in case.system.validation if record.scope != "experts"]
    if kind.dtype == "bf16":  # Errors of quantising say nothing of it.
        validation = [record for record in validation if record.dtype == "bf16"]
    records = _nearest(kind, validation)
    gaps = list(_gaps(case))
    matched = bool(records) and record_kind(records[0]) == kind
    if not matched:
        gaps.insert(0, f"no measured rows of {kind} to check it against")
    if gaps:
        records += _footing(kind, validation)
    if case.workload.has_experts:
        records += _nearest(
            experts_kind(case), [each for each in case.system.validation if each.scope == "experts"]
        )
    band_of = {record: record.band if engine == "des" else record.analytic_band for record in records}
    widest = max(band_of, key=band_of.__getitem__, default=None)

    sentences = [f"unvalidated: {'; '.join(gaps)}"] if gaps else []
    if not matched and not changed_keys(case.system):
        sentences += _measured_and_modelled(kind, validation)
    if widest is None:
        sentences.append("The band is assumed")
    else:
        sentences.append(f"The band is that of {_describe(widest)}" if gaps else _describe(widest))
    if outside := list(_outside_range(case)):
        sentences.append(f"An extrapolation: {'; '.join(outside)}")
    return Evidence(
        band=band_of[widest] if widest else ASSUMED_BAND,
        validated=not gaps,
        extrapolated=bool(outside),
        summary=". ".join(sentences),
        records=tuple(band_of),
    )


def as_validated(system: System) -> System:
    """The system, with its validation taken to speak for the values that it has now."""
    values = " ".join(f"{key}={_text(system[key])}" for key, _ in system.specs())
    return replace(system, overrides={}, validated_values=values)


def changed_keys(system: System) -> list[str]:
    """The parameters that were set after validation: by an override, a profile on top or an edit."""
    then = dict(pair.partition("=")[::2] for pair in system.validated_values.split())
    edited = [key for key, _ in system.specs() if key in then and then[key] != _text(system[key])]
    # A node's size changes nothing that was measured.
    return [key for key in dict.fromkeys((*system.overrides, *edited)) if key != "node.gpus"]


def _text(value: object) -> str:
    """The same for 132 and 132.0, and with no spaces."""
    return f"{value:.9g}" if isinstance(value, int | float) else "".join(str(value).split())


def _link(case: Case) -> str:
    if case.as_device is not None:
        return SHARE
    if case.sms is not None:
        return "host" if case.system.link.between_partitions == "host" else "partitions"
    return "none" if case.devices == 1 else case.system.link.topology


def _nearest(kind: Kind, records: Sequence[Accuracy]) -> tuple[Accuracy, ...]:
    """The records that share the weightiest traits with `kind`."""

    def likeness(record: Accuracy) -> tuple[bool, ...]:
        other = record_kind(record)
        link, gpu, kernel, *rest = (ours == theirs for ours, theirs in zip(kind, other, strict=True))
        both_linked = kind.link in LINKED and other.link in LINKED
        return (link or both_linked, link, gpu, kernel, kind.is_decoder == other.is_decoder, *rest)

    best = max(map(likeness, records), default=None)
    return tuple(record for record in records if likeness(record) == best)


def _footing(kind: Kind, records: Sequence[Accuracy]) -> tuple[Accuracy, ...]:
    """What was never measured is known no better than its GPU's GEMMs, its MLP or its kernel elsewhere."""
    return (
        *_nearest(Kind("none", kind.gpu, "cublas", "single", 1, dtype=kind.dtype), records),
        *_nearest(kind._replace(scope="mlp"), records),
        *(record for record in records if record.kernel == kind.kernel != "cublas"),
    )


def _measured_and_modelled(kind: Kind, records: Sequence[Accuracy]) -> list[str]:
    """The rows of its kernel on its GPU that come nearest, and what the models add to those."""
    own = [each for each in map(record_kind, records) if (each.gpu, each.kernel) == (kind.gpu, kind.kernel)]
    if not own:
        return [f"Measured: no rows of that kernel on {kind.gpu.upper()}"] if records else []

    def likeness(each: Kind) -> tuple[int, ...]:
        whole_gpus = kind.link in LINKED and each.link in (*LINKED, SHARE)
        same = (each.is_decoder == kind.is_decoder, each.link == kind.link, each.strategy == kind.strategy)
        return (*same, whole_gpus, -abs(each.devices - kind.devices), each.dtype == kind.dtype)

    near = max(own, key=likeness)
    same_place = near.devices == kind.devices and near.link in (kind.link, SHARE)
    added = {
        "attention and the rest of a layer": kind.is_decoder and not near.is_decoder,
        f"operands in {kind.dtype.upper()}": kind.dtype != near.dtype,
        "the embedding and the logits": kind.scope == "model" != near.scope,
        "the links": kind.link != near.link and kind.link in (*LINKED, "host"),
        f"the schedule of {kind.strategy}": kind.strategy != near.strategy,
        f"the step to {kind.place}": not same_place,
        "each GPU's waits for the others": near.link == SHARE != kind.link,
    }
    modelled = ", ".join(what for what, differs in added.items() if differs)
    measured = str(near) if near.is_decoder else f"MLPs under {near}"
    return [f"Measured: {measured}", f"Modelled: {modelled or _WORKLOADS[kind.scope]}"]


def _gaps(case: Case) -> Iterator[str]:
    """What sets a case apart from every measured row, whatever its kind."""
    if case.workload.has_experts:
        yield "experts were measured only apart from their layers"
    if case.workload.has_latent_attention:
        yield "latent attention was never measured"
    if case.workload.kernels:
        yield "the time of a user's kernel is taken as given"
    if case.timing.launch == "served" and (case.workload.scope != "model" or _link(case) not in LINKED):
        yield "a serving engine's own time is known only for whole models on several GPUs"
    if changed := changed_keys(case.system):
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
    return f"{rows} of {record_kind(record)}, with a mean error of {record.mean:.1%}"
