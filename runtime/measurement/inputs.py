"""Gives a loaded plan its random input, which is the same on every call and however it is sharded."""

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda import small_kernels
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.weights.parameters import FP8_DEVIATION
from ctaflow.sim.graph.tensors import FP32, INT32
from ctaflow.sim.graph.workload import Workload

_SEED = 0
_SQUARES_BYTE = 0x43
"""Four of these bytes make the FP32 value 195, which is about a sum of 128 squares."""
_SCALE_BYTE = 0x3C
"""Four of these bytes make the FP32 value 0.011, which is an ordinary FP8 scale."""


def fill_input(executor: Executor) -> None:
    """Writes random token ids, or normal values, wherever the plan reads its input."""
    plan, driver, tokens = executor.plan, executor.driver, executor.plan.workload.tokens
    if not plan.outputs:  # One device's share of a plan also reads buffers that its absent peers would write.
        for buffer, matrix in executor.buffers.items():
            if buffer.dtype == FP32:
                driver.fill(matrix.memory, _SCALE_BYTE if buffer.tensor.endswith("scales") else _SQUARES_BYTE)
            elif buffer.dtype != INT32:
                fill_random(driver, plan.devices[0].gpu, matrix, (0, 0))
    if plan.workload.scope == "model":
        executor.write_ids(random_ids(plan.workload))
        return
    for region in plan.inputs:
        if (rows := region.share.rows(tokens)).size:
            view, gpu = executor.buffers.view(region, rows, tokens), plan.devices[region.device].gpu
            fill_random(driver, gpu, view, (rows.start, region.columns.start))


def random_ids(workload: Workload) -> NDArray[np.int64]:
    return np.random.default_rng(_SEED).integers(workload.graph.output.width, size=workload.tokens)


def fill_random(driver: Driver, gpu: int, target: Matrix, corner: tuple[int, int]) -> None:
    """Fills the target with the part of the random input that starts at the (row, column) `corner`."""
    stream, deviation = home_stream(driver, gpu), FP8_DEVIATION if target.itemsize == 1 else 1.0
    small_kernels.fill_normal(driver, stream, target, corner, _SEED, deviation)()
    driver.wait(stream)
