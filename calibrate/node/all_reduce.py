"""Starts NCCL on some GPUs and checks one all-reduce. It has not yet been run between several GPUs."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

import ml_dtypes
import numpy as np

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.launchers import nccl
from ctaflow.sim.errors import StallError

DEADLINE_S = 180.0
"""How long NCCL may take. Its start takes seconds, or up to a minute on a large node with cold caches."""
_ROWS, _COLUMNS = 4096, 4096
"""Large enough for the protocols that carry real traffic."""


def wrong_sums(driver: Driver, gpus: Sequence[int]) -> int:
    """Runs one all-reduce on `gpus`, and returns the number of wrong values in the results.

    NCCL's start has no deadline and a broken fabric can hang it, so it runs in a thread that can be
    abandoned.
    """
    result: Future[int] = Future()

    def run() -> None:
        try:
            result.set_result(_all_reduce(driver, gpus))
        except Exception as error:  # The caller gets it from `result`.
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(DEADLINE_S)
    except TimeoutError:
        raise StallError(f"NCCL had not ended after {DEADLINE_S:g} s. NCCL_DEBUG=INFO shows where") from None


def _all_reduce(driver: Driver, gpus: Sequence[int]) -> int:
    # Sums of values from 1 to 3 are exact in BF16, in any order, for up to 85 GPUs.
    periods = [(np.arange(_COLUMNS) + rank) % 3 + 1 for rank in range(len(gpus))]
    buffers = [
        driver.upload(gpu, np.tile(period.astype(ml_dtypes.bfloat16), _ROWS))
        for gpu, period in zip(gpus, periods, strict=True)
    ]
    streams = [driver.stream(gpu) for gpu in gpus]
    nccl.collective(driver, "all_reduce", streams, [Matrix.over(each, _ROWS, _COLUMNS) for each in buffers])()
    for stream in streams:
        driver.wait(stream)
    expected = np.tile(np.sum(periods, axis=0).astype(ml_dtypes.bfloat16), _ROWS)
    return sum(int((driver.read(buffer, ml_dtypes.bfloat16) != expected).sum()) for buffer in buffers)
