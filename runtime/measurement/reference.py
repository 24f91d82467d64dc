"""The workload in float64 on the host: what a run's output is checked against."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix, Memory
from ctaflow.runtime.cuda.tensors import bfloat16
from ctaflow.runtime.weights.parameters import Parameters
from ctaflow.sim.arrays import Floats
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Norm
from ctaflow.sim.graph.node import evaluate
from ctaflow.sim.graph.tensors import Weight
from ctaflow.sim.graph.workload import Workload

_FLOP_BUDGET = 5e10
_FEWEST_ROWS = 128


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


def reference(parameters: Parameters, gpu: int, x: Floats) -> Floats:
    """The Graph's output for these rows of input, from the same BF16 weights that the run has."""

    def fetch(weight: Weight) -> Floats:
        if weight.kind != "matrix":
            return parameters.vector([weight]).astype(np.float64)
        return download(parameters.driver, parameters.matrix(gpu, [weight])).astype(np.float64)

    graph = parameters.graph
    nodes = (replace(n, epsilon=parameters.epsilon(n)) if isinstance(n, Norm) else n for n in graph.nodes)
    return evaluate(nodes, {graph.input.name: x}, fetch, Span(0, len(x)))[graph.output.name]


def download(driver: Driver, matrix: Matrix) -> NDArray[Any]:
    """The matrix as a BF16 array on the host."""
    span = Memory(
        matrix.memory.gpu, matrix.address, ((matrix.rows - 1) * matrix.pitch + matrix.columns) * BF16_BYTES
    )
    strides = (matrix.pitch * BF16_BYTES, BF16_BYTES)
    return np.ndarray((matrix.rows, matrix.columns), bfloat16(), driver.read(span, np.uint8), strides=strides)
