"""What partitions lose by sharing one GPU's power and HBM.

They share one clock, so a heavier load slows them all alike and keeps their order. The plan is therefore
timed as if the GPU had power and bandwidth to spare, and then each stretch of time is lengthened by its load.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctaflow.sim.analytic.cases import TINY
from ctaflow.sim.analytic.timeline import Activity
from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.hardware.system import System

_SHORTEST_US = 1e-3
_COPY_WEIGHT = 1e-3
"""Copies run beside the kernels, so their gaps count only where nothing else runs."""


class Sharing(NamedTuple):
    lost_clock_us: Quantity
    waiting_us: Quantity
    cycles: Quantity
    """Of the GPU, while anything runs on it."""


def sharing(system: System, gpu: int, activities: Sequence[Activity], shape: tuple[int, ...]) -> Sharing:
    """`shape` is that of the cases."""
    table = np.empty((6, len(activities), *shape))
    for index, (start_us, end_us, load) in enumerate(activities):
        for row, value in zip(table, (start_us, end_us, *load), strict=True):
            row[index] = value
    starts_us, ends_us, running_us, cycles, work_nj, hbm_bytes = table
    lengths_us = np.maximum(ends_us - starts_us, np.maximum(running_us, _SHORTEST_US))
    edges_us = np.concatenate([starts_us, starts_us + lengths_us])
    order = np.argsort(edges_us, axis=0, kind="stable")
    stretches_us = np.diff(np.take_along_axis(edges_us, order, 0), axis=0)

    def rate(amounts: Floats) -> Quantity:
        """In each stretch, the sum of what its activities do in a microsecond."""
        rates = amounts / lengths_us
        changes = np.take_along_axis(np.concatenate([rates, -rates]), order, 0)
        return np.maximum(np.cumsum(changes, axis=0)[:-1], 0.0)

    # Launch gaps don't lengthen, and partitions that do the same have theirs at the same time.
    at_work = rate(running_us)
    weights_us = np.where(cycles > 0, running_us, running_us * _COPY_WEIGHT)
    running = rate(weights_us * running_us / lengths_us) / (rate(weights_us) + TINY) + TINY
    top_ghz = system.power.top_clock_ghz
    clock_ghz = system.power.clock_ghz(rate(work_nj) / (running * top_ghz * 1e3)) * system.node.speed(gpu)
    clocked = top_ghz / clock_ghz
    slowed = system.gpu.overlapped(clocked, rate(hbm_bytes) / (running * system.gpu.hbm_bytes_per_us))
    busy = np.minimum(at_work, 1.0) + running * (slowed - 1)
    return Sharing(
        (stretches_us * running * (clocked - 1)).sum(0),
        (stretches_us * running * (slowed - clocked)).sum(0),
        (stretches_us * busy * clock_ghz * 1e3).sum(0),
    )
