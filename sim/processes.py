"""Worker processes that never outlive their parent."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor
from contextlib import contextmanager
from functools import partial

from ctaflow.sim.errors import CtaflowError


@contextmanager
def processes(jobs: int | None) -> Iterator[Executor]:
    """Yields a pool of `jobs` worker processes, or of one for each core if `jobs` is None.

    loky's workers, unlike the standard library's, don't run the caller's script again as they start.
    """
    import loky

    # loky replaces a worker whose caches have grown by 300 MB. That loses no work, but loky warns of a leak.
    warnings.filterwarnings("ignore", "A worker was restarted", module="loky")
    executor = loky.ProcessPoolExecutor(jobs, initializer=partial(_follow, os.getpid()))
    try:
        yield executor
    except BrokenExecutor:
        raise CtaflowError("a worker process died, perhaps for lack of memory. Try --jobs 1") from None
    finally:
        executor.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends this worker if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
