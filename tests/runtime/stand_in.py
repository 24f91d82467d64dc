"""A recording stand-in for the driver: a node of any number of GPUs, in host memory.

It logs every call, tracks which work is ordered after which, and does the arithmetic of the libraries and the
small kernels in NumPy, at once. Tiled kernels are only recorded. Calls to cuBLAS and NCCL must fit the
signatures of NVIDIA's real bindings. Ranks get a stand-in each, and really share memory and wait for flags.
"""

import bisect
import contextlib
import functools
import itertools
import mmap
import os
import time
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ctaflow.runtime.cuda.handles import (
    Descriptor,
    Event,
    GpuInfo,
    LoadedKernel,
    Memory,
    Partition,
    PeerInfo,
    Shareable,
    Stream,
)
from ctaflow.sim.errors import StallError

from .stand_in_cudnn import Cudnn
from .stand_in_kernels import BF16, FP8, KERNELS
from .stand_in_libraries import Cublas, CublasLt, Nccl

_TYPES = {1: FP8, 2: BF16, 4: np.int32}


@dataclass(eq=False)
class Work:
    """A kernel, a library call or a copy, as it was enqueued."""

    name: str
    stream: Stream
    follows: frozenset
    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)
    workspace: int | None = None
    """The address of cuBLAS's."""


class StandIn:
    def __init__(self, gpus=1, *, name="NVIDIA H200", capability=(9, 0), peers=None):
        self._gpus = tuple(
            GpuInfo(
                index=index,
                name=name,
                capability=capability,
                sms=132,
                memory_bytes=150 * 10**9,
                l2_bytes=60 * 2**20,
                uuid=f"GPU-{index}",
                pci_address=f"0000:{index:02}:00.0",
            )
            for index in range(gpus)
        )
        self.peers = peers or {}
        self.calls = []
        """(name, details) of every call that matters to a test, in the host's order."""
        self.work = []
        self.enabled, self.home_gpu = set(), 0
        self._handles = itertools.count(1)
        self._memories, self._starts = {}, []
        self._names, self._streams = {}, {}
        self._behind = defaultdict(frozenset)
        """For each stream and event, the work that is known to have ended when it is reached."""
        self._captured = None
        self._libraries = {"cublas": Cublas(self), "cudnn": Cudnn(self), "nccl": Nccl(self)}
        self._libraries["cublasLt"] = CublasLt(self)
        self.cupy = np
        self.launches = []
        """The name, the sizes of the arguments and the overlap of every launch that was packed."""

    def __reduce__(self):
        return _of_this_process, (len(self._gpus),)

    def attribute(self, gpu, name):
        return 0

    def library(self, name):
        return self._libraries[name]

    def version(self):
        return 13000

    def gpus(self):
        return self._gpus

    def peer(self, source, target):
        return self.peers.get((source, target), PeerInfo(access=True, atomics=True))

    def enable_peer(self, source, target):
        self.enabled.add((source, target))

    def on(self, gpu):
        self.current = gpu
        return contextlib.nullcontext()

    computing_on = on

    def bind(self, gpu, function, *arguments):
        return lambda *more: function(*arguments, *more)

    def split(self, gpu, count, sms, *, keep_clusters=True):
        possible = count * sms <= 132 and sms % (8 if keep_clusters else 2) == 0
        return list(range(count)) if possible else []

    def partition(self, gpu, groups):
        return Partition(next(self._handles))

    # Memory

    def allocate(self, gpu, size):
        self.calls.append(("allocate", gpu))
        return self._adopt(gpu, np.full(max(size, 1), 0x7F, np.uint8), size)

    def allocate_shared(self, gpu, size):
        shareable = Shareable(gpu, size, Descriptor(os.memfd_create("stand-in")))
        os.write(shareable.descriptor.number, b"\x7f" * size)
        return self.map_shared(shareable), shareable

    def map_shared(self, shareable, *, for_owner=False):
        raw = np.frombuffer(mmap.mmap(shareable.descriptor.number, shareable.size), np.uint8)
        return self._adopt(None if shareable.gpu is None else self.home_gpu, raw, shareable.size)

    def _adopt(self, gpu, raw, size):
        memory = Memory(gpu, raw.ctypes.data, size)
        bisect.insort(self._starts, memory.address)
        self._memories[memory.address] = weakref.ref(memory), raw
        return memory

    def allocate_host(self, size, *, through_gpu=0):
        self.calls.append(("pin", through_gpu))
        return self.allocate(None, size)

    def reclaim(self):
        pass

    def free_bytes(self, gpu):
        return self._gpus[gpu].memory_bytes

    def locate(self, address, size=0):
        """The live allocation that holds these bytes, and the bytes."""
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        alive, raw = self._memories[start]
        assert alive() is not None, "this memory has been freed"
        assert address + size <= start + len(raw), "this reaches past the end of its allocation"
        return alive(), raw[address - start : address - start + size]

    def array(self, address, rows, columns, pitch=None, dtype=BF16):
        pitch, item = pitch or columns, np.dtype(dtype).itemsize
        _, raw = self.locate(int(address), int(((rows - 1) * pitch + columns) * item))
        return np.ndarray((rows, columns), dtype, raw, strides=(pitch * item, item))

    def view(self, matrix):
        return self.array(matrix.address, matrix.rows, matrix.columns, matrix.pitch, _TYPES[matrix.itemsize])

    def as_doubles(self, matrix, dtype):
        return self.view(matrix).astype(float)

    def host_view(self, memory, dtype):
        self.calls.append(("host_view", memory))  # Which also keeps it alive, as the real view does.
        return self.locate(memory.address, memory.size)[1].view(dtype)

    def upload(self, gpu, array):
        memory = self.allocate(gpu, array.nbytes)
        self.write(memory, array)
        return memory

    def write(self, memory, array, offset=0):
        self.locate(memory.address + offset, array.nbytes)[1][:] = np.frombuffer(array.tobytes(), np.uint8)

    def read(self, memory, dtype):
        return self.locate(memory.address, memory.size)[1].copy().view(dtype)

    def fill(self, memory, byte=0):
        self.locate(memory.address, memory.size)[1][:] = byte

    def clear(self, stream, memory):
        self._do(stream, lambda: self.fill(memory))

    def copy(self, stream, target, source):
        views = self.view(source), self.view(target)
        return lambda: self.submit("copy", stream, views[:1], views[1:], lambda _: views[0])

    def tensor_map(self, matrix, box, swizzle_bytes=128):
        self.view(matrix)
        return np.zeros(128, np.uint8)

    # Kernels and streams

    def kernel(self, gpu, cubin, name, shared_bytes=0, cluster=1):
        self.calls.append(("load", gpu))
        self._names[handle := next(self._handles)] = name
        return LoadedKernel(gpu, handle, shared_bytes)

    def launch(self, stream, kernel, blocks, threads, arguments, *, overlaps=False):
        assert kernel.gpu == stream.gpu and blocks > 0 and 0 < threads <= 1024
        name = self._names[kernel.handle]
        self.launches.append((name, [np.asarray(argument).nbytes for argument in arguments], overlaps))
        family, _, variant = name.partition("_")
        model = KERNELS.get(family, lambda *_: ((), (), None))
        values = [np.asarray(argument).tolist() for argument in arguments]
        return lambda: self.submit(name, stream, *model(self, variant, blocks, *values))

    def stream(self, gpu, partition=None, *, urgent=False):
        stream = Stream(gpu, next(self._handles))
        if urgent:
            self.calls.append(("urgent", stream))
        self._streams[stream.handle] = stream
        return stream

    def event(self, gpu, *, timed=False):
        return Event(gpu, next(self._handles))

    def record(self, stream, event, *, external=False):
        assert event.gpu == stream.gpu
        self._do(stream, lambda: self._behind.update({event: self._behind[stream]}))

    def wait_event(self, stream, event, *, external=False):
        def wait():
            assert event in self._behind, "this waits for an event that nothing has recorded yet"
            self._behind[stream] |= self._behind[event]

        self._do(stream, wait)

    def elapsed_us(self, start, stop):
        """Ten for each piece of work between the two."""
        return 10.0 * len(self._behind[stop] - self._behind[start])

    def wait(self, stream, deadline_s=60):
        for other in self._streams.values():
            self._behind[other] |= self._behind[stream]

    def signal(self, stream, raised, awaited=()):
        def command():
            for address, value in raised:
                self.array(address, 1, 1, dtype=np.uint32)[...] = value
            deadline = time.monotonic() + 120
            while any(self.array(address, 1, 1, dtype=np.uint32) < value for address, value in awaited):
                if time.sleep(0.001) or time.monotonic() > deadline:
                    raise StallError("a flag was never raised")

        return lambda: self._do(stream, command)

    def wait_value(self, stream, address, value):
        self.signal(stream, (), [(address, value)])()

    def write_value(self, stream, address, value):
        self.signal(stream, [(address, value)])()

    def capture(self, stream, work):
        self._captured = commands = []
        work()
        self._captured = None
        assert {on.gpu for on, _ in commands} == {stream.gpu}, "a graph must stay on one GPU"

        def replay(handle):
            self.calls.append(("replay", stream.gpu))
            caller = self._streams[handle]
            self._behind[stream] |= self._behind[caller]
            for _, command in commands:
                command()
            self._behind[caller] |= self._behind[stream]

        replay.keeps_alive = work
        return replay

    def submit(self, name, stream, reads, writes, compute, workspace=None):
        def run():
            self.calls.append(("work", name))
            for array in (*reads, *writes):
                assert self.locate(array.ctypes.data)[0].gpu in (None, stream.gpu) or self.enabled
            assert workspace is None or self.locate(workspace)[0].gpu == stream.gpu
            work = Work(name, stream, self._behind[stream], list(reads), list(writes), workspace)
            self.work.append(work)
            self._behind[stream] |= {work}
            if compute:
                with np.errstate(all="ignore"):  # Memory that only a tiled kernel would write holds rubbish.
                    result = compute(*(array.astype(np.float32) for array in reads))
                for array in writes if result is not None else ():
                    array[...] = result

        self._do(stream, run)

    def _do(self, stream, command):
        if self._captured is None:
            command()
        else:
            self._captured.append((stream, command))

    def races(self):
        """Pairs of work that touch the same bytes, one of them writing, with no order between them."""
        return [
            (first.name, second.name)
            for first, second in itertools.combinations(self.work, 2)
            if first not in second.follows
            and any(
                np.shares_memory(written, other)
                for a, b in ((first, second), (second, first))
                for written in a.writes
                for other in (*b.reads, *b.writes)
            )
        ]


@functools.cache
def _of_this_process(gpus):
    return StandIn(gpus)
