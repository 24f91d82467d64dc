"""Calls the driver API, and manages GPUs, their contexts, peer access and SM partitions."""

import functools
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ctaflow.runtime.cuda.handles import GpuInfo, Memory, Partition, PeerInfo
from ctaflow.runtime.cuda.installation import import_cuda, load_library
from ctaflow.sim.errors import HardwareError

OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"


class GpuCalls:
    def __init__(self) -> None:
        self.cupy, self._cu = import_cuda()
        self.home_gpu = 0
        """The GPU through which this process reaches host memory. A rank sets it to its own."""
        self._contexts: dict[int, int] = {}
        self._gpus = tuple(self._describe(gpu) for gpu in range(self.call("cuDeviceGetCount")))

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls a function of the driver API, and returns what it returns after the status."""
        status, *values = getattr(self._cu, name)(*arguments)
        if status:
            cause = ": it is out of memory" if status.name == OUT_OF_MEMORY else ""
            raise HardwareError(f"CUDA's {name} failed with {status.name}{cause}")
        return values[0] if len(values) == 1 else values

    def library(self, name: str) -> Any:
        """Returns NVIDIA's bindings for `cublas`, `cublasLt`, `cudnn` or `nccl`."""
        return load_library(name)

    def version(self) -> int:
        """Returns the newest CUDA version that the driver supports, such as 13000 for 13.0."""
        return int(self.call("cuDriverGetVersion"))

    def gpus(self) -> tuple[GpuInfo, ...]:
        return self._gpus

    def attribute(self, gpu: int, name: str) -> int:
        key = getattr(self._cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", key, gpu))

    def _describe(self, gpu: int) -> GpuInfo:
        attribute = functools.partial(self.attribute, gpu)

        def text(function: str) -> str:
            return str(self.call(function, 256, gpu).split(b"\0")[0].decode())

        return GpuInfo(
            index=gpu,
            name=text("cuDeviceGetName"),
            capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            sms=attribute("MULTIPROCESSOR_COUNT"),
            memory_bytes=int(self.call("cuDeviceTotalMem", gpu)),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            uuid=f"GPU-{uuid.UUID(bytes=bytes(self.call('cuDeviceGetUuid', gpu).bytes))}",
            pci_address=text("cuDeviceGetPCIBusId"),
        )

    def peer(self, source: int, target: int) -> PeerInfo:
        key = self._cu.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        access = bool(self.call("cuDeviceCanAccessPeer", source, target))
        return PeerInfo(access, access and bool(self.call("cuDeviceGetP2PAttribute", key, source, target)))

    def enable_peer(self, source: int, target: int) -> None:
        """Lets `source` reach the memory of `target`. The other direction needs a call of its own."""
        with self.on(source):
            (status,) = self._cu.cuCtxEnablePeerAccess(self._context(target), 0)
        if status and status.name != "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED":
            raise HardwareError(f"GPU {source} could not get peer access to GPU {target}: {status.name}")

    def _gpu_of(self, memory: Memory) -> int:
        return self.home_gpu if memory.gpu is None else memory.gpu

    def _context(self, gpu: int) -> int:
        if gpu not in self._contexts:
            self._contexts[gpu] = int(self.call("cuDevicePrimaryCtxRetain", gpu))
        return self._contexts[gpu]

    @contextmanager
    def on(self, gpu: int) -> Iterator[None]:
        """Makes the GPU current, for CuPy and the libraries too."""
        self.call("cuCtxPushCurrent", self._context(gpu))
        try:
            yield
        finally:
            self._cu.cuCtxPopCurrent()

    def bind(self, gpu: int, function: Callable[..., object], *arguments: object) -> Callable[..., None]:
        """Like `functools.partial`, but the call first makes the GPU current, unless it already is."""
        context, current = self._context(gpu), self.cupy.cuda.driver.ctxGetCurrent

        def enqueue(*more: object) -> None:
            if current() == context:
                function(*arguments, *more)
            else:
                with self.on(gpu):
                    function(*arguments, *more)

        return enqueue

    def _call_on(self, gpu: int, name: str, *arguments: Any) -> Any:
        if self.cupy.cuda.driver.ctxGetCurrent() == self._context(gpu):
            return self.call(name, *arguments)
        with self.on(gpu):
            return self.call(name, *arguments)

    def _release_with(self, owner: object, gpu: int, name: str, handle: object) -> None:
        # The status is dropped: after a fault every call fails, and the fault has been reported.
        release = self.bind(gpu, getattr(self._cu, name), handle)
        weakref.finalize(owner, release).atexit = False

    def split(self, gpu: int, count: int, sms: int, *, keep_clusters: bool = True) -> list[Any]:
        """Returns `count` disjoint groups of `sms` SMs, or an empty list if the GPU can't be split so."""
        flags = 0 if keep_clusters else 1  # CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING
        kind = self._cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        with self.on(gpu):
            every = self.call("cuDeviceGetDevResource", gpu, kind)
            status, groups, made, _ = self._cu.cuDevSmResourceSplitByCount(count, every, flags, sms)
        exact = not status and made == count and all(group.sm.smCount == sms for group in groups)
        return list(groups) if exact else []

    def partition(self, gpu: int, groups: Sequence[Any]) -> Partition:
        """Creates a green context on some groups from one `split`. Two partitions may share groups."""
        flags = self._cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        description = self._call_on(gpu, "cuDevResourceGenerateDesc", list(groups), len(groups))
        return Partition(int(self._call_on(gpu, "cuGreenCtxCreate", description, gpu, flags)))
