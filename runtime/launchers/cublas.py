"""cuBLAS's BF16 GEMM, called directly: CuPy refuses its own cuBLAS calls while a graph is captured."""

import functools
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.sim.errors import HardwareError

_WORKSPACE_BYTES = 32 * 2**20
"""What cuBLAS's manual recommends for Hopper and Blackwell."""
_AS_IS, _TRANSPOSED = 0, 1
_CUDA_R_16BF, _COMPUTE_32F, _DEFAULT_ALGORITHM = 14, 68, -1
_ALLOC_FAILED = 3
_ONE, _ZERO = c_float(1), c_float(0)


class Cublas:
    """GEMMs with workspaces of their own, one for each stream, so that a call never allocates.

    A graph keeps the workspace's address and may be replayed on any stream. So work that can overlap needs
    an instance each, even if it was captured on the same streams.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._workspaces: dict[Stream, Memory] = {}

    def gemm(self, stream: Stream, source: Matrix, weights: Matrix, target: Matrix) -> Enqueue:
        """`target = source @ weights.T`. The launch keeps its workspace alive.

        Sums are FP32, but cuBLAS's default math mode may add the parts of a split K in BF16.
        """
        if stream not in self._workspaces:
            self._workspaces[stream] = self._driver.allocate(stream.gpu, _WORKSPACE_BYTES)
        # cuBLAS is column-major, so it is asked for the transposed product.
        arguments = (
            *(_TRANSPOSED, _AS_IS, weights.rows, source.rows, source.columns),
            *(byref(_ONE), *_operand(weights), *_operand(source), byref(_ZERO), *_operand(target)),
            *(_COMPUTE_32F, _DEFAULT_ALGORITHM),
        )
        handle, workspace = _handle(self._driver, stream), self._workspaces[stream]
        with self._driver.on(stream.gpu):
            handle.use(workspace)  # Now, so that a capture that follows holds nothing but the GEMMs.
        return self._driver.bind(stream.gpu, handle.gemm, workspace, arguments)


def version(library: Any) -> str:
    parts = [c_int(), c_int(), c_int()]
    for which, part in enumerate(parts):
        _check("cublasGetProperty", library.cublasGetProperty(which, byref(part)))
    return ".".join(str(part.value) for part in parts)


class _Handle:
    """cuBLAS's handle for one stream. It is slow to make, so every case on that stream shares it.

    The SM count target stays unset even on a partition: setting it makes cuBLAS up to twice as slow.
    """

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._library, self._pointer = driver.library("cublas"), c_void_p()
        self._workspace_address: int | None = None
        with driver.on(stream.gpu):
            _check("cublasCreate", self._library.cublasCreate_v2(byref(self._pointer)))
            _check(
                "cublasSetStream", self._library.cublasSetStream_v2(self._pointer, c_void_p(stream.handle))
            )

    def use(self, workspace: Memory) -> None:
        if workspace.address != self._workspace_address:  # A needless call would slow eager baselines.
            self._workspace_address = None  # It stays unknown if Ctrl-C comes next.
            space = c_void_p(workspace.address), c_size_t(workspace.size)
            _check("cublasSetWorkspace", self._library.cublasSetWorkspace_v2(self._pointer, *space))
            self._workspace_address = workspace.address

    def gemm(self, workspace: Memory, arguments: tuple[object, ...]) -> None:
        self.use(workspace)
        _check("cublasGemmEx", self._library.cublasGemmEx(self._pointer, *arguments))


@functools.cache
def _handle(driver: Driver, stream: Stream) -> _Handle:
    return _Handle(driver, stream)


def _operand(matrix: Matrix) -> tuple[c_void_p, int, int]:
    return c_void_p(matrix.address), _CUDA_R_16BF, matrix.pitch


def _check(name: str, status: int) -> None:
    if status:
        cause = ": the GPU is out of memory" if status == _ALLOC_FAILED else ""
        raise HardwareError(f"{name} failed with status {status}{cause}")
