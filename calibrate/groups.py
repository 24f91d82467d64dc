"""The groups of rows that accuracy is reported for, and the figures for each."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ctaflow.calibrate.results import CheckedRow, Errors, GroupReport
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.planner.evidence import kind_of

PROTOTYPE = "probe"
"""The `source` of rows that the project's prototype measured, with the plain kernel."""
PLANNED = "ctaflow"
"""The `source` of rows that this runtime measured at the planner's settings."""
SWEPT = "ctaflow-sweep"
"""That of its rows at other settings."""


class Group(NamedTuple):
    """A kind of row, with the mean error and the mean loss of a pick that the project aims for."""

    name: str
    target: float | None = None
    pick_target: float | None = None


HOPPER_GEMM = Group("cuBLAS GEMM, H100 and H200", 0.035)
BLACKWELL_GEMM = Group("GEMM, B200", 0.07)
PROTOTYPE_PARTITIONS = Group("Partitions, the prototype", 0.06, 0.02)
PLANNED_PARTITIONS = Group("Partitions, this runtime at the planner's settings", 0.04)
OTHER_PARTITIONS = Group("Partitions, other rows")
HOST_LINK = Group("Partitions, through host memory")
OWN_GEMM = Group("Our kernels on one whole GPU")
SEVERAL_H100S = Group("Several H100s", 0.06, 0.03)
SEVERAL_GPUS = Group("Several GPUs of other kinds")
GROUPS = (
    *(HOPPER_GEMM, BLACKWELL_GEMM, OWN_GEMM),
    *(PROTOTYPE_PARTITIONS, PLANNED_PARTITIONS, OTHER_PARTITIONS, HOST_LINK),
    *(SEVERAL_H100S, SEVERAL_GPUS),
)


def group_of(case: Case, source: str) -> Group:
    """For a case whose settings are filled in."""
    kind = kind_of(case)
    match kind.link:
        case "none" if kind.kernel != "cublas":
            return OWN_GEMM
        case "none":
            return HOPPER_GEMM if case.system.gpu.architecture == "hopper" else BLACKWELL_GEMM
        case "partitions":
            by_source = {PROTOTYPE: PROTOTYPE_PARTITIONS, PLANNED: PLANNED_PARTITIONS}
            return by_source.get(source, OTHER_PARTITIONS)
        case "host":
            return HOST_LINK
    return SEVERAL_H100S if kind.gpu == "h100" else SEVERAL_GPUS


def report_groups(rows: Sequence[CheckedRow], tolerance: float) -> Iterator[GroupReport]:
    """The figures of each group that has rows."""
    for group in GROUPS:
        if members := [row for row in rows if row.group == group.name]:
            held_out = [row for row in members if row.held_out]
            yield GroupReport(
                name=group.name,
                held_out=_errors([row.error for row in held_out]),
                fitted=_errors([row.error for row in members if not row.held_out]),
                pick_loss=_errors(list(pick_losses(held_out))),
                target=group.target,
                pick_target=group.pick_target,
                tolerance=tolerance,
            )


def pick_losses(rows: Sequence[CheckedRow]) -> Iterator[float]:
    """For each workload that one source timed in several ways: the predicted winner's time over the best."""
    contests: dict[Hashable, list[CheckedRow]] = defaultdict(list)
    for row in rows:
        contests[replace(row.case, settings=Settings(), io=row.case.layout), row.source].append(row)
    for entries in contests.values():
        if len({row.case.settings for row in entries}) > 1:
            pick = min(entries, key=lambda row: row.predicted_us)
            yield pick.measured_us / min(row.measured_us for row in entries) - 1


def _errors(errors: Sequence[float]) -> Errors | None:
    return Errors.of(errors) if errors else None
