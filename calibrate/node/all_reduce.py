"""Starts NCCL on some GPUs and checks one all-reduce. It has not yet been run between several GPUs."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import WAIT_S, Driver
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.launchers.nccl import Nccl
from ctaflow.runtime.ranks.caller import Ranks
from ctaflow.runtime.ranks.hosting import Remote
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.hardware.device import Device

_ROWS, _COLUMNS = 4096, 4096
"""Large enough for the protocols that carry real traffic."""


def wrong_sums(driver: Driver, gpus: Sequence[int]) -> int:
    """Runs one all-reduce on `gpus`, and returns the number of wrong values in the results.

    A broken fabric can hang NCCL's start, which only costs the ranks that are started for it here.
    """
    ranks = Ranks(driver, [Device(gpu, driver.gpus()[gpu].sms) for gpu in gpus])
    try:
        return Remote(ranks, lambda world: world, run_s=WAIT_S).call(count_wrong_sums)
    finally:
        ranks.processes.kill()


def count_wrong_sums(world: World) -> int:
    """Runs a rank's part of the all-reduce, and returns the number of wrong values on all ranks."""
    driver, ranks, nccl = world.driver, range(len(world.devices)), world.service(Nccl)
    # Sums of values from 1 to 3 are exact in BF16, in any order, for up to 85 GPUs.
    periods = [(np.arange(_COLUMNS) + rank) % 3 + 1 for rank in ranks]
    buffer = driver.upload(world.gpu, np.tile(periods[world.rank or 0].astype(ml_dtypes.bfloat16), _ROWS))
    nccl.connect([("all_reduce", ranks)])
    stream = home_stream(driver, world.gpu)
    nccl.collective("all_reduce", ranks, stream, Matrix.over(buffer, _ROWS, _COLUMNS))()
    driver.wait(stream)
    expected = np.tile(np.sum(periods, axis=0).astype(ml_dtypes.bfloat16), _ROWS)
    return sum(world.gather(int((driver.read(buffer, ml_dtypes.bfloat16) != expected).sum())))
