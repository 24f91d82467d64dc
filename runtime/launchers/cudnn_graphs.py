"""Builds cuDNN's graphs for causal attention, through its Python front end.

The graphs must not share a kernel through cuDNN's kernel cache and dynamic shapes. On an H200 with cuDNN
9.19, graphs of different lengths that did so gave wrong results and illegal memory accesses.
"""

import functools
from typing import Any, NamedTuple

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Stream
from ctaflow.sim.errors import HardwareError

OPERANDS, COUNTS, OFFSETS = range(1, 5), range(5, 7), range(7, 11)
"""The ids of a graph's tensors. A ragged one has counts of queries and keys, and offsets of each operand."""
_KEPT_GRAPHS = 8192
"""Enough for every chunk of a long prompt, so that each layer reuses the graphs of the layer before."""


class Shape(NamedTuple):
    """What a graph is built for. Each tuple is for the queries, keys, values and output, in that order."""

    heads: tuple[int, ...]
    widths: tuple[int, ...]
    pitches: tuple[int, ...]
    scale: float
    window: int | None
    requests: int = 1
    queries: int = 0
    keys: int = 0
    """The keys of each request. Under `ragged`, this and the two before are only the most that there are."""
    key_stride: int = 0
    """The number of rows from one request's first key to the next's."""
    ragged: bool = False


def version(library: Any) -> str:
    return str(library.backend_version_string())


@functools.cache
def handle_for(driver: Driver, stream: Stream) -> int:
    library = driver.library("cudnn")
    with driver.on(stream.gpu):
        handle: int = library.create_handle()
        library.set_stream(handle=handle, stream=stream.handle)
    return handle


@functools.lru_cache(_KEPT_GRAPHS)
def graph_for(driver: Driver, gpu: int, shape: Shape) -> Any:
    """Builds the graph in which each request's last query sees its last key."""
    library = driver.library("cudnn")
    types = library.data_type
    rows = shape.queries, shape.keys, shape.keys, shape.queries
    strides = shape.queries, shape.key_stride, shape.key_stride, shape.queries
    *inputs, (dimensions, output_strides) = (
        ([shape.requests, heads, count, width], [stride * pitch, width, pitch, 1])
        for heads, count, stride, width, pitch in zip(
            shape.heads, rows, strides, shape.widths, shape.pitches, strict=True
        )
    )
    with driver.on(gpu):
        graph = library.pygraph(
            io_data_type=types.BFLOAT16,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=handle_for(driver, home_stream(driver, gpu)),
        )

        def table(uid: int, length: int, data_type: Any) -> Any:
            tensor = graph.tensor(dim=[length, 1, 1, 1], stride=[1, 1, 1, 1], data_type=data_type)
            tensor.set_uid(uid)
            return tensor

        operands, lengths = [graph.tensor(dim=dim, stride=stride) for dim, stride in inputs], {}
        if shape.ragged:
            queries, keys = (table(uid, shape.requests, types.INT32) for uid in COUNTS)
            lengths = {"use_padding_mask": True, "seq_len_q": queries, "seq_len_kv": keys}
            for uid, operand in zip(OFFSETS, operands, strict=False):
                operand.set_ragged_offset(table(uid, shape.requests + 1, types.INT64))
        square = shape.queries == shape.keys and not shape.ragged
        output, _ = graph.sdpa(
            *operands,
            diagonal_alignment=getattr(library.diagonal_alignment, "TOP_LEFT" if square else "BOTTOM_RIGHT"),
            diagonal_band_left_bound=shape.window if shape.window and shape.window < shape.keys else None,
            diagonal_band_right_bound=0,
            attn_scale=shape.scale,
            generate_stats=False,
            **lengths,
        )
        output.set_output(True).set_dim(dimensions).set_stride(output_strides)
        if shape.ragged:
            output.set_ragged_offset(table(OFFSETS[-1], shape.requests + 1, types.INT64))
        for uid, operand in zip(OPERANDS, (*operands, output), strict=True):
            operand.set_uid(uid)
        try:
            graph.build([library.heur_mode.A, library.heur_mode.FALLBACK])
        except (library.cudnnGraphNotSupportedError, RuntimeError) as error:
            raise HardwareError(
                f"cuDNN {version(library)} has no attention for {shape.queries} queries on {shape.keys} "
                f"keys, with heads of {shape.widths[0]}: {error}"
            ) from error
    return graph
