"""Chooses which of its loads our tuned GEMM marks as the first to leave L2."""

import math
from typing import NamedTuple

from ctaflow.sim.arrays import Quantity, choose, larger
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.gemm_grid import GemmGrid

_USABLE_L2_SHARE = 0.72
"""The share of L2 that kept weights and a wave's rows can use. Each half copies some of the other."""
_LEAST_KEPT_SHARE = 0.3


class Eviction(NamedTuple):
    """What a tuned GEMM marks as evict-first. The kernel follows this, and the models count on it."""

    kept_bytes: Quantity
    """The weights that stay in L2 because all others are marked. It is infinite if none are marked."""
    drops_source: Quantity
    """Whether the last wave that reads some rows of the input marks them too."""


def plan_eviction(gemm: GemmGrid, rows: Span, fed: bool, l2_bytes_per_sm: Quantity) -> Eviction:
    """Returns what a launch on these rows marks as evict-first.

    Weights that cycle through a cache too small for them always miss, unless most are marked so that the rest
    stay. But a second cluster that reads marked weights in the same wave may miss too, which pays only if a
    third of them stay. Input rows are marked only if L2 has room to hold them until their last reader. Large
    weights that one cluster reads once are all marked, which leaves L2 to the rows.
    """
    l2_bytes = l2_bytes_per_sm * gemm.sms
    wave_rows = larger(gemm.walked_band(fed), gemm.sms / gemm.grid_columns)
    wave_bytes = wave_rows * gemm.tile.m * (gemm.k + gemm.columns.size) * gemm.itemsize
    room_bytes = _USABLE_L2_SHARE * l2_bytes - wave_bytes
    kept_bytes = larger(room_bytes, _LEAST_KEPT_SHARE * l2_bytes)
    readers = wave_rows / gemm.cluster
    weight_bytes = gemm.n * gemm.k * gemm.itemsize
    pays = choose(3 * kept_bytes >= weight_bytes, readers <= 2, readers <= 1)
    marks = pays & (gemm.grid_rows(rows) > wave_rows) & (gemm.kernel == "tuned")
    streams = (gemm.grid_rows(rows) <= gemm.cluster) & (weight_bytes > _LEAST_KEPT_SHARE * l2_bytes)
    unless_kept = choose(streams & (gemm.kernel == "tuned"), 0.0, math.inf)
    return Eviction(choose(marks, kept_bytes, unless_kept), marks & (room_bytes >= kept_bytes))
