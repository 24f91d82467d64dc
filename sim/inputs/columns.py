"""The columns of a case table, which are also the command line's options and a study's axes."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias, get_args

from ctaflow.sim import strategies
from ctaflow.sim.case import ExpertSplit, Handoff, Io, KernelChoice, Split
from ctaflow.sim.graph.elementwise import ActivationKind, NormKind
from ctaflow.sim.graph.experts import Routing
from ctaflow.sim.graph.precision import KvDtype
from ctaflow.sim.graph.tensors import Dtype
from ctaflow.sim.graph.workload import Scope
from ctaflow.sim.hardware.kernels import Release
from ctaflow.sim.hardware.timing import Duty, LaunchMode
from ctaflow.sim.inputs import values

Parser: TypeAlias = Callable[[str, object], Any]


def _one_of(choices: Iterable[str]) -> Parser:
    return partial(values.choice, choices=choices)


def _text(what: str, value: object) -> str:
    return str(value).strip()


WORKLOAD_COLUMNS: Mapping[str, Parser] = {
    "tokens": values.count,
    "cached": values.integer,
    "requests": values.count,
    "dims": values.dims,
    "activation": _one_of(get_args(ActivationKind)),
    "bias": values.flag,
    "norm": _one_of(get_args(NormKind)),
    "residual": values.flag,
    "blocks": values.count,
    "dtype": _one_of(get_args(Dtype)),
    "kv_dtype": _one_of(get_args(KvDtype)),
    "routing": _one_of(get_args(Routing)),
}
SETTING_COLUMNS: Mapping[str, Parser] = {
    "strategy": _one_of(strategies.STRATEGIES),
    "split": _one_of(get_args(Split)),
    "groups": values.count,
    "chunk_rows": values.count,
    "handoff": _one_of(get_args(Handoff)),
    "kernel": _one_of(get_args(KernelChoice)),
    "tile": values.tile,
    "first_tile": values.tile,
    "band": values.count,
    "release": _one_of(get_args(Release)),
    "expert_split": _one_of(get_args(ExpertSplit)),
}
TIMING_COLUMNS: Mapping[str, Parser] = {
    "duty": _one_of(get_args(Duty)),
    "repeats": values.count,
    "launch": _one_of(get_args(LaunchMode)),
    "launch_us": partial(values.number, unit="us"),
}
CASE_COLUMNS: Mapping[str, Parser] = {
    "system": _text,
    "set": values.assignments,
    "devices": values.count,
    "sms": values.count,
    "as_device": values.integer,
    "model": _text,
    "scope": _one_of(get_args(Scope)),
    **WORKLOAD_COLUMNS,
    "io": _one_of(get_args(Io)),
    **SETTING_COLUMNS,
    **TIMING_COLUMNS,
}
"""Every column that describes a Case, with its parser."""

RESULT_COLUMNS = ("latency_us", "source", "predicted_us", "measured_us", "launches_us")
"""Columns that a prediction never reads. The last is a sweep's, and would pass for a slip of `launch_us`."""
NUMERIC_COLUMNS = (
    *(name for name, parser in CASE_COLUMNS.items() if parser in (values.count, values.integer)),
    *(name for name in (*CASE_COLUMNS, *RESULT_COLUMNS) if name.endswith("_us")),
)

_BLANKS = ("", "-", "n/a", "na", "#n/a", "null")


def is_blank(cell: object) -> bool:
    """Whether a cell is empty, or holds one of the marks that exports use for that."""
    return cell is None or (isinstance(cell, str) and values.tidy(cell) in _BLANKS)
