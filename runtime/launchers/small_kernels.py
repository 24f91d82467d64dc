"""Launches of the memory-bound kernels of `kernels/elementwise/`, whose argument order they follow."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.build import Source, architecture, build
from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Kernel, Matrix, Memory, Stream
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.geometry import Share
from ctaflow.sim.graph.workload import Activation, NormKind
from ctaflow.sim.operations import CollectiveKind

FILES = ("pointwise.cu", "norm.cu", "collective.cu", "harness.cu")

_MAX_RANKS = 80
"""More than the partitions that any GPU can be split into."""
_EVERYONE, _ROOT, _OWNER = range(3)
_SOURCES_AND_TARGETS: dict[CollectiveKind, tuple[int, int]] = {
    "all_reduce": (_EVERYONE, _EVERYONE),
    "all_gather": (_OWNER, _EVERYONE),
    "reduce_scatter": (_EVERYONE, _OWNER),
    "broadcast": (_ROOT, _EVERYONE),
    "reduce": (_EVERYONE, _ROOT),
}
_VECTOR = 8
_THREADS = 256
_UNROLL = 2
"""Vectors for each thread of `pointwise` and `combine`."""


@functools.cache
def load(driver: Driver, gpu: int, file: str, entry: str) -> Kernel:
    binary = build(Source(file, architecture(driver.gpus()[gpu].capability)))
    return driver.kernel(gpu, binary.cubin, entry)


def pointwise(
    driver: Driver,
    stream: Stream,
    target: Matrix,
    source: Matrix,
    *,
    activation: Activation = "none",
    bias: Memory | None = None,
    addend: Matrix | None = None,
) -> Enqueue:
    """`activation(source + bias) + addend`. The bias is FP32, with a value for each column of the source."""
    kernel = load(driver, stream.gpu, "pointwise.cu", f"pointwise_{activation}")
    columns = target.columns // _VECTOR
    views = (_rows(target), _rows(source), _rows(addend), _pointer(bias))
    arguments = (*views, np.uint32(target.rows), np.uint32(columns))
    return driver.launch(stream, kernel, _blocks(target.rows * columns), _THREADS, arguments)


def norm(
    driver: Driver,
    stream: Stream,
    target: Matrix,
    source: Matrix,
    *,
    kind: NormKind,
    scale: Memory,
    shift: Memory | None,
    epsilon: float,
) -> Enqueue:
    """The scale and the shift are FP32."""
    kernel = load(driver, stream.gpu, "norm.cu", "norm_rows")
    columns = target.columns // _VECTOR
    warps = min(int(ceil_div(columns, 4 * 32)), 32)  # Four vectors a thread, all in flight at once.
    views = (_rows(target), _rows(source), _pointer(scale), _pointer(shift))
    arguments = (*views, np.uint32(columns), np.uint32(kind == "layer"), np.float32(epsilon))
    return driver.launch(stream, kernel, target.rows, 32 * warps, arguments)


def collective(driver: Driver, stream: Stream, kind: CollectiveKind, ranks: Sequence[Matrix]) -> Enqueue:
    """In place, on dense matrices of one shape that all lie where the stream's GPU reaches them."""
    kernel = load(driver, stream.gpu, "collective.cu", "combine")
    addresses = np.zeros(_MAX_RANKS, np.uint64)
    addresses[: len(ranks)] = [rank.address for rank in ranks]
    rows, columns = ranks[0].rows, ranks[0].columns // _VECTOR
    share = Share(0, len(ranks)).rows(rows).size * columns
    roles = [np.uint32(value) for value in (len(ranks), *_SOURCES_AND_TARGETS[kind])]
    arguments: list[Argument] = [addresses, *roles, np.uint64(share), np.uint64(rows * columns)]
    return driver.launch(stream, kernel, len(ranks) * _blocks(share), _THREADS, arguments)


def fill_normal(
    driver: Driver, stream: Stream, target: Matrix, corner: tuple[int, int], seed: int, deviation: float
) -> Enqueue:
    """Fills the target with the part of one endless random tensor that starts at `corner`."""
    kernel = load(driver, stream.gpu, "harness.cu", "fill_normal")
    place = [np.uint32(value) for value in (target.columns // _VECTOR, corner[0], corner[1] // _VECTOR)]
    arguments: list[Argument] = [_rows(target), *place, np.uint64(seed), np.float32(deviation)]
    return driver.launch(stream, kernel, target.rows, _THREADS, arguments)


def spoiler(driver: Driver, stream: Stream, flag_address: int) -> Callable[[Matrix], None]:
    """What fills a dense matrix with NaN if the 32-bit flag is set when the stream gets there."""
    kernel = load(driver, stream.gpu, "harness.cu", "spoil_if")
    address, count = np.zeros((2, 1), np.uint64)
    launch = driver.launch(stream, kernel, 1, _THREADS, (np.uint64(flag_address), address, count))

    def spoil(target: Matrix) -> None:
        address[0], count[0] = target.address, target.rows * target.columns // _VECTOR
        launch()

    return spoil


def _blocks(vectors: int) -> int:
    return int(ceil_div(vectors, _THREADS * _UNROLL))


def _rows(matrix: Matrix | None) -> NDArray[np.uint64]:
    return np.array((matrix.address, matrix.pitch // _VECTOR) if matrix else (0, 0), np.uint64)


def _pointer(memory: Memory | None) -> np.uint64:
    return np.uint64(memory.address if memory else 0)
