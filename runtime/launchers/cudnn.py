"""cuDNN's causal attention, through its Python front end."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.sim.errors import HardwareError, InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention
from ctaflow.sim.ops.attention import BLOCK, CudnnAttention

_LENGTH_BYTES = 16
"""cuDNN wants every pointer aligned so, even to one integer."""
_KEPT_GRAPHS = 256


class _Shape(NamedTuple):
    """All that a graph of cuDNN is built for."""

    heads: tuple[int, ...]
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    pitches: tuple[int, ...]
    """Each of these four is for the queries, the keys, the values and the output."""
    scale: float
    window: int | None
    padded: bool
    """Whether each launch says how many of the keys' rows it sees."""


def load_attention(context: Context, op: CudnnAttention) -> Bind:
    node = op.anchor(Attention)
    if node.chunked:
        raise InputError("attention in fixed chunks can be predicted, but cuDNN has no mask for it")

    def bind(call: Call) -> list[Enqueue]:
        # A graph takes a large part of a second to build, and with a padding mask one serves every chunk.
        # But it reads whole blocks of keys, and a NaN in one that it masks would still spread.
        stop, tokens = call.rows.stop, call.tokens
        padded = call.rows.size < tokens and (stop % BLOCK == 0 or stop == tokens)
        (queries, *_), (output,) = context.views(op, call)
        keys, values = (
            context.buffers.view(source, Span(0, tokens if padded else stop), tokens)
            for source in op.sources[1:]
        )
        matrices = queries, keys, values, output
        return [context.library(Cudnn).attention(call.stream, node, matrices, stop if padded else None)]

    return bind


class Cudnn:
    """Attention with workspaces of its own, one for each stream and size, as `Cublas` has."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._workspace = functools.cache(lambda stream, size: driver.allocate(stream.gpu, size))
        self._length = functools.cache(
            lambda gpu, rows: driver.upload(gpu, np.full(_LENGTH_BYTES // 4, rows, np.int32))
        )

    def attention(
        self, stream: Stream, node: Attention, matrices: tuple[Matrix, ...], seen: int | None
    ) -> Enqueue:
        """The last query lines up with the last of the keys, or of the first `seen`."""
        driver, queries = self._driver, matrices[0]
        shape = _Shape(
            heads=(node.heads, node.kv_heads, node.kv_heads, node.heads),
            rows=tuple(int(matrix.rows) for matrix in matrices),
            widths=(node.head_dim, node.head_dim, node.value_dim, node.value_dim),
            pitches=tuple(int(matrix.pitch) for matrix in matrices),
            scale=node.scale,
            window=node.window if node.window and node.window < matrices[1].rows else None,
            padded=seen is not None,
        )
        graph, tensors = _graph(driver, stream.gpu, shape)
        lengths: list[Memory] = [self._length(stream.gpu, rows) for rows in (queries.rows, seen) if seen]
        addresses = [*(matrix.address for matrix in matrices), *(memory.address for memory in lengths)]
        given = {tensor.get_uid(): int(address) for tensor, address in zip(tensors, addresses, strict=True)}
        workspace = self._workspace(stream, graph.get_workspace_size())
        return driver.bind(stream.gpu, graph.execute, given, workspace.address, _handle(driver, stream))


def version(library: Any) -> str:
    return str(library.backend_version_string())


@functools.cache
def _handle(driver: Driver, stream: Stream) -> int:
    library = driver.library("cudnn")
    with driver.on(stream.gpu):
        handle: int = library.create_handle()
        library.set_stream(handle=handle, stream=stream.handle)
    return handle


@functools.lru_cache(_KEPT_GRAPHS)
def _graph(driver: Driver, gpu: int, shape: _Shape) -> tuple[Any, list[Any]]:
    """With its queries, keys, values and output, and then any lengths of the first two."""
    library = driver.library("cudnn")
    types = library.data_type
    *inputs, (dimensions, strides) = (
        ([1, heads, rows, width], [rows * pitch, width, pitch, 1])
        for heads, rows, width, pitch in zip(
            shape.heads, shape.rows, shape.widths, shape.pitches, strict=True
        )
    )
    with driver.on(gpu):
        graph = library.pygraph(
            io_data_type=types.BFLOAT16,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=_handle(driver, home_stream(driver, gpu)),
        )
        tensors = [graph.tensor(dim=dim, stride=stride) for dim, stride in inputs]
        lengths = {
            name: graph.tensor(dim=[1] * 4, stride=[1] * 4, data_type=types.INT32)
            for name in (("seq_len_q", "seq_len_kv") if shape.padded else ())
        }
        square = shape.rows[0] == shape.rows[1] and not shape.padded
        output, _ = graph.sdpa(
            *tensors,
            **lengths,
            use_padding_mask=shape.padded,
            diagonal_alignment=getattr(library.diagonal_alignment, "TOP_LEFT" if square else "BOTTOM_RIGHT"),
            diagonal_band_left_bound=shape.window,
            diagonal_band_right_bound=0,
            attn_scale=shape.scale,
            generate_stats=False,
        )
        output.set_output(True).set_dim(dimensions).set_stride(strides)
        try:
            graph.build([library.heur_mode.A, library.heur_mode.FALLBACK])
        except (library.cudnnGraphNotSupportedError, RuntimeError) as error:
            raise HardwareError(
                f"cuDNN {version(library)} has no attention for {shape.rows[0]} queries on {shape.rows[1]} "
                f"keys, with heads of {shape.widths[0]}: {error}"
            ) from error
    return graph, [*tensors, output, *lengths.values()]
