"""What a tuned GEMM marks as the first to leave L2. The kernel follows it, and the models count on it."""

import math
from typing import NamedTuple

from ctaflow.sim.arrays import Quantity, choose, larger
from ctaflow.sim.operations import TiledGemm

_USABLE_SHARE = 0.72
"""Of L2, for kept weights and a wave's rows. Each half of L2 holds copies of some of the other's lines."""
_LEAST_KEPT_SHARE = 0.3


class Eviction(NamedTuple):
    kept_bytes: Quantity
    """Of its weights, which stay because the rest only pass through. Infinite if none are marked."""
    drops_source: Quantity
    """Whether the last wave that reads some rows of the input marks them too."""


def eviction(
    op: TiledGemm, tokens: Quantity, fed: bool, element_bytes: int, l2_bytes_per_sm: Quantity
) -> Eviction:
    """Weights that go round and round a cache too small for them always miss, unless most only pass through.

    But a second cluster that reads them in the same wave may then miss too, which pays only if a third of
    them is kept. Likewise, marked rows that L2 has little room for would be gone before their last reader.
    """
    l2_bytes = l2_bytes_per_sm * op.sms
    wave_rows = larger(op.walked_band(fed), op.sms / op.grid_columns)
    room_bytes = _USABLE_SHARE * l2_bytes - wave_rows * op.tile.m * (op.k + op.columns.size) * element_bytes
    kept_bytes = larger(room_bytes, _LEAST_KEPT_SHARE * l2_bytes)
    readers = wave_rows / op.cluster
    pays = choose(3 * kept_bytes >= op.n * op.k * element_bytes, readers <= 2, readers <= 1)
    marks = pays & (op.grid_rows(tokens) > wave_rows) & (op.kernel == "tuned")
    return Eviction(choose(marks, kept_bytes, math.inf), marks & (room_bytes >= kept_bytes))
