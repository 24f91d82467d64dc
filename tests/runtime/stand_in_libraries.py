"""cuBLAS, cuBLASLt and NCCL for the stand-in, as their manuals define each call."""

import ctypes
import inspect
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
from nccl.bindings import nccl
from nvmath import CudaDataType
from nvmath.bindings import cublas, cublasLt

from .stand_in_kernels import BF16, FP8


def _like(real):
    """Binds a call to the real function's signature, and hands the method its arguments by those names."""
    signature = inspect.signature(real)

    def decorate(method):
        def checked(self, *arguments):
            named = signature.bind(*arguments).arguments
            for name, value in named.items():
                assert isinstance(value, {"comm": nccl.Comm, "comm_id": nccl.UniqueId}.get(name, int)), name
            return method(self, **named)

        return checked

    return decorate


class Cublas:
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


class CublasLt:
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


class Nccl:
    """One rank's NCCL. The ranks of a communicator exchange their buffers as files."""

    DataType, RedOp, NCCLError, UniqueId = nccl.DataType, nccl.RedOp, nccl.NCCLError, nccl.UniqueId

    def __init__(self, driver):
        self._driver, self._communicators, self.registered = driver, {}, {}

    @_like(nccl.get_unique_id)
    def get_unique_id(self):
        return nccl.UniqueId.from_buffer(Path(tempfile.mkdtemp()).name.encode().ljust(128))

    @_like(nccl.comm_init_rank)
    def comm_init_rank(self, nranks, comm_id, rank):
        folder = Path(tempfile.gettempdir(), bytes(comm_id).decode().strip())
        self._communicators[handle := next(self._driver._handles)] = folder, rank, nranks, itertools.count()
        return nccl.Comm(handle)

    @_like(nccl.comm_register)
    def comm_register(self, comm, buff, size):
        assert self._driver.locate(buff, size)[0].address == buff
        self.registered[handle := next(self._driver._handles)] = buff
        return handle

    @_like(nccl.comm_deregister)
    def comm_deregister(self, comm, handle):
        del self.registered[handle]

    all_reduce = _like(nccl.all_reduce)(lambda self, **named: self._call("AllReduce", **named))
    broadcast = _like(nccl.broadcast)(lambda self, **named: self._call("Broadcast", **named))
    reduce = _like(nccl.reduce)(lambda self, **named: self._call("Reduce", **named))

    @_like(nccl.all_gather)
    def all_gather(self, sendcount, **named):
        self._call("AllGather", sendcount, **named)

    @_like(nccl.reduce_scatter)
    def reduce_scatter(self, recvcount, **named):
        self._call("ReduceScatter", recvcount, **named)

    def _call(self, kind, count, sendbuff, recvbuff, datatype, comm, stream, op=nccl.RedOp.Sum, root=0):
        dtype = {"Bfloat16": BF16, "Float32": np.float32, "Uint8": np.uint8}[nccl.DataType(datatype).name]
        assert op == nccl.RedOp.Sum and (dtype == BF16 or kind in ("AllGather", "Broadcast"))
        folder, rank, ranks, numbers = self._communicators[comm.handle]
        sent = self._driver.array(sendbuff, 1, count * (ranks if kind == "ReduceScatter" else 1), dtype=dtype)
        received = self._driver.array(recvbuff, 1, count * (ranks if kind == "AllGather" else 1), dtype=dtype)

        def compute(own):
            number = next(numbers)
            paths = [folder / f"{number} {kind} {each}" for each in range(ranks)]
            own.tofile(partial := folder / f"partial {rank}")
            partial.rename(paths[rank])
            while not all(path.exists() for path in paths):
                time.sleep(0.001)
            parts = [np.fromfile(path, np.float32) for path in paths]
            whole = {"AllGather": np.concatenate(parts), "Broadcast": parts[root]}.get(kind, sum(parts))
            return np.split(whole, ranks)[rank] if kind == "ReduceScatter" else whole

        writes = [] if kind == "Reduce" and rank != root else [received]
        self._driver.submit(f"nccl{kind}", self._driver._streams[stream], [sent], writes, compute)
