"""Reads the times of collectives from the output of NVIDIA's nccl-tests."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike, read_text
from ctaflow.sim.inputs.nccl_runs import PrintedRun, printed_runs

_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv", "broadcast")
_MODEL = re.compile(r"\bg?[abhv]\d{2,3}\b|\bl40s\b|\brtx pro \d+")
_KEEP_DEVICES = "Keep every line under '# Using devices'"


@dataclass(frozen=True, kw_only=True)
class CollectiveTime:
    """The measured time of one collective on one size of buffer."""

    gpu: str
    """The GPU model, such as `h200`. It is empty if the log doesn't list its devices."""
    op: str
    ranks: int
    bytes: int
    """The size of the whole buffer, not of one rank's shard."""
    latency_us: float
    """The time of the out-of-place run."""
    implementation: str = "nccl"
    """Either `nccl`, or `multimem` for a kernel that uses the switch directly."""


@dataclass(frozen=True, kw_only=True)
class NcclRun:
    where: str
    """The file and the first row's line, for messages."""
    rows: tuple[CollectiveTime, ...]
    hosts: int
    part: str
    """The GPU's whole name, such as `nvidia h100 pcie`."""


@dataclass(frozen=True)
class NcclLog:
    runs: tuple[NcclRun, ...]
    notes: tuple[str, ...]

    @property
    def rows(self) -> tuple[CollectiveTime, ...]:
        return tuple(row for run in self.runs for row in run.rows)


def read_nccl_log(path: PathLike) -> NcclLog:
    """Reads one run or several in a row. A run that can't be used is skipped with a note, if others can."""
    runs, notes, faults = [], [], []
    for printed in printed_runs(read_text(path), str(path)):
        where = f"{path}, {next(iter(printed.rows))}"
        if damaged := [place for place, row in printed.rows.items() if _is_damaged(row)]:
            places = ", ".join(damaged[:10])
            notes.append(
                f"{path}: {len(damaged)} rows are cut short or report wrong values ({places}); skipped."
            )
        try:
            if rows := _times(printed, Path(path).name):
                runs.append(NcclRun(where=where, rows=rows, hosts=printed.hosts, part=printed.part))
        except InputError as error:
            faults.append(f"{where}: {error}")
    if not runs:
        nothing = f"{path}: no times found under a header of nccl-tests, with size, time and busbw"
        raise InputError(next(iter(faults + notes), nothing))
    return NcclLog(tuple(runs), (*notes, *(f"{fault}. That run is skipped." for fault in faults)))


def _is_damaged(row: Mapping[str, str]) -> bool:
    try:
        values.integer("size", row["size"])
        time_us, *_ = (values.number(name, row[name]) for name in ("time", "algbw", "busbw"))
    except (KeyError, InputError):
        return True
    return time_us <= 0 or row.get("#wrong", "") not in ("", "0", "n/a")


def _times(run: PrintedRun, file_name: str) -> tuple[CollectiveTime, ...]:
    rows = [row for row in run.rows.values() if not _is_damaged(row) and int(row["size"]) > 0]
    if not rows:
        return ()
    gpus = sorted(
        {found[0].replace(" ", "-") for _, name in run.devices.values() if (found := _MODEL.search(name))}
    )
    if len(gpus) > 1:
        raise InputError(f"its ranks are on different GPUs ({', '.join(gpus)})")
    op = _operation(run, max(rows, key=lambda row: int(row["size"])), file_name)
    return tuple(
        CollectiveTime(
            gpu=gpus[0] if gpus else run.part,
            op=op,
            ranks=run.ranks,
            bytes=int(row["size"]),
            latency_us=values.number("time", row["time"]),
        )
        for row in rows
    )


def _operation(run: PrintedRun, row: Mapping[str, str], file_name: str) -> str:
    """Returns the collective that a run timed, given its largest row. Raises InputError if that is in doubt.

    nccl-tests prints busbw as algbw times a factor of the collective and the number of ranks. That factor
    checks the count of ranks, and narrows down a collective that the output doesn't name.
    """
    algbw, busbw = values.number("algbw", row["algbw"]), values.number("busbw", row["busbw"])
    if not run.ranks or (run.ranks == 1 and not run.devices and busbw):
        raise InputError(f"the number of ranks is unknown. {_KEEP_DEVICES}")
    if run.ranks == 1:
        raise InputError(
            f"it lists one rank, which says nothing of a link. Run it with -g 8. {_KEEP_DEVICES}"
        )
    share = (run.ranks - 1) / run.ranks
    factors = dict(zip(_OPERATIONS, (2 * share, share, share, share, 1, 1), strict=True))
    fitting = [op for op in factors if math.isclose(busbw, algbw * factors[op], rel_tol=0.02, abs_tol=0.02)]
    if run.program:
        if (op := next(iter(_ops_named_in(run.program)), None)) is None:
            raise InputError(f"it times {run.program}, which is none of {', '.join(_OPERATIONS)}")
        if op not in fitting:
            raise InputError(f"its rates fit no {op} of {run.ranks} ranks. {_KEEP_DEVICES}")
        return op
    possible = [op for op in _ops_that_print(row) if op in fitting]
    if len(named := [op for op in _ops_named_in(file_name) if op in possible]) == 1:
        return named[0]
    # A real sendrecv prints a reduction, and leaves its in-place result unchecked.
    if row.get("redop", "none") in ("none", "") or row.get("in-place #wrong") == "0":
        possible = [op for op in possible if op != "sendrecv"]
    if len(possible) == 1:
        return possible[0]
    if not possible:
        raise InputError(
            f"its columns and rates fit none of {', '.join(_OPERATIONS)} on {run.ranks} ranks. "
            f"{_KEEP_DEVICES}, and name the file after its collective"
        )
    raise InputError(
        f"it doesn't name its collective, and its columns and rates fit {' and '.join(possible)} alike. Put "
        f"the collective in the file's name, as in {possible[0]}.log, or a line such as "
        f"'# {possible[0]}_perf' above the run"
    )


def _ops_that_print(row: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the collectives for which nccl-tests prints the reduction and the root that `row` has."""
    if row.get("root", "") not in ("", "-1"):
        return ("broadcast",) if row.get("redop", "") in ("none", "") else ()
    if row.get("redop", "none") not in ("none", ""):
        return "all_reduce", "reduce_scatter", "sendrecv"
    if row.get("redop") == "" and "root" not in row:
        # In versions with these columns, an all-gather and a sendrecv have no column for the reduction.
        return ("alltoall",)
    return "all_gather", "alltoall", "sendrecv"


def _ops_named_in(text: str) -> list[str]:
    return [op for op in _OPERATIONS if values.fold(op) in values.fold(text)]
