"""Gives a loaded plan random input, and compares what a run makes of it with the Graph in float64."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda import small_kernels
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix, Memory
from ctaflow.runtime.cuda.tensors import float_type, to_host
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.results import TOLERANCE
from ctaflow.runtime.weights.parameters import FP8_DEVIATION
from ctaflow.sim.arrays import Floats
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Norm
from ctaflow.sim.graph.folding import FoldedQuantise, fold_norms
from ctaflow.sim.graph.node import evaluate
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import FP32, INT32, Weight
from ctaflow.sim.graph.workload import Workload

_FLOP_BUDGET = 5e10
_FEWEST_ROWS = 128
_INPUT_SEED = 0
_SQUARES_BYTE, _SCALE_BYTE = 0x43, 0x3C
"""Four of the first make 195, about a sum of 128 squares. Four of the second make an ordinary scale."""
_FP8_ERROR = 0.04
"""The most that one quantising adds, as rounding before it tips values to the next FP8 number."""


def why_unchecked(case: Case) -> str | None:
    if case.as_device is not None:
        return "one device's share of a plan doesn't compute the workload"
    has_references = all(kernel.reference for kernel in case.workload.kernels)
    return None if has_references else "a user's kernel has no `reference`"


def tolerance(workload: Workload) -> float:
    """A decoder's residual keeps its layers' errors apart, so they add as a random walk."""
    if workload.dtype != "bf16":
        return _FP8_ERROR * math.sqrt(sum(isinstance(node, Quantise) for node in workload.graph.nodes))
    if workload.decoder:
        return 2 * TOLERANCE * math.sqrt(workload.blocks)
    return TOLERANCE * max(workload.depth * workload.blocks / 4, 1)


def fill_input(executor: Executor) -> None:
    """With the same values each time."""
    plan, driver, tokens = executor.plan, executor.driver, executor.plan.workload.tokens
    if not plan.outputs:  # One device's share reads what no one writes.
        for buffer, matrix in executor.buffers.items():
            if buffer.dtype == FP32:
                driver.fill(matrix.memory, _SCALE_BYTE if buffer.tensor.endswith("scales") else _SQUARES_BYTE)
            elif buffer.dtype != INT32:
                _fill(driver, plan.devices[0].gpu, matrix, (0, 0))
    if plan.workload.scope == "model":
        executor.write_ids(_random_ids(plan.workload))
        return
    for region in plan.inputs:
        if (rows := region.share.rows(tokens)).size:
            view, gpu = executor.buffers.view(region, rows, tokens), plan.devices[region.device].gpu
            _fill(driver, gpu, view, (rows.start, region.columns.start))


def worst_error(executor: Executor) -> float:
    """The relative error of the worst part of the output and the cache. A NaN counts wherever it is."""
    plan, tokens, errors = executor.plan, executor.plan.workload.tokens, []
    rows = sample_rows(plan.workload)
    with executor.driver.computing_on(plan.devices[0].gpu):
        expected = _reference(executor, rows)
    for region in (*plan.outputs, *plan.cache):
        if not (held := region.share.rows(tokens)).size:
            continue
        output = download(executor.driver, executor.buffers.view(region, held, tokens))
        if (output.view(np.uint16) & 0x7FFF).max() >= 0x7F80:  # The exponent of a NaN or an infinity.
            return math.nan
        wanted = to_host(expected[region.buffer.tensor][:, slice(*region.columns)])
        own = rows[-len(wanted) :]
        if (inside := (held.start <= own) & (own < held.stop)).any():
            difference = output[own[inside] - held.start].astype(np.float64) - wanted[inside]
            errors.append(np.linalg.norm(difference) / (np.linalg.norm(wanted[inside]) or 1.0))
    return float(np.max(errors))


def download(driver: Driver, matrix: Matrix) -> NDArray[Any]:
    """The matrix as a BF16 or FP8 array on the host."""
    item = matrix.itemsize
    size = ((matrix.rows - 1) * matrix.pitch + matrix.columns) * item
    raw = driver.read(Memory(matrix.memory.gpu, matrix.address, size), np.uint8)
    return np.ndarray(
        (matrix.rows, matrix.columns), float_type(item), raw, strides=(matrix.pitch * item, item)
    )


def sample_rows(workload: Workload) -> NDArray[np.intp]:
    """All rows of a small workload. Of a large one, a row from each of many equal stripes, and the last."""
    tokens = workload.tokens
    if workload.kernels or workload.decoder:  # Attention reads other rows, and a user's kernel may.
        return np.arange(tokens)
    count = min(tokens, max(_FEWEST_ROWS, int(tokens * _FLOP_BUDGET / workload.flop)))
    edges = np.arange(count + 1) * tokens // count
    return np.union1d(np.random.default_rng(0).integers(edges[:-1], edges[1:]), [tokens - 1])


def _reference(executor: Executor, rows: NDArray[np.intp]) -> Mapping[str, Floats]:
    """From the same weights, and quantising in the same places. A decoder's takes the GPU, through CuPy."""
    driver, parameters, workload = executor.driver, executor.parameters, executor.plan.workload
    graph, gpu = parameters.graph, executor.plan.devices[0].gpu
    arrays = driver.cupy if workload.decoder else np

    def doubles(matrix: Matrix) -> Any:
        return (
            driver.as_doubles(matrix, float_type(matrix.itemsize))
            if workload.decoder
            else download(driver, matrix)
        )

    def fetch(weight: Weight) -> Any:
        small = weight.kind not in ("matrix", "table")
        return arrays.asarray(
            parameters.vector([weight]) if small else doubles(parameters.matrix(gpu, [weight])), float
        )

    if workload.scope == "model":
        x = _random_ids(workload)[:, None]
    else:  # Made afresh, so that a run that overwrites its input cannot pass.
        size = workload.tokens, graph.input.width
        whole = Matrix.over(driver.allocate(gpu, math.prod(size) * BF16_BYTES), *size)
        _fill(driver, gpu, whole, (0, 0))
        x = doubles(whole)[rows]
    nodes = [replace(n, epsilon=parameters.epsilon(n)) if isinstance(n, Norm) else n for n in graph.nodes]
    if any(op.node(FoldedQuantise) for op in executor.plan.operations.values()):
        nodes = fold_norms(nodes)
    return evaluate(nodes, {graph.input.name: arrays.asarray(x, float)}, fetch, Span(0, len(rows)))


def _random_ids(workload: Workload) -> NDArray[np.int64]:
    return np.random.default_rng(_INPUT_SEED).integers(workload.graph.output.width, size=workload.tokens)


def _fill(driver: Driver, gpu: int, target: Matrix, corner: tuple[int, int]) -> None:
    stream, deviation = home_stream(driver, gpu), FP8_DEVIATION if target.itemsize == 1 else 1.0
    small_kernels.fill_normal(driver, stream, target, corner, _INPUT_SEED, deviation)()
    driver.wait(stream)
