"""Launches cuDNN's causal attention.

A step whose requests are known ahead gets graphs for their exact numbers of queries and keys, as a padding
mask slows attention and no serving engine pays for one. Building a graph takes tens of milliseconds, though.
So a prepared model, whose requests change with every call, gets ragged graphs that read them from the GPU,
unless our own kernel can stand in.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Any

import numpy as np

from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.cuda.small_kernels import THREADS, VECTOR, load_kernel, rows_argument
from ctaflow.runtime.launchers.cudnn_graphs import COUNTS, OFFSETS, OPERANDS, Shape, graph_for, handle_for
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention
from ctaflow.sim.ops.attention import BLOCK, CudnnAttention

_RAGGED_REQUESTS = (1, 8, 32)
"""The numbers of requests for which ragged graphs are built, besides the most that a step may have."""
_ORDERING_CTAS = 256


def load_attention(context: Context, op: CudnnAttention) -> Bind:
    node, table, buffers = op.anchor(Attention), context.step_table, context.buffers
    if node.chunked:
        raise InputError("attention in fixed chunks can be predicted, but cuDNN has no mask for it")
    calls = context.library(_CudnnCalls)

    def bind(call: Call) -> list[Enqueue]:
        (queries, *_), (output,) = context.views(op, call)
        every_key = Span(-buffers.past_rows, buffers[op.sources[1].buffer].rows)
        keys, values = (buffers.view(source, every_key, call.tokens) for source in op.sources[1:])
        operands = queries, keys, values, output
        shape = Shape(
            heads=(node.heads, node.kv_heads, node.kv_heads, node.heads),
            widths=(node.head_dim, node.head_dim, node.value_dim, node.value_dim),
            pitches=tuple(int(matrix.pitch) for matrix in operands),
            scale=node.scale,
            window=node.window,
        )
        if table.varies:
            return _ragged(context, op, call, shape, operands)
        ordering = [_order_keys(context, op, call, operands, [0] * 6)] if table.packing.has_gaps else []
        return [
            *ordering,
            *(calls.exact(call.stream, *each) for each in _equal_parts(context, call, shape, operands)),
        ]

    return bind


def _equal_parts(
    context: Context, call: Call, shape: Shape, operands: Sequence[Matrix]
) -> Iterator[tuple[Shape, list[int]]]:
    """Yields a shape and its operands' addresses for each run of requests that have the same positions."""
    batch, key_starts = context.plan.workload.batch, context.step_table.packing.key_starts
    key_stride = int(key_starts[1] - key_starts[0]) if batch.requests > 1 else 0

    def positions(piece: tuple[int, Span]) -> Span:
        request, rows = piece
        return rows.shifted(batch.cached - request * batch.new_tokens)

    for own, pieces in groupby(batch.pieces(call.rows), positions):
        (request, rows), *others = pieces
        query_top, key_top = rows.start - call.rows.start, key_starts[request] + context.buffers.past_rows
        tops = query_top, key_top, key_top, query_top
        sizes = {"queries": int(own.size), "keys": int(own.stop), "key_stride": key_stride or int(own.stop)}
        addresses = [int(each.cut(Span(top, top)).address) for each, top in zip(operands, tops, strict=True)]
        yield shape._replace(requests=1 + len(others), **sizes), addresses  # type: ignore[arg-type]


def _ragged(
    context: Context, op: CudnnAttention, call: Call, shape: Shape, operands: Sequence[Matrix]
) -> list[Enqueue]:
    """Prepares a launch that takes the smallest ragged graph that holds the step, once that is known."""
    driver, table, calls, stream = (
        context.driver,
        context.step_table,
        context.library(_CudnnCalls),
        call.stream,
    )
    keys = _power_of_two(operands[1].rows)
    shape = shape._replace(keys=keys, key_stride=keys, ragged=True)
    counts = (*_RAGGED_REQUESTS, table.slots)
    graphs, workspace = calls.ragged(stream, shape, counts, _power_of_two(call.rows.size))
    tables = calls.tables(stream, table.slots)
    given = dict(
        zip((*OPERANDS, *COUNTS, *OFFSETS), [int(m.address) for m in operands] + tables, strict=True)
    )
    handle = handle_for(driver, stream)

    def attend() -> None:
        packing = table.packing
        requests = next(count for count in counts if count >= len(packing.counts))
        longest = _power_of_two(min(int(packing.counts.max()), call.rows.size))
        graphs[requests, longest].execute(given, workspace.address, handle)

    return [_order_keys(context, op, call, operands, tables), driver.bind(stream.gpu, attend)]


def _order_keys(
    context: Context, op: CudnnAttention, call: Call, operands: Sequence[Matrix], tables: Sequence[int]
) -> Enqueue:
    """Prepares the kernel that puts each request's keys in one piece, and fills any ragged `tables`."""
    table, (_, keys, values, _) = context.step_table, operands
    # Under context parallelism, the rows before the device's own have come from other devices.
    is_first = call.rows.start == op.share.rows(call.tokens).start
    first_new_row = op.sources[1].share.rows(call.tokens).start if is_first else call.rows.start
    slots, vectors = table.slots * table.varies, (keys.columns // VECTOR, values.columns // VECTOR)
    arguments: list[Argument] = [
        *map(np.uint64, (table.header, table.requests, table.rows)),
        *map(rows_argument, (keys, values)),
        np.array([*call.rows, first_new_row, context.buffers.past_rows, slots, *vectors], np.int32),
        np.array([*tables, *(matrix.pitch for matrix in operands)], np.int64),
    ]
    kernel = load_kernel(context.driver, call.stream.gpu, "cache.cu", "order_keys")
    return context.driver.launch(call.stream, kernel, _ORDERING_CTAS, THREADS, arguments)


def _power_of_two(rows: int) -> int:
    """Rounds a number of rows up to a power of two, and to one tile at least."""
    return max(1 << (int(rows) - 1).bit_length(), BLOCK)


class _CudnnCalls:
    """Owns the workspaces and tables of one case's calls to cuDNN, so that no call allocates."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._workspace = functools.cache(lambda stream, size: driver.allocate(stream.gpu, size))
        self._tables: dict[Stream, Memory] = {}
        self._ragged: dict[object, tuple[dict[tuple[int, int], Any], Memory]] = {}

    def exact(self, stream: Stream, shape: Shape, addresses: Sequence[int]) -> Enqueue:
        driver, graph = self._driver, graph_for(self._driver, stream.gpu, shape)
        workspace, given = (
            self._workspace(stream, graph.get_workspace_size()),
            zip(OPERANDS, addresses, strict=True),
        )
        return driver.bind(
            stream.gpu, graph.execute, dict(given), workspace.address, handle_for(driver, stream)
        )

    def ragged(
        self, stream: Stream, shape: Shape, counts: Sequence[int], most_queries: int
    ) -> tuple[dict[tuple[int, int], Any], Memory]:
        """Returns the ragged graphs by their most requests and queries, and a workspace for them all."""
        if (key := (stream, shape, most_queries)) not in self._ragged:
            lengths = [BLOCK << power for power in range((most_queries // BLOCK).bit_length())]
            graphs = {
                (count, length): graph_for(
                    self._driver, stream.gpu, shape._replace(requests=count, queries=length)
                )
                for count, length in product(counts, lengths)
            }
            size = max(graph.get_workspace_size() for graph in graphs.values())
            self._ragged[key] = graphs, self._workspace(stream, size)
        return self._ragged[key]

    def tables(self, stream: Stream, slots: int) -> list[int]:
        """Returns the addresses of the stream's ragged tables, in the order of `COUNTS` and `OFFSETS`."""
        size, count = 16 * (slots + 1), len(COUNTS) + len(OFFSETS)
        if stream not in self._tables:
            self._tables[stream] = self._driver.allocate(stream.gpu, count * size)
        return [self._tables[stream].address + index * size for index in range(count)]
