"""Allocates GPU memory and pinned host memory, and copies between them."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver.gpus import OUT_OF_MEMORY
from ctaflow.runtime.cuda.driver.streams import StreamCalls
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.sim.errors import HardwareError


class MemoryCalls(StreamCalls):
    def allocate(self, gpu: int, size: int) -> Memory:
        """Allocates uninitialised memory on a GPU, which peers with access can reach too."""
        with self.on(gpu):
            status, address = self._cu.cuMemAlloc(max(size, 1))
            if status:
                self.reclaim()
                status, address = self._cu.cuMemAlloc(max(size, 1))
        if status.name == OUT_OF_MEMORY:
            raise out_of_memory(gpu, f"{size / 1e9:.2f} GB more", self.free_bytes(gpu))
        if status:
            raise HardwareError(f"CUDA's cuMemAlloc failed with {status.name}")
        memory = Memory(gpu, int(address), size)
        self._release_with(memory, gpu, "cuMemFree", memory.address)
        return memory

    def reclaim(self) -> None:
        """Gives back the memory of unreachable cases, and the blocks that CuPy has cached."""
        gc.collect()
        self.cupy.get_default_memory_pool().free_all_blocks()

    def allocate_host(self, size: int, *, through_gpu: int | None = None) -> Memory:
        """Allocates uninitialised pinned host memory, which the host and every GPU can reach.

        CUDA needs a context to pin memory, so this opens that of `through_gpu` or the home GPU.
        """
        through_gpu = self.home_gpu if through_gpu is None else through_gpu
        flags = self._cu.CU_MEMHOSTALLOC_PORTABLE | self._cu.CU_MEMHOSTALLOC_DEVICEMAP
        memory = Memory(None, int(self._call_on(through_gpu, "cuMemHostAlloc", max(size, 1), flags)), size)
        self._release_with(memory, through_gpu, "cuMemFreeHost", memory.address)
        return memory

    def free_bytes(self, gpu: int) -> int:
        return int(self._call_on(gpu, "cuMemGetInfo")[0])

    def host_view(self, memory: Memory, dtype: Any) -> NDArray[Any]:
        """Returns a NumPy view of pinned host memory, which keeps that memory alive."""
        raw: Any = (ctypes.c_char * memory.size).from_address(memory.address)
        raw.owner = memory
        return np.frombuffer(raw, dtype)

    def upload(self, gpu: int, array: NDArray[Any]) -> Memory:
        """Allocates GPU memory and copies the array into it, before returning."""
        memory = self.allocate(gpu, array.nbytes)
        self.write(memory, array)
        return memory

    def write(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        """Copies the array into the memory and waits for the copy. It doesn't wait for running kernels."""
        array, gpu = np.ascontiguousarray(array), self._gpu_of(memory)
        self._call_on(gpu, "cuMemcpy", memory.address + offset, array.ctypes.data, array.nbytes)
        self.wait(Stream(gpu, 0))

    def read(self, memory: Memory, dtype: Any) -> NDArray[Any]:
        """Returns a host copy of the memory as it is now, without waiting for running kernels."""
        array = np.empty(memory.size // np.dtype(dtype).itemsize, dtype)
        self._call_on(self._gpu_of(memory), "cuMemcpy", array.ctypes.data, memory.address, array.nbytes)
        return array

    @contextmanager
    def computing_on(self, gpu: int) -> Iterator[None]:
        """Makes the GPU current for arithmetic on CuPy arrays, and gives back their memory afterwards.

        `on` would not do: it pops its context, and CuPy would go on assuming that one is current.
        """
        with self.cupy.cuda.Device(gpu):
            try:
                yield
            finally:
                self.cupy.get_default_memory_pool().free_all_blocks()

    def as_doubles(self, matrix: Matrix, dtype: Any) -> Any:
        """Converts a dense BF16 or FP8 matrix to a float64 CuPy array. Call it inside `computing_on`."""
        cuda, memory, unsigned = self.cupy.cuda, matrix.memory, f"u{matrix.itemsize}"
        start = cuda.UnownedMemory(matrix.address, memory.size, memory, self._gpu_of(memory))
        bits = self.cupy.ndarray((matrix.rows, matrix.columns), unsigned, cuda.MemoryPointer(start, 0))
        with np.errstate(invalid="ignore"):
            values = np.arange(256**matrix.itemsize).astype(unsigned).view(dtype).astype(float)
        doubles = self.cupy.asarray(values)[bits]
        cuda.get_current_stream().synchronize()  # The caller may free the matrix next.
        return doubles

    def fill(self, memory: Memory, byte: int = 0) -> None:
        """Sets every byte of the memory before returning. Bytes of 0xFF make every BF16 value a NaN."""
        if memory.gpu is None:
            ctypes.memset(memory.address, byte, memory.size)
        else:
            self._call_on(memory.gpu, "cuMemsetD8", memory.address, byte, memory.size)
            self.wait(Stream(memory.gpu, 0))

    def clear(self, stream: Stream, memory: Memory) -> None:
        """Enqueues the zeroing of a GPU's memory."""
        self._call_on(stream.gpu, "cuMemsetD8Async", memory.address, 0, memory.size, stream.handle)

    def copy(self, stream: Stream, target: Matrix, source: Matrix) -> Enqueue:
        """Prepares a copy by a copy engine, between matrices on any GPU or in pinned host memory."""
        runtime, row_bytes = self.cupy.cuda.runtime, source.columns * source.itemsize
        how = runtime.memcpyDefault, stream.handle
        if source.pitch == target.pitch == source.columns:
            size = source.rows * row_bytes
            return self.bind(stream.gpu, runtime.memcpyAsync, target.address, source.address, size, *how)
        ends = (
            target.address,
            target.pitch * target.itemsize,
            source.address,
            source.pitch * source.itemsize,
        )
        return self.bind(stream.gpu, runtime.memcpy2DAsync, *ends, row_bytes, source.rows, *how)


def out_of_memory(gpu: int, needed: str, free_bytes: int) -> HardwareError:
    return HardwareError(
        f"GPU {gpu} is out of memory: the run needs {needed}, and {free_bytes / 1e9:.2f} GB are free. "
        "Use fewer tokens, narrower layers or more GPUs, or stop whatever else is using this one"
    )
