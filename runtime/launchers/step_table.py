"""Keeps a step's Packing in GPU memory, as `step.cuh` lays it out. So no launch depends on the requests."""

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Stream
from ctaflow.runtime.cuda.staging import Staging
from ctaflow.runtime.launchers.packing import Packing, whole_blocks

_FIELDS = 4
_ENTRY_BYTES = 4 * _FIELDS
"""The size of the structs `StepHeader`, `StepRequest` and `StepRow`."""


class StepTable:
    """Holds a header, an entry for each of up to `slots` requests, and an entry for each row."""

    def __init__(self, driver: Driver, gpu: int, packing: Packing, slots: int, *, varies: bool) -> None:
        self.packing, self.slots = packing, slots
        self.varies = varies
        """Whether `write` will give it other requests. If not, launches may be packed for these alone."""
        entries = self._entries(packing)
        self._staging = Staging(driver, gpu, entries.nbytes)
        driver.write(self._staging.memory, entries)
        self.header = self._staging.memory.address
        self.requests = self.request(0)
        self.rows = self.request(slots)

    def request(self, slot: int) -> int:
        """Returns the address of a request's entry."""
        return self.header + _ENTRY_BYTES * (1 + slot)

    def row(self, row: int) -> int:
        """Returns the address of a row's entry."""
        return self.rows + _ENTRY_BYTES * row

    def write(self, stream: Stream, packing: Packing) -> None:
        """Enqueues the upload of another step, which has no more rows than the first."""
        self.packing = packing
        self._staging.upload(stream, self._entries(packing))

    def _entries(self, packing: Packing) -> NDArray[np.int32]:
        """Lays the table out. It has whole tiles of rows, and an unused slot stands for row 0.

        The GPUs wait for this, and for a few requests a loop is quicker than NumPy's helpers.
        """
        rows, starts, counts = whole_blocks(packing.rows), packing.starts.tolist(), packing.counts.tolist()
        entries = np.zeros((1 + self.slots + rows, _FIELDS), np.int32)
        header, requests, by_row = entries[0], entries[1 : 1 + self.slots], entries[1 + self.slots :]
        header[:3] = len(starts), packing.has_gaps, starts[-1] + counts[-1]
        fields = starts, [*starts[1:], rows], counts, packing.cached.tolist(), packing.key_starts.tolist()
        for slot, (start, stop, count, cached, key_start) in enumerate(zip(*fields, strict=True)):
            requests[slot] = start, start + count - 1, cached, key_start
            by_row[start:stop] = cached - start, start, cached, min(key_start + cached, 0)
        by_row[:, 0] += np.arange(rows, dtype=np.int32)
        return entries
