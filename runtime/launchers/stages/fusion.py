"""Sets up `epilogue_fusion.cuh`, which fuses a decoder's norms, RoPE and residuals into a GEMM."""

from typing import Any

import numpy as np

from ctaflow.runtime.cuda.small_kernels import float_rows, pointer
from ctaflow.runtime.launchers.launcher import Context
from ctaflow.runtime.launchers.rotary import magnitude, turned_pairs, upload_frequencies
from ctaflow.runtime.launchers.stages.kernel import Operands
from ctaflow.runtime.launchers.stages.structs import TENSOR_MAP, aligned_struct, pack
from ctaflow.sim.graph.attention import Rotary
from ctaflow.sim.graph.elementwise import Add
from ctaflow.sim.graph.folding import FoldedNorm, SquareSums
from ctaflow.sim.ops.gemm import TiledGemm
from ctaflow.sim.ops.regions import Region

_RESIDUAL_BOX_COLUMNS = 64


def _holds_squares(op: TiledGemm, target: Region) -> bool:
    squares = op.node(SquareSums)
    return squares is not None and target.buffer.tensor == squares.outputs[0].name


def fusion_settings(op: TiledGemm) -> dict[str, int]:
    norm, rotary = op.node(FoldedNorm), op.node(Rotary)
    return {
        "INPUT_SQUARES": norm.inputs[1].width if norm else 0,
        "SQUARE_TARGETS": sum(_holds_squares(op, target) for target in op.targets),
        "HAS_RESIDUAL": int(op.node(Add) is not None),
        "HAS_ROTARY": int(rotary is not None),
        "HAS_HEAD_NORM": int(rotary is not None and rotary.heads.head_norm),
        "HEAD_DIM": rotary.heads.head_dim if rotary else 64,
        "TURNED_PAIRS": turned_pairs(rotary) if rotary else 0,
    }


class Fusion:
    """Holds the small weights of one GEMM's epilogue, and packs the struct `Fusion`."""

    def __init__(self, context: Context, op: TiledGemm) -> None:
        self._driver, self._op = context.driver, op
        self.struct = aligned_struct(
            ("map_residual", TENSOR_MAP),
            *((name, "u8") for name in ("input_squares", "head_scales", "frequencies", "step_rows")),
            ("squares", "u8", (max(fusion_settings(op)["SQUARE_TARGETS"], 1), 2)),
            *((name, "i4") for name in ("rows", "kv_columns")),
            *((name, "f4") for name in ("one_over_k", "norm_epsilon", "head_epsilon", "magnitude")),
        )
        self._fixed: dict[str, Any] = {}
        if folded := op.node(FoldedNorm):
            self._fixed |= {"one_over_k": 1 / op.k, "norm_epsilon": context.parameters.epsilon(folded.norm)}
        if rotary := op.node(Rotary):
            self._scales = context.upload(rotary.weights)
            self._frequencies = upload_frequencies(context, op)
            self._fixed |= {
                "head_scales": pointer(self._scales),
                "frequencies": pointer(self._frequencies),
                "step_rows": context.step_table.rows,
                "kv_columns": rotary.outputs[0].width,
                "head_epsilon": rotary.epsilon,
                "magnitude": magnitude(rotary),
            }

    def pack(self, operands: Operands) -> np.typing.NDArray[np.void]:
        op, fields = self._op, self._fixed | {"rows": operands.sources[0].rows}
        if op.node(FoldedNorm):
            fields["input_squares"] = operands.sources[1].address
        if op.node(Add):
            fields["map_residual"] = self._driver.tensor_map(
                operands.sources[-1], (op.tile.m, _RESIDUAL_BOX_COLUMNS)
            )
        targets = zip(op.targets, operands.targets, strict=True)
        if squares := [float_rows(matrix) for region, matrix in targets if _holds_squares(op, region)]:
            fields["squares"] = squares
        return pack(self.struct, fields)
