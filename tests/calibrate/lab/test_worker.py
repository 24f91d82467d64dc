"""The worker, with real processes that hang, die and leave others behind."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from ctaflow.calibrate.lab import worker as worker_module
from ctaflow.calibrate.lab.worker import DeadlineError, Worker
from ctaflow.sim.errors import CtaflowError, InputError, check_count

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a lab needs Linux")

PATIENCE_S = 120
START_A_DAEMON = partial(subprocess.getoutput, "setsid sleep 600 >/dev/null 2>&1 & echo $!")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(worker_module, "_GRACE_S", 0.3)
    yield (worker := Worker())
    worker.stop()


def test_errors_hangs_and_deaths_cost_one_call_each_and_leave_no_process(worker):
    first = worker.call(os.getpid, PATIENCE_S)
    with pytest.raises(InputError, match="bands must be a whole number"):
        worker.call(partial(check_count, "bands", 0, 9), PATIENCE_S)
    with pytest.raises(CtaflowError, match="ZeroDivisionError"):
        worker.call(partial(divmod, 1, 0), PATIENCE_S)
    assert worker.call(os.getpid, PATIENCE_S) == first

    daemon = int(worker.call(START_A_DAEMON, PATIENCE_S))
    with pytest.raises(DeadlineError):
        worker.call(partial(time.sleep, 600), 0.2)
    assert is_running(first) and is_running(daemon)
    worker.stop()
    assert not is_running(first) and not is_running(daemon)

    orphan = int(worker.call(START_A_DAEMON, PATIENCE_S))
    with pytest.raises(CtaflowError, match=r"signal 9|stopped answering"):
        worker.call(partial(signal.raise_signal, signal.SIGKILL), PATIENCE_S)
    worker.stop()
    assert not is_running(orphan)


def test_a_busy_worker_dies_with_a_killed_parent():
    script = (
        "import functools, os, time; from ctaflow.calibrate.lab.worker import Worker; worker = Worker(); "
        "pid = worker.call(os.getpid, 120); worker.send(functools.partial(time.sleep, 600), 1e9); "
        "print(pid, flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        try:
            pid = int(parent.stdout.readline())
            assert is_running(pid)
        finally:
            parent.kill()
    deadline_s = time.monotonic() + PATIENCE_S
    while is_running(pid) and time.monotonic() < deadline_s:
        time.sleep(0.02)
    assert not is_running(pid)
