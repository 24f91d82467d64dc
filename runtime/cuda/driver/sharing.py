"""Allocates memory that several processes map, through the driver's shareable handles.

The calls for multicast objects need GPUs behind an NVSwitch, and have not yet been run.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Collection
from typing import Any

from ctaflow.runtime.cuda.driver.gpus import OUT_OF_MEMORY
from ctaflow.runtime.cuda.driver.memory import MemoryCalls, out_of_memory
from ctaflow.runtime.cuda.handles import Descriptor, Memory, Shareable
from ctaflow.sim.errors import HardwareError

_PAGE_BYTES = 2**21
"""The granularity of shareable allocations and of multicast objects, on Hopper and on Blackwell."""


class SharingCalls(MemoryCalls):
    def allocate_shared(self, gpu: int | None, size: int) -> tuple[Memory, Shareable]:
        """Allocates memory on a GPU, or on the host if `gpu` is None, and returns it with its handle."""
        size += -size % _PAGE_BYTES
        if gpu is None:
            shareable = Shareable(None, size, Descriptor(os.memfd_create("ctaflow")))
            os.ftruncate(shareable.descriptor.number, size)
            return self.map_shared(shareable), shareable
        wanted = self._cu.CUmemAllocationProp()
        wanted.type = self._cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.location, wanted.requestedHandleTypes = self._location(gpu), self._handle_type
        with self.on(gpu):
            status, handle = self._cu.cuMemCreate(size, wanted, 0)
            if status.name == OUT_OF_MEMORY:
                raise out_of_memory(gpu, f"{size / 1e9:.2f} GB more", self.free_bytes(gpu))
            if status:
                raise HardwareError(f"CUDA's cuMemCreate failed with {status.name}")
            shareable = Shareable(gpu, size, self._exported(handle))
            return self._map(handle, size, gpu, [gpu]), shareable

    def map_shared(self, shareable: Shareable, *, for_owner: bool = False) -> Memory:
        """Maps another process's memory for the home GPU and, if `for_owner`, for the GPU that holds it."""
        if shareable.gpu is None:
            return self._map_host(shareable)
        gpu = shareable.gpu if for_owner else self.home_gpu
        with self.on(self.home_gpu):
            return self._map(self._imported(shareable), shareable.size, gpu, {gpu, self.home_gpu})

    def create_multicast(self, gpus: int, size: int) -> Shareable:
        """Creates a multicast object, through which a switch sums or writes `size` bytes of each GPU."""
        wanted = self._cu.CUmulticastObjectProp()
        wanted.numDevices, wanted.size, wanted.handleTypes = gpus, size, self._handle_type
        with self.on(self.home_gpu):
            handle = self.call("cuMulticastCreate", wanted)
            shareable = Shareable(self.home_gpu, size, self._exported(handle))
            self.call("cuMemRelease", handle)
        return shareable

    def join_multicast(self, shareable: Shareable) -> Any:
        """Adds the home GPU to a multicast object, and returns the handle that `map_multicast` takes."""
        with self.on(self.home_gpu):
            handle = self._imported(shareable)
            self.call("cuMulticastAddDevice", handle, self.home_gpu)
        return handle

    def map_multicast(self, handle: Any, own: Memory) -> Memory:
        """Binds a whole shared allocation to a multicast object that all its GPUs have joined."""
        with self.on(self.home_gpu):
            self.call("cuMulticastBindAddr", handle, 0, own.address, own.size, 0)
            return self._map(handle, own.size, self.home_gpu, [self.home_gpu])

    @property
    def _handle_type(self) -> Any:
        return self._cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

    def _exported(self, handle: Any) -> Descriptor:
        return Descriptor(int(self.call("cuMemExportToShareableHandle", handle, self._handle_type, 0)))

    def _imported(self, shareable: Shareable) -> Any:
        return self.call("cuMemImportFromShareableHandle", shareable.descriptor.number, self._handle_type)

    def _location(self, gpu: int) -> Any:
        location = self._cu.CUmemLocation()
        location.type, location.id = self._cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu
        return location

    def _map(self, handle: Any, size: int, gpu: int, users: Collection[int]) -> Memory:
        """Maps an allocation for the GPUs `users`. The mapping takes over from the handle as its owner."""
        cu, address = self._cu, int(self.call("cuMemAddressReserve", size, _PAGE_BYTES, 0, 0))
        self.call("cuMemMap", address, size, 0, handle, 0)
        memory = Memory(gpu, address, size)

        def release() -> None:
            # Unlike cuMemFree, unmapping doesn't wait for work that uses the memory.
            for user in (each for each in users if cu.cuDevicePrimaryCtxGetState(each)[2]):
                self.bind(user, cu.cuCtxSynchronize)()
            cu.cuMemUnmap(address, size)
            cu.cuMemAddressFree(address, size)
            cu.cuMemRelease(handle)

        weakref.finalize(memory, self.bind(self.home_gpu, release)).atexit = False
        for user in users:
            access = cu.CUmemAccessDesc()
            access.location = self._location(user)
            access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            self.call("cuMemSetAccess", address, size, [access], 1)
        return memory

    def _map_host(self, shareable: Shareable) -> Memory:
        cu, pages = self._cu, mmap.mmap(shareable.descriptor.number, shareable.size)
        memory = Memory(None, ctypes.addressof(ctypes.c_char.from_buffer(pages)), shareable.size)
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        self._call_on(self.home_gpu, "cuMemHostRegister", memory.address, memory.size, flags)

        def release(address: int) -> None:
            cu.cuMemHostUnregister(address)
            pages.close()

        weakref.finalize(memory, self.bind(self.home_gpu, release, memory.address)).atexit = False
        return memory
