"""How ranks start, fail and end. They are real processes, each with a stand-in for the driver."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ctaflow.calibrate.node.all_reduce import count_wrong_sums
from ctaflow.runtime.execution import job
from ctaflow.runtime.execution.loading import planned
from ctaflow.runtime.execution.pipeline import Pipeline
from ctaflow.runtime.measurement.measuring import Subject
from ctaflow.runtime.ranks import caller
from ctaflow.runtime.ranks.caller import Ranks, ranks_for
from ctaflow.runtime.ranks.hosting import Remote
from ctaflow.sim.errors import HardwareError, RankError, StallError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.device import Device

from ..decoders import small_decoder
from .stand_in import StandIn
from .support import make_case

TWO_GPUS = Device(0, 132), Device(1, 132)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + 60
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, pids))


def worlds():
    return Remote(Ranks(StandIn(2), TWO_GPUS), lambda world: world)


def fail(world, how):
    if world.rank == 1:
        how()
    world.gather(None)


def out_of_memory():
    raise HardwareError("GPU 1 is out of memory")


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RankError, r"rank 1 \(GPU 1\) died of SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), StallError, r"^rank 1 \(GPU 1\) hung"),
        (out_of_memory, HardwareError, r"rank 1 \(GPU 1\): GPU 1 is out of memory"),
        (lambda: 1 / 0, RankError, "rank 1 .*ZeroDivisionError"),
    ],
    ids=["dies", "hangs", "runs out of memory", "has a bug"],
)
def test_a_rank_that_fails_is_named_and_all_end(monkeypatch, how, kind, message):
    remote = worlds()
    monkeypatch.setattr(caller, "PATIENCE_S", 3 if kind is StallError else 60)
    for _ in range(2):
        with pytest.raises(kind, match=message):
            remote.call(fail, how)
    assert not any(map(is_alive, remote.ranks.processes.pids))


@pytest.mark.parametrize(("sent", "message"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "hung")])
def test_a_callers_stream_is_freed_when_a_rank_fails(monkeypatch, sent, message):
    monkeypatch.setattr(job, "WAIT_S", -8)  # With a tile's deadline counted twice, that leaves 2 s.
    driver = StandIn(2)
    pipeline = Pipeline(planned(driver, make_case(Workload(48, (32, 32, 32)), "tp")))
    pids = pipeline._calls.host.ranks.processes.pids
    os.kill(pids[1], sent)
    with pytest.raises((RankError, StallError), match=rf"^rank 1 \(GPU 1\) {message}"):
        pipeline.launch(stream=SimpleNamespace(ptr=driver.stream(0).handle))
        pipeline.synchronize()
    assert_all_end(pids)


def test_ctrl_c_ends_the_ranks(request):
    # A shell's background job starts with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    remote = worlds()
    threading.Timer(0.2, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        remote.call(lambda _: time.sleep(600))
    assert not any(map(is_alive, remote.ranks.processes.pids))


def test_a_script_needs_no_main_guard_and_its_death_ends_even_stopped_ranks(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import os, signal, sys
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.runtime.test_ranks import worlds
remote = worlds()
print(*remote.call(lambda world: world.gather(os.getpid())), flush=True)
os.kill(remote.ranks.processes.pids[0], signal.SIGSTOP)
if child := os.fork():
    print(child, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
os.close(1)
signal.pause()
""")
    ended = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, text=True, check=False)
    *pids, child = map(int, ended.stdout.split())
    try:
        assert len(pids) == 2 and is_alive(child)
        assert_all_end(pids)
    finally:
        os.kill(child, signal.SIGKILL)


def test_all_ranks_of_a_collective_capture_it_or_none_does(node):
    case = make_case(small_decoder(hidden=72, width=40), "dp_attention", 4, groups=2, io="first")
    subject = Subject(node, case)
    subject.sample(last=True)
    assert len({"graph" in each.launches for each in subject.conduct}) == 1


def test_spare_ranks_serve_the_next_case_unless_a_prepared_one_has_them(node):
    first = ranks_for(node, TWO_GPUS)
    assert ranks_for(node, TWO_GPUS) is first and ranks_for(node, TWO_GPUS, alone=True) is first
    assert ranks_for(node, TWO_GPUS) is not first


def test_an_all_reduce_that_sums_nothing_is_found(node):
    def without_sums(world):
        world.driver.library("nccl").all_reduce = lambda *_: None
        try:
            return count_wrong_sums(world)
        finally:
            del world.driver.library("nccl").all_reduce

    remote = Remote(ranks_for(node, TWO_GPUS), lambda world: world)
    assert remote.call(without_sums) == 2 * 4096**2
