"""Sets the macros and packs the struct `Scales` of gemm.cuh, for a GEMM's FP8 operands and results."""

from typing import Any

import numpy as np

from ctaflow.runtime.cuda.small_kernels import float_rows, pointer
from ctaflow.runtime.launchers.launcher import Context
from ctaflow.runtime.launchers.quantising import inverse_scale, weight_scales
from ctaflow.runtime.launchers.stages.kernel import Operands
from ctaflow.runtime.launchers.stages.structs import pack
from ctaflow.sim.graph.folding import FoldedQuantise
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import BF16, FP8_BLOCK
from ctaflow.sim.ops.gemm import TiledGemm

_SPARE_BLOCKS = 2
"""A tile may reach this far past the weights' last block of rows."""


def scale_settings(op: TiledGemm) -> dict[str, str | int]:
    quantise = op.node(Quantise)
    return {
        "DTYPE": op.dtype.name,
        "OUTPUT_DTYPE": (quantise.outputs[0].dtype if quantise else BF16).name,
        "STORES_BF16": int(any(target.buffer.dtype == BF16 for target in op.targets)),
        "SCALE_TARGETS": len(_scale_targets(op)),
        "HAS_GAINS": int(op.node(FoldedQuantise) is not None),
    }


def _scale_targets(op: TiledGemm) -> list[int]:
    names = [tensor.name for tensor in quantise.outputs[1:]] if (quantise := op.node(Quantise)) else []
    return [index for index, target in enumerate(op.targets) if target.buffer.tensor in names]


class Scales:
    """Holds the scales of one GEMM's weights."""

    def __init__(self, context: Context, op: TiledGemm) -> None:
        self._op = op
        targets = ("targets", "u8", (max(len(_scale_targets(op)), 1), 2))
        fields = [("of_a", "u8", 2), ("of_b", "u8"), ("gains", "u8"), targets, ("inverse_output_scale", "f4")]
        self.struct = np.dtype(fields, align=True)
        self._of_b = None
        if op.dtype != BF16:
            padded = np.pad(weight_scales(context, op.linear), ((0, _SPARE_BLOCKS), (0, 0)))
            self._of_b = context.driver.upload(context.gpu, padded)
        folded, quantise = op.node(FoldedQuantise), op.node(Quantise)
        self._gains = context.upload(folded.weights[:1]) if folded else None
        self._inverse = inverse_scale(context, quantise) if quantise else 0.0

    def pack(self, operands: Operands) -> np.typing.NDArray[np.void]:
        op = self._op
        fields: dict[str, Any] = {"of_b": pointer(self._of_b), "gains": pointer(self._gains)}
        if op.dtype == FP8_BLOCK:
            names = [source.buffer.tensor for source in op.sources]
            fields["of_a"] = float_rows(operands.sources[names.index(op.linear.inputs[1].name)])
        if indices := _scale_targets(op):
            fields["targets"] = [float_rows(operands.targets[index]) for index in indices]
        return pack(self.struct, fields | {"inverse_output_scale": self._inverse})
