"""Launches the kernels whose speed is that of memory. Their argument order is that of `kernels/`."""

import numpy as np

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.cuda.small_kernels import THREADS, VECTOR, load_kernel, pointer, rows_argument
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.graph.elementwise import ActivationKind, NormKind
from ctaflow.sim.ops.elementwise import NormKernel, Pointwise, activation_of

_UNROLL = 2
"""Vectors for each thread of `pointwise` and `combine`."""


def load_pointwise(context: Context, op: Pointwise) -> Bind:
    bias, activation = context.vector(op, "bias"), activation_of(op)

    def bind(call: Call) -> list[Enqueue]:
        (source, *addends), (target,) = context.views(op, call.rows)
        addend = addends[0] if addends else None
        return [
            pointwise(
                context.driver, call.stream, target, source, activation=activation, bias=bias, addend=addend
            )
        ]

    return bind


def load_norm(context: Context, op: NormKernel) -> Bind:
    scale, shift = context.vector(op, "scale"), context.vector(op, "bias")
    kind, epsilon = op.norm.kind, context.parameters.epsilon(op.norm)

    def bind(call: Call) -> list[Enqueue]:
        (source,), (target,) = context.views(op, call.rows)
        return [
            norm(
                context.driver,
                call.stream,
                target,
                source,
                kind=kind,
                scale=scale,
                shift=shift,
                epsilon=epsilon,
            )
        ]

    return bind


def pointwise(
    driver: Driver,
    stream: Stream,
    target: Matrix,
    source: Matrix,
    *,
    activation: ActivationKind = "none",
    bias: Memory | None = None,
    addend: Matrix | None = None,
) -> Enqueue:
    """`activation(source + bias) + addend`. The bias is FP32, with a value for each column of the source."""
    kernel = load_kernel(driver, stream.gpu, "pointwise.cu", f"pointwise_{activation}")
    columns = target.columns // VECTOR
    views = (rows_argument(target), rows_argument(source), rows_argument(addend), pointer(bias))
    arguments = (*views, np.uint32(target.rows), np.uint32(columns))
    return driver.launch(stream, kernel, vector_blocks(target.rows * columns), THREADS, arguments)


def norm(
    driver: Driver,
    stream: Stream,
    target: Matrix,
    source: Matrix,
    *,
    kind: NormKind,
    scale: Memory | None,
    shift: Memory | None,
    epsilon: float,
) -> Enqueue:
    """The scale and the shift are FP32."""
    kernel = load_kernel(driver, stream.gpu, "norm.cu", "norm_rows")
    columns = target.columns // VECTOR
    warps = min(int(ceil_div(columns, 4 * 32)), 32)  # Four vectors a thread, all in flight at once.
    views = (rows_argument(target), rows_argument(source), pointer(scale), pointer(shift))
    arguments = (*views, np.uint32(columns), np.uint32(kind == "layer"), np.float32(epsilon))
    return driver.launch(stream, kernel, target.rows, 32 * warps, arguments)


def vector_blocks(vectors: int) -> int:
    return int(ceil_div(vectors, THREADS * _UNROLL))
