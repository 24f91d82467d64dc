"""Loads the kernels of `kernels/elementwise`, and launches those that surround a run."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.build import Source, architecture, build
from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Kernel, Matrix, Memory, Stream

VECTOR = 8
THREADS = 256
MAX_RANKS = 80


@functools.cache
def load_kernel(driver: Driver, gpu: int, file: str, entry: str) -> Kernel:
    binary = build(Source(file, architecture(driver.gpus()[gpu].capability)))
    return driver.kernel(gpu, binary.cubin, entry)


def fill_normal(
    driver: Driver, stream: Stream, target: Matrix, corner: tuple[int, int], seed: int, deviation: float
) -> Enqueue:
    """Fills the target with the part of one endless random tensor that starts at `corner`."""
    kernel = load_kernel(driver, stream.gpu, "harness.cu", "fill_normal")
    place = [np.uint32(value) for value in (target.columns // VECTOR, corner[0], corner[1] // VECTOR)]
    arguments: list[Argument] = [rows_argument(target), *place, np.uint64(seed), np.float32(deviation)]
    return driver.launch(stream, kernel, target.rows, THREADS, arguments)


def scale_columns(driver: Driver, stream: Stream, weights: Matrix, scales_address: int) -> Enqueue:
    """In place. The scales are FP32."""
    kernel = load_kernel(driver, stream.gpu, "norm.cu", "scale_columns")
    arguments = rows_argument(weights), np.uint64(scales_address), np.uint32(weights.columns // VECTOR)
    return driver.launch(stream, kernel, weights.rows, THREADS, arguments)


def spoiler(driver: Driver, stream: Stream, flag_address: int) -> Callable[[Matrix], None]:
    """What fills a dense matrix with NaN if the 32-bit flag is set when the stream gets there."""
    kernel = load_kernel(driver, stream.gpu, "harness.cu", "spoil_if")
    address, count = np.zeros((2, 1), np.uint64)
    launch = driver.launch(stream, kernel, 1, THREADS, (np.uint64(flag_address), address, count))

    def spoil(target: Matrix) -> None:
        address[0], count[0] = target.address, target.rows * target.columns // VECTOR
        launch()

    return spoil


def rows_argument(matrix: Matrix | None) -> NDArray[np.uint64]:
    """The struct `Rows`."""
    return np.array((matrix.address, matrix.pitch // VECTOR) if matrix else (0, 0), np.uint64)


def pointer(memory: Memory | None) -> np.uint64:
    return np.uint64(memory.address if memory else 0)
