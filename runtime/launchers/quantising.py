"""Finds where an elementwise kernel writes its result, and supplies the scales of FP8 operands."""

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.cuda.small_kernels import Output
from ctaflow.runtime.launchers.buffers import LT_ROWS, Buffers
from ctaflow.runtime.launchers.launcher import Call, Context
from ctaflow.sim.graph.linear import Linear
from ctaflow.sim.graph.quantise import Quantise, fixed_scale
from ctaflow.sim.graph.tensors import Tensor
from ctaflow.sim.ops.operation import Operation


def outputs(context: Context, op: Operation, call: Call) -> list[Output]:
    """Returns where the result of the operation's last node goes, on each of the operation's devices."""
    quantise, (tensor, *scales) = op.node(Quantise), op.nodes[-1].outputs
    values = targets_of(context, op, call, tensor)
    if quantise is None:
        return [Output(matrix) for matrix in values]
    if not scales:
        return [Output(matrix, inverse_scale(context, quantise)) for matrix in values]
    written = context.library(TransposedScales).written_by
    return [
        Output(matrix, scales=own, transposed=written(context.buffers, op, own, call.tokens))
        for matrix, own in zip(values, targets_of(context, op, call, *scales), strict=True)
    ]


def targets_of(context: Context, op: Operation, call: Call, tensor: Tensor) -> list[Matrix]:
    regions = (region for region in op.targets if region.buffer.tensor == tensor.name)
    return [context.buffers.view(region, call.rows, call.tokens) for region in regions]


def inverse_scale(context: Context, quantise: Quantise) -> float:
    """Returns one over the quantisation's fixed scale, or 0 if the kernel computes block scales itself."""
    fixed = fixed_scale(quantise.outputs[0])
    return 1 / float(context.parameters.vector(fixed)[0]) if fixed else 0.0


def weight_scales(context: Context, linear: Linear) -> NDArray[np.float32]:
    """Returns a linear layer's block scales, or else its row scales times the input's fixed scale."""
    scales = context.parameters.vector([w for w in linear.weights if w.kind == "quantisation"])
    fixed = fixed_scale(linear.inputs[0])
    return scales * context.parameters.vector(fixed) if fixed else scales


def transposed(buffers: Buffers, scales: Matrix) -> Matrix:
    """Returns where the transposed copy of some dense block scales lies, which is what cuBLASLt reads.

    The copy has `LT_ROWS` times the room, so that one call's padding never reaches another's scales.
    """
    shadow, rows = buffers.shadows[scales.memory], scales.rows + -scales.rows % LT_ROWS
    address = shadow.address + LT_ROWS * (scales.address - scales.memory.address)
    return Matrix(shadow, address, scales.columns, rows, rows, scales.itemsize)


class TransposedScales:
    """Remembers which launches write their block scales both ways, so that a GEMM need not transpose them."""

    def __init__(self, _: Driver) -> None:
        self._written: set[tuple[str, Matrix, int]] = set()
        """Each launch's operation, scales and size of run, as the copy's layout depends on its rows."""

    def written_by(self, buffers: Buffers, op: Operation, scales: Matrix, tokens: int) -> Matrix | None:
        if scales.columns != scales.pitch:
            return None
        self._written.add((op.name, scales, tokens))
        return transposed(buffers, scales)

    def is_written_by(self, name: str, scales: Matrix, tokens: int) -> bool:
        return (name, scales, tokens) in self._written
