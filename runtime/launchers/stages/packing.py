"""Lays a GEMM's weights out for our kernels, so that each k-block is one stretch of memory."""

from collections.abc import Callable
from typing import NamedTuple

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix, Memory
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.geometry import Span
from ctaflow.sim.operations import TiledGemm

_FETCHED_BYTES = 2**27
"""At a time, so that a layer that fills most of a GPU is never held twice."""


class GemmWeights(NamedTuple):
    """A GEMM's own slice of a layer. If gated, the gate's rows come first and then the up's."""

    blocks: Matrix
    """Made by `pack_weights`."""
    bias: Memory | None = None
    """`op.n` float32 values."""


def pack_weights(driver: Driver, gpu: int, op: TiledGemm, fetch: Callable[[Span], Matrix]) -> Matrix:
    """Cuts the weights into k-blocks, and stacks those. Zeros fill each to whole tiles.

    `fetch` puts some of the `op.k` columns of all `op.n` rows on the GPU.
    """
    depth, stream = op.tile.k, home_stream(driver, gpu)
    block_rows = op.n + -op.columns.size % op.tile_shape[1]
    rows = int(ceil_div(op.k, depth)) * block_rows
    blocks = Matrix.over(driver.allocate(gpu, rows * depth * BF16_BYTES), rows, depth)
    driver.fill(blocks.memory)
    fetched_columns = max(_FETCHED_BYTES // (op.n * depth * BF16_BYTES), 1) * depth
    for first in range(0, op.k, fetched_columns):
        part = fetch(Span(first, min(first + fetched_columns, op.k)))
        for left in range(0, part.columns, depth):
            columns, top = Span(left, min(left + depth, part.columns)), (first + left) // depth * block_rows
            block = blocks.cut(Span(top, top + op.n), Span(0, columns.size))
            driver.copy(stream, block, part.cut(columns=columns))()
        driver.wait(stream)
    return blocks
