"""Launches cuBLASLt's FP8 GEMM, with a scale for each block or for each row of the weights."""

import functools
import weakref
from typing import Any

import numpy as np

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.cuda.small_kernels import transpose
from ctaflow.runtime.launchers.buffers import LT_ROWS
from ctaflow.runtime.launchers.cublas import ALPHA, BETA, CUDA_R_16BF, Cublas
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.quantising import TransposedScales, transposed, weight_scales
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.graph.linear import Linear
from ctaflow.sim.ops.cublas import CublasGemm

_CUDA_R_32F, _CUDA_R_8F_E4M3, _COMPUTE_32F, _OP_T = 0, 28, 68, 1
_SCALES_IN_16_BYTES = 4


def load_fp8_gemm(context: Context, op: CublasGemm) -> Bind:
    driver, gpu, weights = context.driver, context.gpu, context.matrix(op)
    scales, in_blocks = weight_scales(context, op.anchor(Linear)), len(op.sources) > 1
    if in_blocks:
        scales = np.pad(scales, ((0, 0), (0, -scales.shape[1] % _SCALES_IN_16_BYTES)))
    of_weights = driver.upload(gpu, scales)
    most_rows = op.share.rows(context.plan.workload.rows).size + len(context.plan.devices) + LT_ROWS

    def bind(call: Call) -> list[Enqueue]:
        (source, *own_scales), (target,) = context.views(op, call)
        scratch, stream, launches = context.library(_Scratch), call.stream, []
        if own_scales:
            of_source, written = transposed(context.buffers, *own_scales), context.library(TransposedScales)
            if not any(
                written.is_written_by(name, own_scales[0], call.tokens)
                for name in context.plan.after[op.name]
            ):
                launches.append(transpose(driver, stream, of_source, *own_scales))
        addresses = of_weights.address, (of_source if own_scales else scratch.ones(gpu, most_rows)).address
        # cuBLASLt needs the rows padded to a multiple of LT_ROWS. The padding may go into a buffer's spare
        # rows, but would overwrite another chunk's, so such a call writes to scratch memory first.
        rows = source.rows + -source.rows % LT_ROWS
        has_room = rows == source.rows or call.rows.stop == op.targets[0].buffer.rows.rows(call.tokens).stop
        result = target if has_room else scratch.matrix(stream, most_rows, target.columns)
        operands = weights, source._replace(rows=rows), result._replace(rows=rows)
        workspace = context.library(Cublas).workspace(stream)
        launches.append(_gemm(driver, stream, operands, addresses, workspace, in_blocks=in_blocks))
        if not has_room:
            launches.append(driver.copy(stream, target, result._replace(rows=target.rows)))
        return launches

    return bind


class _Scratch:
    """Caches the scratch matrices and the vectors of ones that one plan's FP8 GEMMs share."""

    def __init__(self, driver: Driver) -> None:
        def matrix(stream: Stream, rows: int, columns: int) -> Matrix:
            return Matrix.over(driver.allocate(stream.gpu, rows * columns * BF16_BYTES), rows, columns)

        def ones(gpu: int, rows: int) -> Memory:
            """With a scale for each row of the weights, cuBLASLt wants one for each token too."""
            return driver.upload(gpu, np.ones(rows, np.float32))

        self.matrix, self.ones = functools.cache(matrix), functools.cache(ones)


def _gemm(
    driver: Driver,
    stream: Stream,
    operands: tuple[Matrix, Matrix, Matrix],
    scales: tuple[int, int],
    workspace: Memory,
    *,
    in_blocks: bool,
) -> Enqueue:
    """`target = source @ weights.T`, asked for as the transposed product, since cuBLASLt is column-major."""
    library = driver.library("cublasLt")
    modes = ("BLK128x128_32F", "VEC128_32F") if in_blocks else ("OUTER_VEC_32F",) * 2
    # Without block scales, the tensor cores keep the whole sum, as in serving engines and our own kernel.
    attributes: dict[str, np.generic] = {"TRANSA": np.int32(_OP_T), "FAST_ACCUM": np.int8(not in_blocks)}
    for side, mode, address in zip("AB", modes, scales, strict=True):
        attributes[f"{side}_SCALE_MODE"] = np.int32(library.MatmulMatrixScale[mode])
        attributes[f"{side}_SCALE_POINTER"] = np.uint64(address)
    description = _call(library, "matmul_desc_create", _COMPUTE_32F, _CUDA_R_32F)
    for name, value in attributes.items():
        key, array = library.MatmulDescAttribute[name], np.asarray(value)
        _call(library, "matmul_desc_set_attribute", description, key, array.ctypes.data, array.nbytes)
    types = _CUDA_R_8F_E4M3, _CUDA_R_8F_E4M3, CUDA_R_16BF
    a, b, d = (
        (
            matrix.address,
            _call(library, "matrix_layout_create", kind, matrix.columns, matrix.rows, matrix.pitch),
        )
        for matrix, kind in zip(operands, types, strict=True)
    )
    product = (ALPHA.ctypes.data, *a, *b, BETA.ctypes.data, *d, *d)
    # With no algorithm given, cuBLASLt takes its heuristic's first choice.
    arguments = (description, *product, 0, workspace.address, workspace.size, stream.handle)
    launch = driver.bind(stream.gpu, _call, library, "matmul", _handle(driver, stream.gpu), *arguments)
    weakref.finalize(launch, library.matmul_desc_destroy, description).atexit = False
    for _, layout in (a, b, d):
        weakref.finalize(launch, library.matrix_layout_destroy, layout).atexit = False
    return launch


@functools.cache
def _handle(driver: Driver, gpu: int) -> int:
    with driver.on(gpu):
        return int(_call(driver.library("cublasLt"), "create"))


def _call(library: Any, name: str, *arguments: int) -> Any:
    try:
        return getattr(library, name)(*arguments)
    except library.cuBLASLtError as error:
        raise HardwareError(f"cuBLASLt's {name} failed: {error}") from error
