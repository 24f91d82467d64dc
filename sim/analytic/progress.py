"""A stage of a pipeline: when it has done some marked rows, given when their input arrives.

    done(j) = max over i <= j of arrival(i) + (time for the tiles from mark i to mark j)

The maximum lies at the first rows if a stage is slower than what feeds it, and near the last if it is faster.
So a few marks at both ends stand for all rows. Arrays here have an axis of marks ahead of the levels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ctaflow.sim.analytic.costs import Costs
from ctaflow.sim.analytic.waves import Waves
from ctaflow.sim.arrays import Floats
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.tiled import Tiled

_BANDS_FROM_THE_END = np.array([6, 3, 2, 1, 0])


def marks_of(stages: Sequence[Tiled], costs: Costs) -> Span:
    """Returns the marks, which are the spans of rows at which the stages' progress is worked out.

    They are the first rows to be released, the first rows of some of the last bands, and the last rows.
    """
    step_rows, height = costs.rows, max(op.tile_shape[0] for op in stages)
    from_the_end = _BANDS_FROM_THE_END.reshape(-1, *[1] * costs.levels.zero.ndim)
    band_rows = height * stages[0].band
    size = band_rows if stages[0].release == "band" else height
    late = np.maximum((step_rows - 1) // band_rows - from_the_end, 0) * band_rows
    tops = np.concatenate([0 * late[:1], late, 0 * late[:1] + (step_rows - 1) // size * size])
    return Span(tops.astype(float), np.minimum(tops + size, step_rows).astype(float))


@dataclass(eq=False)
class Progress:
    waves: Waves
    done: Floats
    """The time at which the stage has signalled each mark's rows."""


def progress(
    costs: Costs, waves: Waves, marks: Span, start: Floats, producers: Mapping[Progress, int]
) -> Progress:
    """Returns when a stage that is launched at `start` finishes each mark.

    `producers` maps each producer's Progress to the first column of this stage's input that it writes.
    """
    first, past = waves.tiles_around(marks)
    if not producers:
        return Progress(waves, start + waves.time(past, waves.tiles))
    arrival = reduce(np.maximum, (_arrival(costs, waves, marks, *each) for each in producers.items()))
    # A wave holds no more of the later tiles than a wave of its producers has released.
    released = (
        max(each.waves.wave_rows for each in producers) // waves.op.tile_shape[0] * waves.op.grid_columns
    )
    done = []
    for j, end in enumerate(past):
        tiles = np.maximum(end - first[: j + 1], 1)
        taken = waves.time(tiles, np.minimum(waves.tiles - first[: j + 1], tiles + released))
        done.append((arrival[: j + 1] + taken).max(axis=0))
    return Progress(waves, np.maximum(np.stack(done), start + waves.time(past, past)))


def _arrival(costs: Costs, consumer: Waves, marks: Span, fed_by: Progress, column: int) -> Floats:
    """Returns when the consumer could start on each mark's rows and never wait for this producer again."""
    op, producer, done = consumer.op, fed_by.waves, fed_by.done
    steps = producer.op.handover(costs.system, op, producer.sending.latency_us)
    delay = costs.levels(fences=steps.visibility_us + steps.prologue_us * (op.kernel != "classical"))
    if ahead := op.rows_ahead(costs.plan.workload.rows):  # Those rows come at the producer's mean pace.
        done = done + (done[-1] - done) * np.minimum(ahead / np.maximum(costs.rows - marks.stop, 1), 1)
    if op.starts_by_ranges:
        done = done - _head_start(producer, consumer, marks, column)
    arrival: Floats = done + delay
    return arrival


def _head_start(producer: Waves, consumer: Waves, marks: Span, column: int) -> Floats:
    """Returns how long before the producer finishes each mark a consumer can start on it by K ranges.

    The consumer needs each of the producer's waves only once it has used the columns that come before.
    """
    source, columns, sms = consumer.op.sources[0].columns, producer.op.columns, producer.op.sms
    past = producer.tiles_around(marks).stop
    first, last_wave = (np.floor((past - 1) / size) * size for size in (producer.band_tiles, sms))
    # The first wave on these rows, the last but one and the last, along a further axis.
    tile = np.maximum(first, np.stack([first, last_wave - sms, last_wave]))
    before = column + columns.size * (tile - first) / (past - first)
    lead = producer.time(past, producer.tiles) - producer.time(tile + 1, producer.tiles)
    head: Floats = (lead + before / source.size * consumer.full.time).min(axis=0)
    return head
