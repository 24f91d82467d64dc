import json
import re

import pytest

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.nccl_log import CollectiveTime, read_nccl_log

DEVICES = "".join(
    f"#  Rank  {rank} Group  0 Pid    77 on   lab-1 device  {rank} [0000:{rank}b:00] NVIDIA H200\n"
    for rank in range(8)
)
LOG = f"""Loading the module for MPI
# nThread 1 nGpus 8 minBytes 134217728 maxBytes 268435456 step: 2(factor) warmup iters: 5 iters: 20
# Using devices
{DEVICES}#
#       size      count  type  redop  root    time   algbw   busbw #wrong    time   algbw   busbw #wrong
#        (B) (elements)                       (us)  (GB/s)  (GB/s)           (us)  (GB/s)  (GB/s)
   134217728   67108864  half    sum    -1   564.5  237.76  416.07      0   570.0  235.47  412.07      0
lab-1:77:77 [0] NCCL INFO 24 coll channels
   268435456  134217728  half    sum    -1  1052.6  255.01  446.27      0  1060.0  253.24  443.17      0
# Avg bus bandwidth    : 429.395
"""
ROWS = tuple(
    CollectiveTime(gpu="h200", op="all_reduce", ranks=8, bytes=size, latency_us=time_us)
    for size, time_us in ((134217728, 564.5), (268435456, 1052.6))
)
GATHER = LOG.replace("sum", "none").replace("416.07", "208.04").replace("446.27", "223.13")
TWO_RANKS = (
    LOG.replace(DEVICES, "".join(DEVICES.splitlines(keepends=True)[:2]))
    .replace("nGpus 8", "nGpus 2")
    .replace("416.07", "237.76")
    .replace("446.27", "255.01")
)
UNCHECKED_IN_PLACE = TWO_RANKS.replace("      0\n", "    N/A\n")


def test_a_log_however_it_was_saved(write, resave):
    assert read_nccl_log(write(resave(LOG))).rows == ROWS


@pytest.mark.parametrize(
    "text",
    [
        LOG.replace("root", "").replace("-1  ", "").replace("#wrong", "error").replace("Group  0", ""),
        "".join(f"[1,0]<stdout>:{line}\n" for line in LOG.splitlines()),
        "".join(f"0: {line}\n" for line in LOG.splitlines()),
        LOG.replace("nGpus 8", "nGpus 1"),
        LOG.replace(".", ","),
    ],
    ids=["no root", "mpirun", "srun", "a process for each rank", "decimal commas"],
)
def test_other_layouts(write, text):
    assert read_nccl_log(write(text)).rows == ROWS


@pytest.mark.parametrize(
    ("text", "name", "op"),
    [
        (TWO_RANKS, "a.log", "all_reduce"),
        (UNCHECKED_IN_PLACE, "send-recv.log", "sendrecv"),
        (GATHER, "AllGather.log", "all_gather"),
        (GATHER.replace("none", "sum"), "all_reduce.log", "reduce_scatter"),
        (GATHER, "alltoall.log", "alltoall"),
        (f"# Collective test starting: alltoall_perf\n{GATHER}", "a.log", "alltoall"),
    ],
    ids=[
        "by the in-place check",
        "sendrecv",
        "all-gather",
        "rates over the file's name",
        "by the file's name",
        "by the log",
    ],
)
def test_the_collective_is_told(write, text, name, op):
    assert {row.op for row in read_nccl_log(write(text, name)).rows} == {op}


@pytest.mark.parametrize(
    ("text", "name", "ops"),
    [
        (GATHER, "job.log", "all_gather and alltoall"),
        (GATHER.replace("      0\n", "    N/A\n"), "job.log", "all_gather and alltoall"),
        (GATHER.replace("none", ""), "job.log", "all_gather and alltoall"),
        (GATHER, "all_gather_and_alltoall.log", "all_gather and alltoall"),
        (GATHER, "all_reduce.log", "all_gather and alltoall"),
        (UNCHECKED_IN_PLACE, "job.log", "all_reduce and sendrecv"),
    ],
    ids=["checked in place", "unchecked", "blank redop", "two names", "a name that can't be", "two ranks"],
)
def test_an_unnamed_collective_that_the_numbers_leave_open_is_refused_with_the_way_out(
    write, text, name, ops
):
    with pytest.raises(InputError, match=f"doesn't name its collective.* {ops} alike") as refusal:
        read_nccl_log(write(text, name))
    file_name, line = re.search(r"as in (\S+), or a line such as '(.*)'", str(refusal.value)).groups()
    for path in (write(text, file_name), write(f"{line}\n{text}", name)):
        assert {row.op for row in read_nccl_log(path).rows} == {ops.split()[0]}


def test_an_ambiguous_run_among_others_is_skipped_with_a_note(write):
    log = read_nccl_log(write(LOG + GATHER))
    assert log.rows == ROWS
    assert "doesn't name its collective" in log.notes[0]


def test_runs_in_a_row_stay_apart(write):
    rows = read_nccl_log(write(LOG + GATHER, "all_gather.log")).rows
    assert [row.op for row in rows] == ["all_reduce"] * 2 + ["all_gather"] * 2


@pytest.mark.parametrize("damage", ["lab-1:77 NCCL INFO\n", "564.5 237.76 416.07 12", "nan 0 0 0"])
def test_a_damaged_row_is_skipped_with_a_note(write, damage):
    log = read_nccl_log(write(LOG.replace("564.5  237.76  416.07      0", damage)))
    assert log.rows == ROWS[1:]
    assert "15" in log.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokens,dims\n", "no times"),
        (LOG[LOG.index("#       size") :], "ranks"),
        (LOG.replace("446.27", "9.0"), "fit no"),
    ],
    ids=["another file", "no ranks", "wrong rates"],
)
def test_a_log_that_cannot_be_read(write, text, message):
    with pytest.raises(InputError, match=message):
        read_nccl_log(write(text))


PREFIXES = {
    "mpirun": "[1,0]<stdout>:",
    "mpirun with times": "Tue Mar  3 10:00:{second:02} 2026[1,0]<stdout>:",
    "srun": " 0: ",
    "mpiexec": "[0] ",
    "pdsh": "lab-1: ",
    "torchrun": "[default0]:",
    "kubectl": "[pod/nccl-0/main] 2026-03-03T10:00:{second:02}.123456789Z ",
    "compose": "nccl-1  | ",
    "epoch": "17725320{second:02}.123 ",
}


@pytest.mark.parametrize("inside", [False, True], ids=["ahead of rows", "inside them too"])
@pytest.mark.parametrize("launcher", PREFIXES)
def test_a_launchers_prefix(write, launcher, inside):
    lines = []
    for second, line in enumerate(LOG.splitlines()):
        pieces = re.split(r"(?<=  -1)|(?<=      0)(?=  )", line) if inside else [line]
        lines.append("".join(PREFIXES[launcher].format(second=second) + piece for piece in pieces))
    log = read_nccl_log(write("\n".join(lines)))
    assert (log.rows, log.notes) == (ROWS, ())


OLD_ALLTOALL = GATHER.replace("root", "").replace("-1  ", "").replace("#wrong", "error").replace("none", "")


@pytest.mark.parametrize(
    ("text", "op"),
    [
        (OLD_ALLTOALL.replace("      0", "    N/A"), "alltoall"),
        (OLD_ALLTOALL.replace("      0", "  0e+00"), "alltoall"),
        (GATHER.replace("none", ""), "all_gather"),
        (LOG.replace("-1  ", "    "), "all_reduce"),
        (LOG.replace("      0", ""), "all_reduce"),
    ],
    ids=["redop, unchecked", "redop, checked", "redop beside a root", "root", "wrong values"],
)
def test_a_blank_column_shifts_no_other(write, text, op):
    rows = read_nccl_log(write(text, "all_gather.log" if op == "all_gather" else "job.log")).rows
    assert [(row.op, row.latency_us) for row in rows] == [(op, 564.5), (op, 1052.6)]


def as_json(gpus_in_a_process, listed_ranks, wrong=0.0):
    devices = [{"rank": rank, "hostname": "lab-1", "device_info": "NVIDIA H200"} for rank in listed_ranks]
    results = [
        {
            "size": size,
            "redop": "sum",
            "root": "    -1",
            "out_of_place": {"time": time, "alg_bw": algbw, "bus_bw": busbw, "nwrong": nwrong},
            "in_place": {"time": 1.0},
        }
        for size, time, algbw, busbw, nwrong in (
            (134217728, 564.5, 237.76, 416.07, wrong),
            (268435456, 1052.6, 255.01, 446.27, None),
        )
    ]
    config = {"nthreads": 1, "ngpus": gpus_in_a_process, "devices": devices}
    return json.dumps({"args": ["build/all_reduce_perf"], "config": config, "results": results})


@pytest.mark.parametrize(("gpus", "listed"), [(8, [0]), (4, [0, 4]), (1, range(8)), (8, range(8))])
def test_json_lists_a_rank_for_each_process(write, gpus, listed):
    assert read_nccl_log(write(as_json(gpus, listed))).rows == ROWS


def test_faults_in_json(write):
    log = read_nccl_log(write(as_json(8, [0], wrong=3.0)))
    assert (log.rows, "result 1" in log.notes[0]) == (ROWS[1:], True)
    with pytest.raises(InputError, match="not valid JSON"):
        read_nccl_log(write(as_json(8, [0])[:-20]))
    with pytest.raises(InputError, match=r"not the JSON of nccl-tests.*config"):
        read_nccl_log(write(as_json(8, [0]).replace('"config"', '"other"')))


NAMED = "# Collective test starting: all_reduce_perf\n" + LOG.replace("nGpus 8", "nGpus 1")
FIRST_DEVICE, *OTHER_DEVICES = DEVICES.splitlines(keepends=True)
UNUSABLE = {
    "one rank": (re.sub(r"416.07|446.27", "0.00", NAMED.replace(DEVICES, FIRST_DEVICE)), "one rank"),
    "devices cut": (NAMED.replace(DEVICES, "...\n"), "number of ranks is unknown"),
    "some devices cut": (NAMED.replace("".join(OTHER_DEVICES[3:]), ""), "fit no all_reduce of 4 ranks"),
    "mixed GPUs": (NAMED.replace("H200", "H100", 1), "different GPUs"),
    "reduce": (NAMED.replace("all_reduce", "reduce"), "times reduce"),
    "gather": (NAMED.replace("all_reduce", "gather"), "times gather"),
}


@pytest.mark.parametrize("fault", UNUSABLE)
def test_a_run_that_cannot_be_used_is_refused_alone_and_skipped_among_others(write, fault):
    text, cause = UNUSABLE[fault]
    with pytest.raises(InputError, match=cause):
        read_nccl_log(write(text))
    for both in (LOG + text, text + LOG):
        log = read_nccl_log(write(both))
        assert log.rows == ROWS
        assert [cause in note and "skipped" in note for note in log.notes] == [True]


def test_a_command_between_runs_names_the_next(write):
    text = f"{NAMED}# Collective test concluded: all_reduce_perf\n{GATHER}$ ./alltoall_perf -g 8\n{GATHER}"
    assert [run.rows[0].op for run in read_nccl_log(write(text, "all_gather.log")).runs] == [
        "all_reduce",
        "all_gather",
        "alltoall",
    ]
