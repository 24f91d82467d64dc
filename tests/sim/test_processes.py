"""The pool of worker processes."""

import os
import time

from ctaflow.sim.processes import processes


def test_a_worker_that_has_grown_is_replaced_without_a_warning(monkeypatch, recwarn):
    def grow():
        os.kept = b"x" * 20_000_000
        time.sleep(1.1)  # loky looks at a worker's memory once a second.

    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1e7")
    with processes(1) as workers:
        first, _, last = [future.result() for future in map(workers.submit, (os.getpid, grow, os.getpid))]
    assert first != last
    assert not [str(each.message) for each in recwarn]
