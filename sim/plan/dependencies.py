"""Tile order and dependency arrays: the one source of both for the simulator and the runtime.

Consumer tiles that become ready together form a *group*, and share one counter of the scoreboard. A group of
one tile is the paper's scheme; a row or a band of a GEMM needs one atomic for each tile and not hundreds.

A GEMM that starts by K ranges takes its tiles in their planned order, ready or not. Its groups are then the
ranges of each row of tiles, one for each column of its producers' tiles.
"""

from dataclasses import dataclass

import numpy as np

from ctaflow.sim.arrays import Ints, ceil_div
from ctaflow.sim.errors import InputError
from ctaflow.sim.operations import Tiled, UserStage
from ctaflow.sim.plan.plan import Plan


@dataclass(frozen=True)
class Feed:
    """One producer's dependency array towards one consumer, and the scoreboard that lives with it."""

    producer: str
    offsets: Ints
    groups: Ints
    """Producer tile t counts towards `groups[offsets[t]:offsets[t + 1]]`."""
    counts: Ints
    """For each group, the number of this producer's tiles that it waits for. It may be zero."""


@dataclass(frozen=True)
class Intake:
    """How an operation's work queue fills: a group enters once every feed has counted it down."""

    offsets: Ints
    tiles: Ints
    """Group g enters as `tiles[offsets[g]:offsets[g + 1]]`, in that order."""
    feeds: tuple[Feed, ...]
    """Empty for a source, whose queue is prefilled with `tiles`."""
    range_ends: tuple[int, ...] = ()
    """The column at which each K range ends, if it starts by ranges. Its queue is then prefilled too, and
    range i of tile row r is group `r * len(range_ends) + i`."""

    @property
    def groups(self) -> int:
        return len(self.feeds[0].counts) if self.feeds else len(self.offsets) - 1


def tile_order(rows: int, columns: int, band: int) -> Ints:
    """Tile ids band by band, and within a band column by column."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.lexsort((row, column, row // band)).astype(np.int64)


def intake(plan: Plan, op: Tiled, tokens: int) -> Intake:
    """The order of its tiles, and what each waits for, in a run on this many tokens."""
    producers = [plan.operations[name] for name in plan.producers[op.name]]
    tiled = [producer for producer in producers if isinstance(producer, Tiled)]
    if isinstance(op, UserStage) and tiled:
        return _derived(op, tiled, tokens)
    return _by_rows(op, tiled, tokens)


def sink(op: Tiled, tokens: int) -> Intake:
    """The queue that a stage with no consumer signals into: that of a next stage just like it."""
    return _by_rows(op, [op], tokens)


def tile_boxes(op: Tiled, tokens: int) -> Ints:
    """What each tile writes: first row, row past the last, first column, column past the last."""
    (height, width), columns = op.tile_shape, op.targets[0].columns
    row, column = np.divmod(np.arange(op.grid_rows(tokens) * op.grid_columns), op.grid_columns)
    top, left = row * height, columns.start + column * width
    return np.stack([top, np.minimum(top + height, tokens), left, np.minimum(left + width, columns.stop)], 1)


def _by_rows(op: Tiled, producers: list[Tiled], tokens: int) -> Intake:
    """The closed form for a consumer that reads whole rows, as a GEMM does."""
    rows, columns = op.grid_rows(tokens), op.grid_columns
    band = op.walked_band(fed=bool(producers))
    offsets = np.minimum(np.arange(ceil_div(rows, band) + 1) * band, rows) * columns
    written = [tile_boxes(producer, tokens) for producer in producers]
    by_ranges = bool(producers) and op.starts_by_ranges
    ends = np.unique(np.concatenate([boxes[:, 3] for boxes in written])) if by_ranges else np.empty(0, int)
    height, across = op.tile_shape[0] * (1 if by_ranges else band), max(len(ends), 1)
    feeds = []
    for producer, boxes in zip(producers, written, strict=True):
        first, past = boxes[:, 0] // height, ceil_div(boxes[:, 1], height)
        tile, step = _expand(past - first)
        group = (first[tile] + step) * across + np.searchsorted(ends, boxes[tile, 3])
        feeds.append(_feed(producer, tokens, tile, group, int(ceil_div(tokens, height)) * across))
    range_ends = tuple((ends - op.sources[0].columns.start).tolist())
    return Intake(offsets, tile_order(rows, columns, band), tuple(feeds), range_ends)


def _derived(op: UserStage, producers: list[Tiled], tokens: int) -> Intake:
    """The general form: a group for each tile, fed by the tiles whose boxes meet the box that it reads."""
    written = tile_boxes(op, tokens)
    read = np.asarray(op.user.reads(written.copy())) if op.user.reads else written
    if read.shape != written.shape or read.dtype.kind not in "iu":
        raise InputError(
            f"reads of kernel {op.user.name!r} must return one box of four integers for each tile, "
            f"shape {written.shape}, not {read.dtype} of shape {read.shape}"
        )
    read = read.astype(np.int64)
    feeds = []
    for producer in producers:
        (height, width), columns = producer.tile_shape, producer.targets[0].columns
        top, rows = _touched(read[:, :2].clip(0, tokens), height)
        left, across = _touched(read[:, 2:].clip(columns.start, columns.stop) - columns.start, width)
        group, step = _expand(rows * across)
        down, right = np.divmod(step, across[group])
        tile = (top[group] + down) * producer.grid_columns + left[group] + right
        feeds.append(_feed(producer, tokens, tile, group, len(read)))
    return Intake(np.arange(len(read) + 1), np.arange(len(read)), tuple(feeds))


def _touched(spans: Ints, size: int) -> tuple[Ints, Ints]:
    """The first tile of this size that each span touches, and how many it touches."""
    first = spans[:, 0] // size
    return first, np.where(spans[:, 1] > spans[:, 0], ceil_div(spans[:, 1], size) - first, 0)


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Every pair (i, j) with j below `counts[i]`."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _feed(producer: Tiled, tokens: int, tile: Ints, group: Ints, groups: int) -> Feed:
    per_tile = np.bincount(tile, minlength=producer.grid_rows(tokens) * producer.grid_columns)
    offsets = np.concatenate(([0], np.cumsum(per_tile)))
    return Feed(
        producer.name, offsets, group[np.argsort(tile, kind="stable")], np.bincount(group, minlength=groups)
    )
