"""Launches cuBLAS's BF16 GEMM through nvmath-python, as CuPy refuses to call cuBLAS in a graph capture."""

import functools
from typing import Any

import numpy as np

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.ops.cublas import CublasGemm

_WORKSPACE_BYTES = 32 * 2**20
"""The workspace that cuBLAS's manual recommends for Hopper and Blackwell."""
CUDA_R_16BF = 14
ALPHA, BETA = np.ones(1, np.float32), np.zeros(1, np.float32)


def load_gemm(context: Context, op: CublasGemm) -> Bind:
    weights = context.matrix(op)

    def bind(call: Call) -> list[Enqueue]:
        (source,), (target,) = context.views(op, call)
        return [context.library(Cublas).gemm(call.stream, source, weights, target)]

    return bind


class Cublas:
    """Prepares one plan's cuBLAS calls. It owns a workspace for each stream, so a call never allocates.

    A graph keeps the workspace's address and may be replayed on any stream. So work that can overlap needs
    an instance each, even if it was captured on the same streams.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._workspaces: dict[Stream, Memory] = {}

    def workspace(self, stream: Stream) -> Memory:
        if stream not in self._workspaces:
            self._workspaces[stream] = self._driver.allocate(stream.gpu, _WORKSPACE_BYTES)
        return self._workspaces[stream]

    def gemm(self, stream: Stream, source: Matrix, weights: Matrix, target: Matrix) -> Enqueue:
        """`target = source @ weights.T`. The launch keeps its workspace alive.

        It accumulates in FP32, but cuBLAS's default math mode may add the parts of a split K in BF16.
        """
        library = self._driver.library("cublas")
        # cuBLAS is column-major, so it is asked for the transposed product.
        arguments = (
            *(library.Operation.T, library.Operation.N, weights.rows, source.rows, source.columns),
            *(ALPHA.ctypes.data, *_operand(weights), *_operand(source)),
            *(BETA.ctypes.data, *_operand(target)),
            *(library.ComputeType.COMPUTE_32F, library.GemmAlgo.DEFAULT),
        )
        handle, workspace = _handle(self._driver, stream), self.workspace(stream)
        with self._driver.on(stream.gpu):
            handle.use(workspace)  # Setting it now keeps that call out of any graph capture.
        return self._driver.bind(stream.gpu, handle.gemm, workspace, arguments)


def version(library: Any) -> str:
    return ".".join(str(_call(library, "get_property", part)) for part in range(3))


class _Handle:
    """cuBLAS's handle for one stream. It is slow to make, so every case on that stream shares it.

    The SM count target stays unset even on a partition: setting it makes cuBLAS up to twice as slow.
    """

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._library = driver.library("cublas")
        self._workspace_address: int | None = None
        with driver.on(stream.gpu):
            self._pointer = _call(self._library, "create")
            _call(self._library, "set_stream", self._pointer, stream.handle)

    def use(self, workspace: Memory) -> None:
        if workspace.address != self._workspace_address:  # A needless call would slow eager baselines.
            self._workspace_address = None  # If Ctrl-C interrupts the call, the next one sets it again.
            _call(self._library, "set_workspace", self._pointer, workspace.address, workspace.size)
            self._workspace_address = workspace.address

    def gemm(self, workspace: Memory, arguments: tuple[int, ...]) -> None:
        self.use(workspace)
        _call(self._library, "gemm_ex", self._pointer, *arguments)


@functools.cache
def _handle(driver: Driver, stream: Stream) -> _Handle:
    return _Handle(driver, stream)


def _operand(matrix: Matrix) -> tuple[int, int, int]:
    return matrix.address, CUDA_R_16BF, matrix.pitch


def _call(library: Any, name: str, *arguments: int) -> Any:
    try:
        return getattr(library, name)(*arguments)
    except (library.cuBLASError, RuntimeError) as error:  # RuntimeError means that there is no driver.
        cause = ". The GPU is out of memory" if "ALLOC_FAILED" in str(error) else ""
        raise HardwareError(f"cuBLAS's {name} failed: {error}{cause}") from error
