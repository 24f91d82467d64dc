"""Copies the KV cache between a caller's arrays and a plan's buffers, with one kernel for all layers."""

from collections.abc import Sequence

import numpy as np

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Stream
from ctaflow.runtime.cuda.small_kernels import THREADS, VECTOR, load_kernel
from ctaflow.runtime.cuda.staging import Staging
from ctaflow.runtime.launchers.buffers import Buffers, without_replicas
from ctaflow.runtime.launchers.packing import Packing, whole_blocks
from ctaflow.sim.arrays import Ints, ceil_div
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.regions import Region
from ctaflow.sim.plan.plan import Plan

_VECTOR_BYTES = VECTOR * BF16_BYTES
_PIECE_WORDS = 6
"""The 64-bit words of the struct `Piece` of cache.cu."""
_CTA_VECTORS = 8 * THREADS
_MOST_CTAS = 2**14


class _Places:
    """Where some regions of the KV cache lie, as arrays with an entry for each region."""

    def __init__(self, plan: Plan, buffers: Buffers, regions: Sequence[Region]) -> None:
        numbers = {tensor.name: number for number, tensor in enumerate(plan.workload.graph.cache)}
        views = [buffers.view(region, Span(0, 0), 1) for region in regions]
        self.tensors = np.array([numbers[region.buffer.tensor] for region in regions])
        self._addresses = np.array([view.address for view in views])
        self._pitches = np.array([view.pitch // VECTOR for view in views])
        self.lefts, self.widths = np.array([(r.columns.start, r.columns.size) for r in regions]).T // VECTOR
        self.shares = [region.share for region in regions]

    def at(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the address of these rows in each region, and its pitch in vectors."""
        return self._addresses + _VECTOR_BYTES * rows * self._pitches, self._pitches


class CacheCopies:
    """Moves one plan's KV cache. A request's array for a tensor is dense, with a row for each token.

    The arguments `arrays` and `pasts` hold those arrays' addresses, by request and by tensor of the cache.
    """

    def __init__(self, driver: Driver, plan: Plan, buffers: Buffers, slots: int) -> None:
        self._driver, gpu, cache = driver, plan.devices[0].gpu, plan.workload.graph.cache
        self._widths = np.array([tensor.width // VECTOR for tensor in cache])
        cached = {tensor.name for tensor in cache}
        every = [buffer.region() for buffer in plan.buffers if buffer.tensor in cached]
        self._all, self._held = (
            _Places(plan, buffers, each) for each in (every, without_replicas(plan.cache))
        )
        size = 8 * _PIECE_WORDS * (2 * slots + 1) * len(every)
        self._tables = Staging(driver, gpu, size), Staging(driver, gpu, size)
        self._kernel = load_kernel(driver, gpu, "cache.cu", "copy_pieces")

    def copy_in(self, stream: Stream, packing: Packing, pasts: Ints) -> None:
        """Enqueues the copy of each past to its place, and zeroes what else attention will load with them."""
        places, tops = self._all, packing.key_starts[:, None]
        sources = self._in_arrays(pasts, places, 0), self._widths[places.tensors]
        past_stops = tops + packing.cached[:, None]
        first = -whole_blocks(-int(tops[0, 0]))
        gap_tops, gap_stops = np.vstack([[first], past_stops]), np.vstack([tops, [0]])
        pieces = [
            _pieces(places.at(top), source, stop - top, places.widths)
            for top, stop, source in ((tops, past_stops, sources), (gap_tops, gap_stops, (0, 0)))
        ]
        self._launch(stream, self._tables[0], pieces)

    def copy_out(self, stream: Stream, packing: Packing, pasts: Ints, arrays: Ints) -> None:
        """Enqueues the copy of each request's past, and then its new rows, to its arrays."""
        places, starts, cached = self._held, packing.starts[:, None], packing.cached[:, None]
        spans = {share: share.rows(packing.rows) for share in set(places.shares)}
        held_tops, held_stops = np.array([spans[share] for share in places.shares]).T
        tops, stops = np.maximum(starts, held_tops), np.minimum(starts + packing.counts[:, None], held_stops)
        targets = self._in_arrays(arrays, places, cached + tops - starts), self._widths[places.tensors]
        new = _pieces(targets, places.at(tops), stops - tops, places.widths)
        old = _pieces((arrays, self._widths), (pasts, self._widths), cached, self._widths)
        self._launch(stream, self._tables[1], [new, old])

    def _in_arrays(self, arrays: Ints, places: _Places, rows: Ints | int) -> Ints:
        """Returns where each place's columns start in these rows of each request's arrays."""
        addresses: Ints = arrays[:, places.tensors] + _VECTOR_BYTES * (
            rows * self._widths[places.tensors] + places.lefts
        )
        return addresses

    def _launch(self, stream: Stream, table: Staging, parts: Sequence[Ints]) -> None:
        pieces = np.concatenate(parts)
        table.upload(stream, pieces)
        largest = int((pieces[:, -2] * pieces[:, -1]).max())
        ctas = int(min(ceil_div(largest, _CTA_VECTORS), ceil_div(_MOST_CTAS, len(pieces))))
        arguments = np.uint64(table.memory.address), np.uint32(ctas)
        self._driver.launch(stream, self._kernel, ctas * len(pieces), THREADS, arguments)()


def _pieces(target: tuple[object, object], source: tuple[object, object], rows: Ints, columns: Ints) -> Ints:
    """Returns the structs `Piece` that have any rows. Each end is an address and a pitch."""
    fields = np.broadcast_arrays(*map(np.asarray, (*target, *source, rows, columns)))
    pieces = np.stack(fields, axis=-1).reshape(-1, _PIECE_WORDS)
    kept: Ints = pieces[pieces[:, -2] > 0]
    return kept
