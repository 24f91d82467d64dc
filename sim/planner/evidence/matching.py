"""Picks the validation records that come nearest to a kind of case."""

from collections.abc import Sequence

from ctaflow.sim.hardware.records import Accuracy, Record
from ctaflow.sim.planner.evidence.kinds import LINKED, Kind, record_kind


def nearest_records(kind: Kind, records: Sequence[Record]) -> tuple[Record, ...]:
    """Returns the records most like `kind`. The link counts most, then the GPU, then the kernel."""

    def likeness(record: Record) -> tuple[bool, ...]:
        other = record_kind(record)
        link, gpu, kernel, *rest = (ours == theirs for ours, theirs in zip(kind, other, strict=True))
        both_linked = kind.link in LINKED and other.link in LINKED
        return (link or both_linked, link, gpu, kernel, kind.is_decoder == other.is_decoder, *rest)

    best = max(map(likeness, records), default=None)
    return tuple(record for record in records if likeness(record) == best)


def component_records(kind: Kind, records: Sequence[Accuracy]) -> tuple[Accuracy, ...]:
    """Returns the records of what an unmeasured `kind` is made of, whose errors it must inherit.

    They are those of cuBLAS on one such GPU, of an MLP under the same strategy and, if `kind` uses one of our
    kernels, of that kernel anywhere. If only other GPUs have rows of its type of operands, those count too.
    """
    gemm = Kind("none", kind.gpu, "cublas", "single", 1, dtype=kind.dtype)
    return (
        *nearest_records(gemm, records),
        *nearest_records(gemm, [record for record in records if record.dtype == kind.dtype]),
        *nearest_records(kind._replace(scope="mlp"), records),
        *(record for record in records if record.kernel == kind.kernel != "cublas"),
    )
