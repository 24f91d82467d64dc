"""Loads compiled kernels, and packs their arguments and launches."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver.gpus import GpuCalls
from ctaflow.runtime.cuda.handles import Enqueue, LoadedKernel, Matrix, Memory, Stream

Argument = np.generic | NDArray[Any]
"""A kernel's argument, passed by value: a NumPy scalar, or an array that holds a struct's bytes."""

_TENSOR_MAP_BYTES, _KEPT_TENSOR_MAPS = 128, 2**14
_NO_MEMORY = Memory(None, 0, 0)
_TMA_TYPES = {1: "UINT8", 2: "BFLOAT16"}
_SMALL_TENSOR_BYTES = 128 * 1024
_LAST_CUDA_WITH_SMALL_TENSOR_FAULT = 13010


class KernelCalls(GpuCalls):
    @functools.cache  # noqa: B019 (the driver and its modules last as long as the process)
    def kernel(
        self, gpu: int, cubin: bytes, name: str, shared_bytes: int = 0, cluster: int = 1
    ) -> LoadedKernel:
        """Loads a kernel now, as a lazy load at its first launch could block behind a spinning one.

        It runs in clusters of `cluster` CTAs, unless it declares its own with `__cluster_dims__`.
        """

        def key(attribute: str) -> Any:
            return getattr(self._cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")

        with self.on(gpu):
            function = self.call("cuModuleGetFunction", self._module(gpu, cubin, cluster), name.encode())
            self.call("cuFuncLoad", function)
            if shared_bytes:
                self.call("cuFuncSetAttribute", function, key("MAX_DYNAMIC_SHARED_SIZE_BYTES"), shared_bytes)
            if cluster > 1 and not self.call("cuFuncGetAttribute", key("REQUIRED_CLUSTER_WIDTH"), function):
                for side, size in (("WIDTH", cluster), ("HEIGHT", 1), ("DEPTH", 1)):
                    self.call("cuFuncSetAttribute", function, key(f"REQUIRED_CLUSTER_{side}"), size)
        return LoadedKernel(gpu, int(function), shared_bytes)

    @functools.cache  # noqa: B019
    def _module(self, gpu: int, cubin: bytes, _cluster: int) -> Any:
        """Loads a module once for each cluster size, because that size is an attribute of its kernels."""
        return self._call_on(gpu, "cuModuleLoadData", cubin)

    def launch(
        self,
        stream: Stream,
        kernel: LoadedKernel,
        blocks: int,
        threads: int,
        arguments: Sequence[Argument],
        *,
        overlaps: bool = False,
    ) -> Enqueue:
        """Prepares a launch. Each call reads the arrays among its arguments again, so they can be edited.

        With `overlaps` it is a programmatic dependent launch, which may start before the previous one ends.
        """
        values = [np.asarray(argument, order="C") for argument in arguments]
        pointers = np.array([value.ctypes.data for value in values], np.uintp)
        call: tuple[Any, ...]
        if overlaps:
            config = self._overlapping(stream, kernel, blocks, threads)
            call = (self.call, "cuLaunchKernelEx", config, self._cu.CUfunction(kernel.handle))
        else:
            shape = (blocks, 1, 1, threads, 1, 1, kernel.shared_bytes)
            call = (self.cupy.cuda.driver.launchKernel, kernel.handle, *shape, stream.handle)
        enqueue: Any = self.bind(stream.gpu, *call, pointers.ctypes.data, 0)
        enqueue.arguments = values, pointers  # The launch holds only these arrays' addresses.
        return enqueue  # type: ignore[no-any-return]

    def _overlapping(self, stream: Stream, kernel: LoadedKernel, blocks: int, threads: int) -> Any:
        attribute, config = self._cu.CUlaunchAttribute(), self._cu.CUlaunchConfig()
        attribute.id = self._cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, stream.handle
        config.attrs, config.numAttrs = [attribute], 1
        return config

    def tensor_map(self, matrix: Matrix, box: tuple[int, int], swizzle_bytes: int = 128) -> NDArray[Any]:
        """Returns a TMA descriptor for boxes of (rows, columns).

        Past the matrix's edge, loads give zeros and stores are dropped.
        """
        unowned = matrix._replace(memory=_NO_MEMORY)  # The cache must not keep the matrix's memory alive.
        return self._encode(self._gpu_of(matrix.memory), unowned, box, swizzle_bytes)

    @functools.lru_cache(_KEPT_TENSOR_MAPS)  # noqa: B019
    def _encode(self, gpu: int, matrix: Matrix, box: tuple[int, int], swizzle_bytes: int) -> NDArray[Any]:
        cu = self._cu
        swizzle = f"CU_TENSOR_MAP_SWIZZLE_{swizzle_bytes}B" if swizzle_bytes else "CU_TENSOR_MAP_SWIZZLE_NONE"
        made = self._call_on(
            gpu,
            "cuTensorMapEncodeTiled",
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TMA_TYPES[matrix.itemsize]}"),
            2,
            matrix.address,
            [cu.cuuint64_t(matrix.columns), cu.cuuint64_t(matrix.rows)],
            [cu.cuuint64_t(matrix.pitch * matrix.itemsize)],
            [cu.cuuint32_t(box[1]), cu.cuuint32_t(box[0])],
            [cu.cuuint32_t(1), cu.cuuint32_t(1)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, swizzle),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        descriptor = np.frombuffer(ctypes.string_at(made.getPtr(), _TENSOR_MAP_BYTES), np.uint8).copy()
        if self._has_small_tensor_fault(gpu, matrix):
            descriptor.view(np.uint64)[1] &= ~np.uint64(1 << 21)
        return descriptor

    def _has_small_tensor_fault(self, gpu: int, matrix: Matrix) -> bool:
        """Whether the driver may set a bit in this matrix's descriptor that makes Blackwell's TMA fault.

        The bit and the two limits are those of CUTLASS's and Triton's workaround.
        """
        spanned_bytes = ((matrix.rows - 1) * matrix.pitch + matrix.columns) * matrix.itemsize
        return (
            self.gpus()[gpu].capability >= (10, 0)
            and spanned_bytes < _SMALL_TENSOR_BYTES
            and self.version() <= _LAST_CUDA_WITH_SMALL_TENSOR_FAULT
        )
