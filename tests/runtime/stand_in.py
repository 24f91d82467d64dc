"""A recording stand-in for the driver: a node of any number of GPUs, in host memory.

It logs every call, tracks which work is ordered after which, and does the arithmetic of the libraries and the
small kernels in NumPy, at once. Tiled kernels are only recorded. Calls to cuBLAS and NCCL must fit the
signatures of NVIDIA's real bindings.
"""

import bisect
import contextlib
import ctypes
import inspect
import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from nccl.bindings import nccl
from nvmath import CudaDataType
from nvmath.bindings import cublas, cublasLt

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Event, GpuInfo, LoadedKernel, Memory, Partition, PeerInfo, Stream

from .stand_in_cudnn import Cudnn
from .stand_in_kernels import BF16, FP8, KERNELS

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
        self.enabled, self.rescues = set(), []
        self._handles = itertools.count(1)
        self._memories, self._starts = {}, []
        self._names, self._streams = {}, {}
        self._behind = defaultdict(frozenset)
        """For each stream and event, the work that is known to have ended when it is reached."""
        self._captured = None
        self._libraries = {"cublas": _Cublas(self), "cudnn": Cudnn(self), "nccl": _Nccl(self)}
        self._libraries["cublasLt"] = _CublasLt(self)
        self.cupy = np
        self.launches = []
        """The name, the sizes of the arguments and the overlap of every launch that was packed."""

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
        raw = np.full(max(size, 1), 0x7F, np.uint8)
        memory = Memory(gpu, raw.ctypes.data, size)
        bisect.insort(self._starts, memory.address)
        self._memories[memory.address] = weakref.ref(memory), raw
        return memory

    def allocate_host(self, size, *, through_gpu=0):
        self.calls.append(("pin", through_gpu))
        return self.allocate(None, size)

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
        assert self._captured is None or external == (event.gpu != stream.gpu)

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

    rescue = Driver.rescue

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

        return replay

    def submit(self, name, stream, reads, writes, compute, workspace=None):
        def run():
            self.calls.append(("work", name))
            for array in (*reads, *writes):
                gpu = self.locate(array.ctypes.data)[0].gpu
                if gpu not in (None, stream.gpu) and (stream.gpu, gpu) not in self.enabled:
                    # CUDA stages a copy through the host, but no pair that could do better should need that.
                    assert name == "copy" and not self.peer(stream.gpu, gpu).access, "no peer access"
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

    def submit_together(self, name, parts, compute):
        """A collective: each rank's (stream, reads, writes). Only the data ties the ranks to one another."""
        for stream, reads, writes in parts:
            self.submit(name, stream, reads, writes, None)
        self._do(parts[0][0], compute)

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


def _like(real):
    """Binds a call to the real function's signature, and hands the method its arguments by those names."""
    signature = inspect.signature(real)

    def decorate(method):
        def checked(self, *arguments):
            named = signature.bind(*arguments).arguments
            for name, value in named.items():
                assert isinstance(value, {"comm": nccl.Comm, "devlist": list}.get(name, int)), name
            return method(self, **named)

        return checked

    return decorate


class _Cublas:
    Operation, ComputeType, GemmAlgo = cublas.Operation, cublas.ComputeType, cublas.GemmAlgo
    cuBLASError = cublas.cuBLASError

    def __init__(self, driver):
        self._driver, self._streams, self._workspaces = driver, {}, {}

    @_like(cublas.create)
    def create(self):
        self._driver.calls.append(("cublasCreate", None))
        return len(self._streams) + 1

    @_like(cublas.set_stream)
    def set_stream(self, handle, stream_id):
        self._streams[handle] = self._driver._streams[stream_id]

    @_like(cublas.set_workspace)
    def set_workspace(self, handle, workspace, workspace_size_in_bytes):
        self._driver.locate(workspace, workspace_size_in_bytes)
        self._workspaces[handle] = workspace

    @_like(cublas.gemm_ex)
    def gemm_ex(self, handle, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, **modes):
        assert modes == {
            **dict.fromkeys(("atype", "btype", "ctype"), CudaDataType.CUDA_R_16BF),
            "transa": cublas.Operation.T,
            "transb": cublas.Operation.N,
            "compute_type": cublas.ComputeType.COMPUTE_32F,
            "algo": cublas.GemmAlgo.DEFAULT,
        }
        assert [ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta)] == [1, 0]
        array = self._driver.array  # Each is the transpose of cuBLAS's column-major matrix.
        reads, writes = [array(a, m, k, lda), array(b, n, k, ldb)], [array(c, n, m, ldc)]
        stream, workspace = self._streams[handle], self._workspaces[handle]
        self._driver.submit("cublas", stream, reads, writes, lambda a, b: b @ a.T, workspace=workspace)


class _CublasLt:
    """Its FP8 GEMM, with the scales laid out as the manual describes for each mode."""

    MatmulMatrixScale, MatmulDescAttribute = cublasLt.MatmulMatrixScale, cublasLt.MatmulDescAttribute
    cuBLASLtError = cublasLt.cuBLASLtError

    def __init__(self, driver):
        self._driver, self._objects = driver, {}

    def _make(self, contents):
        self._objects[handle := next(self._driver._handles)] = contents
        return handle

    create = _like(cublasLt.create)(lambda self: 1)
    matmul_desc_create = _like(cublasLt.matmul_desc_create)(lambda self, **types: self._make({}))
    matrix_layout_create = _like(cublasLt.matrix_layout_create)(lambda self, **named: self._make(named))

    def matmul_desc_destroy(self, handle):
        del self._objects[handle]

    matrix_layout_destroy = matmul_desc_destroy

    def matmul_desc_set_attribute(self, description, attribute, address, size):
        assert size == np.dtype(cublasLt.get_matmul_desc_attribute_dtype(attribute)).itemsize
        self._objects[description][attribute.name] = int.from_bytes(ctypes.string_at(address, size), "little")

    def _matrix(self, address, handle):
        layout = self._objects[handle]
        dtype = {CudaDataType.CUDA_R_8F_E4M3: FP8, CudaDataType.CUDA_R_16BF: BF16}[layout["type"]]
        assert address % 16 == 0 and layout["ld"] * dtype.itemsize % 16 == 0
        return self._driver.array(address, layout["cols"], layout["rows"], layout["ld"], dtype)

    def _scales(self, attributes, side, rows, k):
        """The array, and what spreads it over the operand."""
        mode = self.MatmulMatrixScale(attributes[f"{side}_SCALE_MODE"]).name
        address, blocks = attributes[f"{side}_SCALE_POINTER"], k // 128
        assert address % 16 == 0 and rows % 4 == 0
        shape, spread = {
            "OUTER_VEC_32F": ((rows, 1), lambda scales: scales),
            "VEC128_32F": ((blocks, rows), lambda scales: np.repeat(scales.T, 128, 1)),
            "BLK128x128_32F": (
                (rows // 128, blocks, blocks + -blocks % 4),
                lambda scales: np.kron(scales, np.ones((128, 128))),
            ),
        }[mode]
        return self._driver.array(address, *shape, dtype=np.float32), spread

    @_like(cublasLt.matmul)
    def matmul(self, compute_desc, a, adesc, b, bdesc, d, ddesc, workspace, stream, **_):
        attributes, a, b = self._objects[compute_desc], self._matrix(a, adesc), self._matrix(b, bdesc)
        assert attributes["TRANSA"] == cublas.Operation.T
        of_a, spread_a = self._scales(attributes, "A", *a.shape)
        of_b, spread_b = self._scales(attributes, "B", *b.shape)

        def compute(*_):
            return (b.astype(float) * spread_b(of_b)) @ (a.astype(float) * spread_a(of_a)).T

        # The rows that round a call up may be read while they are written, as their results are dropped.
        used = max(len(b) - 3, 1)
        reads, stream = [a, b[:used], of_a, of_b], self._driver._streams[stream]
        self._driver.submit("cublasLt", stream, reads, [self._matrix(d, ddesc)], compute, workspace=workspace)


class NcclFailure(nccl.NCCLError):
    """The real error would ask the library for its text, and tests run without the library."""

    __init__ = Exception.__init__


class _Nccl:
    """As NCCL's manual defines each call, for ranks that one thread groups."""

    DataType, RedOp, NCCLError = nccl.DataType, nccl.RedOp, nccl.NCCLError

    def __init__(self, driver):
        self._driver, self._ranks, self._group = driver, {}, None
        self._allocated, self.registered = {}, {}

    @_like(nccl.comm_init_all)
    def comm_init_all(self, ndev, devlist):
        self._driver.calls.append(("communicators", tuple(devlist)))
        first = len(self._ranks) + 1
        self._ranks |= {first + rank: (rank, ndev, devlist[rank]) for rank in range(ndev)}
        return [nccl.Comm(first + rank) for rank in range(ndev)]

    @_like(nccl.comm_abort)
    def comm_abort(self, comm):
        self._driver.calls.append(("abort", self._ranks[comm.handle][0]))

    @_like(nccl.mem_alloc)
    def mem_alloc(self, size):
        memory = self._driver.allocate(self._driver.current, size)
        self._allocated[memory.address] = memory
        return memory.address

    @_like(nccl.mem_free)
    def mem_free(self, ptr):
        self._driver.calls.append(("mem_free", ptr in self.registered.values()))
        del self._allocated[ptr]

    @_like(nccl.comm_register)
    def comm_register(self, comm, buff, size):
        assert (self._allocated[buff].size, self._allocated[buff].gpu) == (size, self._ranks[comm.handle][2])
        self.registered[handle := next(self._driver._handles)] = buff
        return handle

    @_like(nccl.comm_deregister)
    def comm_deregister(self, comm, handle):
        del self.registered[handle]

    @_like(nccl.group_start)
    def group_start(self):
        self._group = []

    all_reduce = _like(nccl.all_reduce)(lambda self, **named: self._add("AllReduce", **named))
    broadcast = _like(nccl.broadcast)(lambda self, **named: self._add("Broadcast", **named))
    reduce = _like(nccl.reduce)(lambda self, **named: self._add("Reduce", **named))

    @_like(nccl.all_gather)
    def all_gather(self, sendcount, **named):
        self._add("AllGather", sendcount, **named)

    @_like(nccl.reduce_scatter)
    def reduce_scatter(self, recvcount, **named):
        self._add("ReduceScatter", recvcount, **named)

    def _add(self, kind, count, sendbuff, recvbuff, datatype, comm, stream, op=nccl.RedOp.Sum, root=0):
        dtype = {"Bfloat16": BF16, "Float32": np.float32, "Uint8": np.uint8}[nccl.DataType(datatype).name]
        assert (op, root) == (nccl.RedOp.Sum, 0) and (dtype == BF16 or kind in ("AllGather", "Broadcast"))
        (rank, ranks, gpu), stream = self._ranks[comm.handle], self._driver._streams[stream]
        assert rank == len(self._group) and gpu == stream.gpu == self._driver.locate(sendbuff)[0].gpu
        sent = self._driver.array(sendbuff, 1, count * (ranks if kind == "ReduceScatter" else 1), dtype=dtype)
        received = self._driver.array(recvbuff, 1, count * (ranks if kind == "AllGather" else 1), dtype=dtype)
        reads = [] if kind == "Broadcast" and rank else [sent]
        self._group.append((stream, reads, [] if kind == "Reduce" and rank else [received]))
        self._kind, self._size = kind, ranks

    @_like(nccl.group_end)
    def group_end(self):
        if not self._group:
            return
        group, kind, self._group = self._group, self._kind, None
        assert len(group) == self._size

        @np.errstate(all="ignore")
        def compute():
            sent = [array.astype(np.float32) for _, reads, _ in group for array in reads]
            whole = np.concatenate(sent, axis=1) if kind == "AllGather" else sum(sent)
            shares = np.split(whole, len(group), axis=1) if kind == "ReduceScatter" else [whole] * len(group)
            for (_, _, writes), share in zip(group, shares, strict=True):
                for array in writes:
                    array[...] = share

        self._driver.submit_together(f"nccl{kind}", group, compute)
