"""Says where each request of a step lies: its new tokens among the rows, and its past in the KV cache.

A buffer of the KV cache has a row for each row of the step. Ahead of those, at negative rows, it has room for
the requests' pasts. A lone request's past ends at row 0, so that all its keys are in one piece. In a batch
each past is followed by a gap, into which cuDNN's launcher copies the request's new rows, so that its
keys are in one piece too.
"""

from typing import NamedTuple

import numpy as np

from ctaflow.sim.arrays import Ints
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.ops.attention import BLOCK


class Packing(NamedTuple):
    """The requests of one step, in the order of their rows. Rows that no request has are padding."""

    rows: int
    starts: Ints
    """Each request's first row."""
    counts: Ints
    """The number of each request's new tokens."""
    cached: Ints

    @classmethod
    def of(cls, batch: Batch) -> "Packing":
        counts, cached = (np.full(batch.requests, each) for each in (batch.new_tokens, batch.cached))
        return cls(batch.rows, np.arange(batch.requests) * batch.new_tokens, counts, cached)

    @property
    def has_gaps(self) -> bool:
        return len(self.starts) > 1 and bool(self.cached.any())

    @property
    def key_starts(self) -> Ints:
        """The row of the KV cache at which each request's first token lies, if its keys are in one piece."""
        if not self.has_gaps:
            return self.starts - self.cached
        starts: Ints = -np.cumsum((self.cached + self.counts)[::-1])[::-1]
        return starts

    @property
    def past_rows(self) -> int:
        """The room that the pasts take ahead of row 0, in whole blocks of keys."""
        return whole_blocks(max(-int(self.key_starts[0]), 0))

    @property
    def last_rows(self) -> Ints:
        return self.starts + self.counts - 1

    def cache_rows(self, request: int) -> Ints:
        """Returns the rows of the KV cache that hold a request's past, and then its new tokens."""
        past, new = np.arange(self.cached[request]), np.arange(self.counts[request])
        return np.concatenate([self.key_starts[request] + past, self.starts[request] + new])

    def owners(self, rows: Ints) -> Ints:
        """Returns the request of each of these rows. Padding continues the request before it."""
        return np.searchsorted(self.starts, rows, "right") - 1

    def positions(self, rows: Ints) -> Ints:
        """Returns the position of each of these rows in its request, counting the cached tokens."""
        return rows + (self.cached - self.starts)[self.owners(rows)]


def whole_blocks(rows: int) -> int:
    return rows + -rows % BLOCK
