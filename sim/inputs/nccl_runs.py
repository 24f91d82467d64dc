"""Splits the text or the JSON that nccl-tests printed into runs, with their devices and their rows."""

import re
from dataclasses import dataclass, field
from statistics import mode
from typing import Annotated, Any

import msgspec

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.json_text import parse_json

_PROGRAM = re.compile(
    r"(all_?reduce|all_?gather|reduce_?scatter|all_?to_?allv?|send_?recv|broadcast|reduce|gather|scatter|hypercube)"
    r"_perf"
)
_THREADS = re.compile(r"#\s*nthread\s+(\d{1,6})\s+ngpus\s+(\d{1,6})")
_RANK = re.compile(r"#\s*rank\s+(\d{1,6})\s+(?:group\s+(\d+)\s+)?pid\s+\d+\s+on\s+(\S+)[^\]]*\]\s*(.*)")
_HEADER = re.compile(r"(?:^|#)\s*(size\s.*\bbusbw\b.*)")
_ROW = re.compile(r"^\d+\s+\d+\s|\b\d+\s+\d+\s+(?:b?float|half|double|u?int|fp?8)", re.ASCII)
_MAY_BE_BLANK = {
    "redop": re.compile(r"[a-z].*"),
    "root": re.compile(r"-?\d{1,4}"),
    "#wrong": re.compile(r"(?!\d+[.,]\d+$).*"),
}
"""The columns that some versions leave empty, each with a pattern that only its own cells match."""
_LONGEST_LINE = 1000


@dataclass
class PrintedRun:
    """One run of nccl-tests, with its cells still as text."""

    program: str = ""
    """The collective in the program's name, such as `all_reduce`, if the output has that name."""
    ranks: int = 0
    """The largest number of ranks that any line of the output shows."""
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The host and the GPU's name, by rank."""
    rows: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each row's cells under their names in the text's header, by the row's place, such as `line 15`."""

    @property
    def hosts(self) -> int:
        return len({host for host, _ in self.devices.values()}) or 1

    @property
    def part(self) -> str:
        """The commonest GPU name among the ranks.

        Other output can run into a line and garble a single name.
        """
        return mode([name for _, name in self.devices.values()] or [""])


def is_nccl_output(text: str) -> bool:
    return bool(re.search(r'(?i)\balgbw[ \t]++busbw\b|"bus_bw"\s*+:', text))


def printed_runs(text: str, path: str) -> list[PrintedRun]:
    is_json = '"bus_bw"' in text and "algbw" not in text
    runs = [_json_run(text, path)] if is_json else _text_runs(text)
    return [run for run in runs if run.rows]


def _text_runs(text: str) -> list[PrintedRun]:
    runs, header, prefix, program = [PrintedRun()], list[str](), "", ""
    for number, written in enumerate(text.split("\n"), 1):
        line, run = values.tidy(written[:_LONGEST_LINE]), runs[-1]
        threads, rank = _THREADS.search(line), _RANK.search(line)
        if run.rows and (threads or "test starting" in line or (rank and int(rank[1]) in run.devices)):
            runs.append(run := PrintedRun())
        if threads:
            run.ranks = int(threads[1]) * int(threads[2])
        elif rank:
            if rank[2] in (None, "0"):  # A split run times its groups side by side, so one group counts.
                run.devices[int(rank[1])] = rank[3], rank[4]
                run.ranks = max(run.ranks, len(run.devices))
        elif named := _PROGRAM.search(line):
            program = "" if "concluded" in line else named[1]
        elif found := _HEADER.search(line):
            header, prefix = found[1].replace("cputime", "time").split(), line[: found.start()].strip()
        elif header and (row := _ROW.search(line := _without_prefix(line, prefix))):
            if not run.rows:
                run.program = program
            run.rows[f"line {number}"], program = _cells(header, line[row.start() :].split()), ""
    return runs


def _without_prefix(line: str, prefix: str) -> str:
    """Removes the prefix, with a rank or a time, that a launcher puts before each line or piece of a line."""
    if not prefix:
        return line
    pattern = re.sub(r"\d", r"\\d", re.escape(prefix))
    return re.sub(rf"^{pattern}\b" if prefix.isdigit() else pattern, " ", line).strip()


def _cells(header: list[str], words: list[str]) -> dict[str, str]:
    """Names a row's words. The in-place columns repeat the header's names, so theirs get a prefix."""
    cells: dict[str, str] = {}
    for name in header:
        if not words:
            break
        is_blank = name in _MAY_BE_BLANK and not _MAY_BE_BLANK[name].fullmatch(words[0])
        cells[f"in-place {name}" if name in cells else name] = "" if is_blank else words.pop(0)
    return cells


_Count = Annotated[int, msgspec.Meta(ge=1, le=10**6)]


class _LoggedDevice(msgspec.Struct):
    rank: int
    group: int = 0
    hostname: str = ""
    device_info: str = ""


class _Config(msgspec.Struct):
    nthreads: _Count = 1
    ngpus: _Count = 1
    devices: list[_LoggedDevice] = []


class _Result(msgspec.Struct):
    size: int
    redop: str = "none"
    root: int | str = -1
    out_of_place: dict[str, Any] | None = None


class _Report(msgspec.Struct):
    config: _Config
    results: list[_Result]
    args: list[str] = []


def _json_run(text: str, path: str) -> PrintedRun:
    written = parse_json(text, path)
    try:
        report = msgspec.convert(written, _Report, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not the JSON of nccl-tests: {error}") from None
    named = _PROGRAM.search(" ".join(report.args))
    run = PrintedRun(program=named[1] if named else "")
    devices = [device for device in report.config.devices if device.group == 0]
    run.devices = {device.rank: (device.hostname, values.tidy(device.device_info)) for device in devices}
    # Only the first rank of each process is listed.
    per_process = report.config.nthreads * report.config.ngpus
    run.ranks = per_process * max(len({rank // per_process for rank in run.devices}), 1)
    for number, result in enumerate(report.results, 1):
        times = result.out_of_place or {}
        cells = {
            "size": result.size,
            "redop": result.redop,
            "root": result.root,
            "time": times.get("time", times.get("cpu_time")),
            "algbw": times.get("alg_bw"),
            "busbw": times.get("bus_bw"),
            "#wrong": times.get("nwrong") or 0,
        }
        run.rows[f"result {number}"] = {name: values.tidy(cell) for name, cell in cells.items()}
    return run
