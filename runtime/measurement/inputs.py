"""Gives a loaded plan its random input, which is the same on every call and however it is sharded."""

import zlib

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda import small_kernels
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.execution.handing_in import shard_views
from ctaflow.runtime.weights.parameters import FP8_DEVIATION
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.tensors import FP32, INT32
from ctaflow.sim.graph.workload import Workload

_SEED = 0
_SQUARES_BYTE = 0x43
"""Four of these bytes make the FP32 value 195, which is about a sum of 128 squares."""
_SCALE_BYTE = 0x3C
"""Four of these bytes make the FP32 value 0.011, which is an ordinary FP8 scale."""


def fill_input(executor: Executor) -> None:
    """Writes random token ids or normal values wherever this process's devices read their input or a past."""
    plan, driver, world, buffers = executor.plan, executor.driver, executor.world, executor.buffers
    fill_pasts(executor)
    for buffer, matrix in ((b, matrix) for b, matrix in buffers.items() if world.drives(b.device)):
        # One device's share of a plan also reads buffers that its absent peers would write.
        if not plan.outputs and buffer.dtype == FP32:
            driver.fill(matrix.memory, _SCALE_BYTE if buffer.tensor.endswith("scales") else _SQUARES_BYTE)
        elif not plan.outputs and buffer.dtype != INT32:
            fill_random(driver, world.gpu, matrix, (0, 0))
    own = (region for region in plan.inputs if world.drives(region.device))
    for _, rows, columns, view in shard_views(buffers, own, plan.workload.rows):
        if plan.workload.scope == "model":
            ids = random_ids(plan.workload)[slice(*rows)].astype(np.int32)
            driver.write(view.memory, ids, view.address - view.memory.address)
        else:
            fill_random(driver, world.gpu, view, (rows.start, columns.start))


def fill_pasts(executor: Executor) -> None:
    """Writes normal values to all the room for pasts that this process's devices have."""
    world, buffers, cached = (
        executor.world,
        executor.buffers,
        {t.name for t in executor.plan.workload.graph.cache},
    )
    for buffer, matrix in buffers.items() if buffers.past_rows else ():
        if buffer.tensor in cached and world.drives(buffer.device):
            pasts, seed = matrix.cut(Span(-buffers.past_rows, 0)), zlib.crc32(buffer.tensor.encode())
            fill_random(world.driver, world.gpu, pasts, (0, buffer.columns.start), seed)


def random_ids(workload: Workload) -> NDArray[np.int64]:
    return np.random.default_rng(_SEED).integers(workload.graph.output.width, size=workload.rows)


def fill_random(driver: Driver, gpu: int, target: Matrix, corner: tuple[int, int], seed: int = _SEED) -> None:
    """Fills the target with the part of the random input that starts at the (row, column) `corner`."""
    stream, deviation = home_stream(driver, gpu), FP8_DEVIATION if target.itemsize == 1 else 1.0
    small_kernels.fill_normal(driver, stream, target, corner, seed, deviation)()
    driver.wait(stream)
