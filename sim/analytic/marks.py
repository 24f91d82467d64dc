"""The few rows at which a pipeline's progress is worked out, and where they stand in a stage's queue."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ctaflow.sim.analytic.cases import TINY
from ctaflow.sim.arrays import Floats, Ints, Quantity, ceil_div
from ctaflow.sim.operations import Tiled, TiledGemm
from ctaflow.sim.plan.plan import Plan

_SHARES = np.array([0, 0, 0.5, 1, 1, 1])[:, None]
_OFFSETS = np.array([0, 1, 0, -2, -1, 0])[:, None]
"""Mark i lies `_OFFSETS[i]` steps past the share `_SHARES[i]` of all steps."""


class Pairs(NamedTuple):
    """Every mark with itself and with each earlier one, in the order of the later.

    One case takes all pairs in one call. Many go mark by mark, which keeps their arrays in the cache.
    """

    later: Ints
    earlier: Ints
    offsets: Ints
    """Where the pairs of each later mark begin."""

    def apply(self, function: Callable[[Floats, Floats], Floats], earlier: Floats, later: Floats) -> Floats:
        """For each pair, a function of one value of its earlier mark and one of its later."""
        if later.shape[1] == 1:
            return function(earlier[self.earlier], later[self.later])
        return np.concatenate([function(earlier[: mark + 1], later[mark]) for mark in range(len(later))])

    def latest(self, starts_us: Floats, spans_us: Floats) -> Floats:
        """For each mark, the latest over its pairs of the earlier mark's start plus the pair's span."""
        if starts_us.shape[1] == spans_us.shape[1] == 1:
            return np.maximum.reduceat(starts_us[self.earlier] + spans_us, self.offsets)
        by_mark = np.split(spans_us, self.offsets[1:])
        return np.stack([(starts_us[: len(spans)] + spans).max(axis=0) for spans in by_mark])


@cache
def pairs_of(marks: int) -> Pairs:
    later, earlier = np.tril_indices(marks)
    return Pairs(later, earlier, np.flatnonzero(earlier == 0))


def queue_band(plan: Plan, op: Tiled) -> int:
    """Tile rows that enter its queue together, and are walked column by column."""
    fed = bool(plan.producers[op.name])
    return op.walked_band(fed) if isinstance(op, TiledGemm) or not fed else 1


def group_rows(plan: Plan, op: Tiled) -> int:
    """Rows of its input that it waits for at a time."""
    return queue_band(plan, op) * op.tile_shape[0]


def marked_rows(plan: Plan, tokens: Quantity, ops: Sequence[Tiled]) -> Floats:
    """By mark and case. A step is a band or a wave of the first stage, whichever is more."""
    source = ops[0]
    band_rows = source.band * source.tile_shape[0]
    bands_a_step = max(source.sms / (source.band * source.grid_columns), 1.0)
    last_step = np.ceil(source.grid_rows(tokens) / source.band / bands_a_step - TINY) - 1
    steps = np.minimum(np.maximum(np.floor(last_step * _SHARES) + _OFFSETS, 0), last_step)
    first_rows = np.floor(steps * bands_a_step + TINY) * band_rows
    if bands_a_step > 1:
        last_band = np.full_like(first_rows[:1], (ceil_div(tokens, band_rows) - 1) * band_rows)
        first_rows = np.concatenate([first_rows, last_band])
    marks: Floats = np.minimum(first_rows + band_rows, tokens) - 1
    if any(group_rows(plan, op) < band_rows for op in ops):
        # Such a stage can start on the first row of a band before it has the last.
        marks = np.concatenate([first_rows, marks])
    return np.sort(marks, axis=0)


def queue_range(
    plan: Plan, op: Tiled, tokens: Quantity, marks: Floats, needed_rows: int
) -> tuple[Floats, Floats]:
    """For each mark: the tiles ahead of its group, and those that release it in groups of `needed_rows`."""
    band, height, columns = queue_band(plan, op), op.tile_shape[0], op.grid_columns

    ahead = np.floor(marks / (band * height)) * (band * columns)
    rows = np.ceil(np.minimum((np.floor(marks / needed_rows) + 1) * needed_rows, tokens) / height)
    # A row is whole only once the walk has reached the last column of its band.
    walked_rows = np.minimum(np.ceil(rows / band) * band, op.grid_rows(tokens))
    return ahead, walked_rows * (columns - 1) + rows


def marked_waves(
    plan: Plan, op: Tiled, tokens: Quantity, marks: Floats, needed_rows: int
) -> tuple[Floats, Floats, Floats]:
    """The first, the last but one and the last wave on the last band that a consumer needs for each mark.

    Returns the tiles ahead of each wave, the band's share of the columns among those, and the tiles needed.
    """
    last_rows = np.minimum((np.floor(marks / needed_rows) + 1) * needed_rows, tokens) - 1
    ahead, through = queue_range(plan, op, tokens, last_rows, needed_rows)
    band_rows = np.minimum(queue_band(plan, op), op.grid_rows(tokens) - ahead / op.grid_columns)
    last = np.floor((through - 1) / op.sms)
    first = np.minimum(np.floor((ahead + band_rows - 1) / op.sms), last)
    earlier = np.stack([first, np.maximum(last - 1, first), last]) * op.sms
    return earlier, np.floor(np.maximum(earlier - ahead, 0) / band_rows) / op.grid_columns, through
