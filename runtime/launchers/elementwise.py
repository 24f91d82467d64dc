"""Launches the memory-bound kernels: biases, activations, residuals and the embedding lookup."""

from functools import partial
from typing import Any

import numpy as np

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.cuda.small_kernels import THREADS, VECTOR, Output, load_kernel, pointer, rows_argument
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.quantising import outputs
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.graph.elementwise import ActivationKind
from ctaflow.sim.ops.elementwise import EmbeddingKernel, Pointwise, activation_of
from ctaflow.sim.ops.quantise import QuantiseKernel

_UNROLL = 2
"""How many vectors each thread of the kernels `pointwise` and `combine` handles."""


def load_pointwise(context: Context, op: Pointwise | QuantiseKernel) -> Bind:
    bias, activation = context.vector(op, "bias"), activation_of(op)

    def bind(call: Call) -> list[Enqueue]:
        (source, *addends), targets = context.views(op, call)
        (output,) = outputs(context, op, call)
        launch = partial(pointwise, context.driver, call.stream)
        terms: dict[str, Any] = {
            "activation": activation,
            "bias": bias,
            "addend": addends[0] if addends else None,
        }
        # The sum is also the next residual, so it is stored in BF16 before it is quantised.
        if addends and targets[0] != output.values:
            return [launch(targets[0], source, **terms), launch(output, targets[0])]
        return [launch(output, source, **terms)]

    return bind


def load_embedding(context: Context, op: EmbeddingKernel) -> Bind:
    table, kernel = (
        context.matrix(op),
        load_kernel(context.driver, context.gpu, "embedding.cu", "embed_rows"),
    )

    def bind(call: Call) -> list[Enqueue]:
        (ids,), (target,) = context.views(op, call)
        views = rows_argument(target), rows_argument(table), np.uint64(ids.address)
        shape = np.uint32(table.rows), np.uint32(table.columns // VECTOR)
        return [context.driver.launch(call.stream, kernel, target.rows, THREADS, (*views, *shape))]

    return bind


def pointwise(
    driver: Driver,
    stream: Stream,
    target: Matrix | Output,
    source: Matrix,
    *,
    activation: ActivationKind = "none",
    bias: Memory | None = None,
    addend: Matrix | None = None,
) -> Enqueue:
    """`activation(source + bias) + addend`. The bias is FP32, with a value for each column of the source."""
    output = Output(target) if isinstance(target, Matrix) else target
    kernel = load_kernel(driver, stream.gpu, "pointwise.cu", f"pointwise_{activation}", output.defines)
    columns = output.values.columns // VECTOR
    views = (output.argument, rows_argument(source), rows_argument(addend), pointer(bias))
    arguments = (*views, np.uint32(source.rows), np.uint32(columns))
    return driver.launch(stream, kernel, vector_blocks(source.rows * columns), THREADS, arguments)


def vector_blocks(vectors: int) -> int:
    return int(ceil_div(vectors, THREADS * _UNROLL))
