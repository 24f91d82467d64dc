"""The GPU work behind each kind of load, in batches that each check their own result."""

import functools
from typing import Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ctaflow.calibrate.node.machine import GEMM_SHAPE
from ctaflow.runtime.cuda.build import Source, architecture, build
from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Event, GpuInfo, Matrix, Memory, Stream
from ctaflow.runtime.launchers.cublas import Cublas

_VECTOR_BYTES = 16
_THREADS = 512
_PERIODS = (257, 263)
"""The GEMM's two operands repeat after this many rows, which makes the host's reference cheap.

The periods are primes, so that they line up with no tile size.
"""


class Exercise(Protocol):
    work: float
    """The work in one batch: TFLOP for compute, and otherwise GB."""

    def enqueue(self, batch: int, done: Event) -> None:
        """Queues a batch and its check, and records `done` behind them. Two batches may be in flight."""

    @property
    def checker(self) -> "Checker": ...


class Checker:
    """A stream that runs the kernels of `patterns.cu`, and its count of wrong words."""

    def __init__(self, driver: Driver, gpu: GpuInfo, stream: Stream, blocks: int) -> None:
        self.driver, self.stream, self.blocks = driver, stream, blocks
        cubin = build(Source("patterns.cu", architecture(gpu.capability))).cubin
        names = ("write_pattern", "check_pattern", "check_equal")
        self._kernels = {name: driver.kernel(stream.gpu, cubin, name) for name in names}
        self._wrong = driver.upload(stream.gpu, np.zeros(1, np.uint64))

    def write_pattern(self, memory: Memory, batch: int) -> None:
        self._launch("write_pattern", *_extent(memory), np.uint32(batch))

    def check_pattern(self, memory: Memory, batch: int) -> None:
        self._launch("check_pattern", *_extent(memory), np.uint32(batch), np.uint64(self._wrong.address))

    def check_equal(self, found: Memory, expected: Memory) -> None:
        self._launch(
            "check_equal", np.uint64(found.address), *_extent(expected), np.uint64(self._wrong.address)
        )

    def count_wrong(self, words: int) -> None:
        """Adds words that the host found wrong. The stream must be idle."""
        self.driver.write(self._wrong, np.array([self.wrong_words() + words], np.uint64))

    def wrong_words(self) -> int:
        return int(self.driver.read(self._wrong, np.uint64)[0])

    def _launch(self, name: str, *arguments: Argument) -> None:
        self.driver.launch(self.stream, self._kernels[name], self.blocks, _THREADS, arguments)()


class Stores:
    """One GPU's SMs write patterns to buffers in turn, as a producer does, and the receiver checks them."""

    def __init__(self, writer: Checker, checker: Checker, buffers: list[Memory], work: float) -> None:
        self.writer, self.checker, self.buffers, self.work = writer, checker, buffers, work
        self._written = writer.driver.event(writer.stream.gpu)

    def enqueue(self, batch: int, done: Event) -> None:
        driver, buffer = self.writer.driver, self.buffers[batch % len(self.buffers)]
        self.writer.write_pattern(buffer, batch)
        driver.record(self.writer.stream, self._written)
        driver.wait_event(self.checker.stream, self._written)
        self.checker.check_pattern(buffer, batch)
        driver.record(self.checker.stream, done)


class Products:
    """Repeats one cuBLAS GEMM. The host checks the first product, and every later one must equal it."""

    def __init__(self, checker: Checker) -> None:
        self.checker, driver, stream = checker, checker.driver, checker.stream
        rows, columns, depth = GEMM_SHAPE
        self.work = 2 * rows * columns * depth / 1e12
        source, weights = (
            Matrix.over(driver.upload(stream.gpu, np.resize(period, (size, depth))), size, depth)
            for period, size in zip(_periods(), (rows, columns), strict=True)
        )
        self._operands = source, weights  # Launches hold only their addresses.
        self._first, self._latest = (
            driver.allocate(stream.gpu, rows * columns * BF16_BYTES) for _ in range(2)
        )
        cublas = Cublas(driver)
        first, self._multiply = (
            cublas.gemm(stream, source, weights, Matrix.over(product, rows, columns))
            for product in (self._first, self._latest)
        )
        driver.fill(self._first, 0xFF)
        first()
        driver.wait(stream)
        checker.count_wrong(wrong_values(driver.read(self._first, ml_dtypes.bfloat16).reshape(rows, columns)))

    def enqueue(self, batch: int, done: Event) -> None:
        self._multiply()
        self.checker.check_equal(self._latest, self._first)
        self.checker.driver.record(self.checker.stream, done)


def wrong_values(product: NDArray[np.generic]) -> int:
    """Counts the values of the GEMM's product that are further from the exact ones than rounding explains."""
    left, right = (period.astype(np.float64) for period in _periods())
    exact = (left @ right.T)[:, np.arange(product.shape[1]) % len(right)].astype(np.float32)
    allowed = np.abs(exact) / 128 + exact.std() / 1000  # A step of BF16, and the error of an FP32 sum.
    blocks = (product[top : top + len(left)].astype(np.float32) for top in range(0, len(product), len(left)))
    return sum(int((~(np.abs(b - exact[: len(b)]) <= allowed[: len(b)])).sum()) for b in blocks)


@functools.cache
def _periods() -> list[NDArray[np.generic]]:
    """Returns the repeating rows of each operand.

    Power, and so the clock, depends on the data. The values are normally distributed, as they were when the
    presets were measured.
    """
    random = np.random.default_rng(0)
    return [
        random.standard_normal((rows, GEMM_SHAPE[2]), np.float32).astype(ml_dtypes.bfloat16)
        for rows in _PERIODS
    ]


def _extent(memory: Memory) -> tuple[Argument, Argument]:
    return np.uint64(memory.address), np.uint64(memory.size // _VECTOR_BYTES)
