"""Launches cuDNN's causal attention through its Python front end.

Each launch gets a cuDNN graph for its exact numbers of queries and keys. One graph with a padding mask could
serve every chunk of a prompt, but the mask slows attention, and no serving engine pays for it.

The graphs must not share a kernel through cuDNN's kernel cache and dynamic shapes. On an H200 with cuDNN
9.19, graphs of different lengths that did so gave wrong results and illegal memory accesses.
"""

import functools
from typing import Any, NamedTuple

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Stream
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.sim.errors import HardwareError, InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention
from ctaflow.sim.ops.attention import CudnnAttention

_KEPT_GRAPHS = 8192
"""Enough for every chunk of a long prompt, so that each layer reuses the graphs of the layer before."""


class _Shape(NamedTuple):
    """What a cuDNN graph is built for. Each tuple is for the queries, keys, values and output, in order."""

    heads: tuple[int, ...]
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    pitches: tuple[int, ...]
    scale: float
    window: int | None


def load_attention(context: Context, op: CudnnAttention) -> Bind:
    node = op.anchor(Attention)
    if node.chunked:
        raise InputError("attention in fixed chunks can be predicted, but cuDNN has no mask for it")

    def bind(call: Call) -> list[Enqueue]:
        (queries, *_), (output,) = context.views(op, call)
        keys, values = (
            context.buffers.view(source, Span(0, call.rows.stop), call.tokens) for source in op.sources[1:]
        )
        return [context.library(CudnnCalls).attention(call.stream, node, (queries, keys, values, output))]

    return bind


class CudnnCalls:
    """Packs one plan's calls to cuDNN. It owns a workspace for each stream and size, so no call allocates."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._workspace = functools.cache(lambda stream, size: driver.allocate(stream.gpu, size))

    def attention(self, stream: Stream, node: Attention, matrices: tuple[Matrix, ...]) -> Enqueue:
        """Packs causal attention on (queries, keys, values, output). The last query sees the last key."""
        shape = _Shape(
            heads=(node.heads, node.kv_heads, node.kv_heads, node.heads),
            rows=tuple(int(matrix.rows) for matrix in matrices),
            widths=(node.head_dim, node.head_dim, node.value_dim, node.value_dim),
            pitches=tuple(int(matrix.pitch) for matrix in matrices),
            scale=node.scale,
            window=node.window if node.window and node.window < matrices[1].rows else None,
        )
        driver = self._driver
        graph, tensors = _graph(driver, stream.gpu, shape)
        given = {tensor.get_uid(): int(each.address) for tensor, each in zip(tensors, matrices, strict=True)}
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
    """Builds a cuDNN graph, and returns it with its tensors for the queries, keys, values and output."""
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
        square = shape.rows[0] == shape.rows[1]
        output, _ = graph.sdpa(
            *tensors,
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
    return graph, [*tensors, output]
