"""The workload in float64 on the host: what a run's output is checked against."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix, Memory
from ctaflow.runtime.cuda.tensors import bfloat16
from ctaflow.runtime.weights.given import NormWeights
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.workload import Activation, Workload

Doubles = NDArray[np.float64]

_FLOP_BUDGET = 5e10
_FEWEST_ROWS = 128
_BLOCK_ELEMENTS = 2**22
"""Weights are widened to float64 this many at a time."""


def _gelu(x: Doubles) -> Doubles:
    tanh: Doubles = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + tanh)


_CURVES: Mapping[Activation, Callable[[Doubles], Doubles]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "swiglu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
    "geglu": _gelu,
}


def has_reference(workload: Workload) -> bool:
    return all(kernel.reference for kernel in workload.kernels)


def sample_rows(workload: Workload) -> NDArray[np.intp]:
    """All rows of a small workload. Of a large one, a row from each of many equal stripes, and the last."""
    tokens = workload.tokens
    if workload.kernels:  # A user's kernel may read neighbouring rows.
        return np.arange(tokens)
    count = min(tokens, max(_FEWEST_ROWS, int(tokens * _FLOP_BUDGET / workload.flop)))
    edges = np.arange(count + 1) * tokens // count
    return np.union1d(np.random.default_rng(0).integers(edges[:-1], edges[1:]), [tokens - 1])


def reference(parameters: Parameters, gpu: int, x: Doubles) -> Doubles:
    """The output for these rows of input, from the same BF16 weights that the run has."""
    workload = parameters.workload
    for block in range(workload.blocks):
        y = x if workload.norm == "none" else _norm(x, parameters.norm(block), workload.norm == "layer")
        for position in range(workload.depth):
            y = _layer(parameters, gpu, block * workload.depth + position, y)
            for kernel in workload.kernels:
                if kernel.after_layer == position and kernel.reference:
                    y = kernel.reference(y)
        x = x + y if workload.residual else y
    return x


def download(driver: Driver, matrix: Matrix) -> NDArray[Any]:
    """The matrix as a BF16 array on the host."""
    span = Memory(
        matrix.memory.gpu, matrix.address, ((matrix.rows - 1) * matrix.pitch + matrix.columns) * BF16_BYTES
    )
    strides = (matrix.pitch * BF16_BYTES, BF16_BYTES)
    return np.ndarray((matrix.rows, matrix.columns), bfloat16(), driver.read(span, np.uint8), strides=strides)


def _norm(x: Doubles, norm: NormWeights, centred: bool) -> Doubles:
    if centred:
        x = x - x.mean(1, keepdims=True)
    scaled: Doubles = (
        x / np.sqrt((x * x).mean(1, keepdims=True) + norm.epsilon) * norm.scale.astype(np.float64)
    )
    return scaled if norm.shift is None else scaled + norm.shift.astype(np.float64)


def _layer(parameters: Parameters, gpu: int, index: int, x: Doubles) -> Doubles:
    layer, parts = parameters.workload.layers[index], []
    step = max(_BLOCK_ELEMENTS // layer.inputs, 1)
    for start in range(0, layer.outputs, step):
        outputs = Span(start, min(start + step, layer.outputs))
        weights = download(parameters.driver, parameters.matrix(gpu, index, outputs, Span(0, layer.inputs)))
        product = x @ weights.astype(np.float64).T
        if layer.bias:
            product += parameters.bias(index, outputs).astype(np.float64)
        activated = _CURVES[layer.activation](product[:, : outputs.size])
        parts.append(activated * product[:, outputs.size :] if layer.projections == 2 else activated)
    return np.concatenate(parts, axis=1)
