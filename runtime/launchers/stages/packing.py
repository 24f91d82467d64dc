"""Lays a GEMM's weights out for our kernels, so that each k-block is one stretch of memory."""

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.cuda.small_kernels import scale_columns
from ctaflow.runtime.launchers.launcher import Context
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.folding import FoldedNorm
from ctaflow.sim.graph.tensors import FP32
from ctaflow.sim.ops.gemm import TiledGemm

ROW_BYTES = 128
"""The bytes in one row of a k-block, whatever the dtype."""
_WIDEST_TILE = 256
"""Narrower tiles that divide this width are padded to it too, so that they all share one copy."""
_FETCHED_BYTES = 2**27
"""How many bytes of weights are repacked at a time, so that a huge layer is never on the GPU twice."""


def pack_weights(context: Context, op: TiledGemm) -> Matrix:
    """Cuts the weights into k-blocks, pads each with zeros to whole tiles, and stacks them.

    In a gated layer, the gate's rows come before the up projection's. In BF16, the weights of a folded norm
    are multiplied into the columns.
    """
    folded, width = op.node(FoldedNorm), op.tile_shape[1]
    block_rows = op.n + -op.columns.size % (width if _WIDEST_TILE % width else _WIDEST_TILE)
    key = op.device, op.linear.matrices, folded and folded.weights, block_rows
    return context.kept(key, lambda: _packed(context, op, block_rows))


def _packed(context: Context, op: TiledGemm, block_rows: int) -> Matrix:
    driver, gpu, depth = context.driver, context.gpu, op.tile.k
    stream = home_stream(driver, gpu)
    rows = op.k_blocks * block_rows
    blocks = Matrix.over(driver.allocate(gpu, rows * ROW_BYTES), rows, depth, ROW_BYTES // depth)
    driver.fill(blocks.memory)
    folded = op.node(FoldedNorm)
    scales = context.upload(folded.weights) if folded else None
    fetched_columns = max(_FETCHED_BYTES // (op.n * ROW_BYTES), 1) * depth
    for first in range(0, op.k, fetched_columns):
        part = context.parameters.matrix(
            gpu, op.linear.matrices, Span(first, min(first + fetched_columns, op.k))
        )
        if scales:
            scale_columns(driver, stream, part, scales.address + first * int(FP32.itemsize))()
        for left in range(0, part.columns, depth):
            columns, top = Span(left, min(left + depth, part.columns)), (first + left) // depth * block_rows
            block = blocks.cut(Span(top, top + op.n), Span(0, columns.size))
            driver.copy(stream, block, part.cut(columns=columns))()
        driver.wait(stream)
    return blocks
