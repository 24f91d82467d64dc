"""Measured replays of a pool's traffic, each beside its prediction."""

import math
from collections.abc import Sequence

from ctaflow.reports.blocks import Block, Column, Paragraph, Table
from ctaflow.reports.replaying import MeasuredReplay
from ctaflow.reports.views.capacity_verdict import digits, duration
from ctaflow.sim.pool.replay import Replay

_KEY = (
    "Each layout got the first requests of the traffic in real time, from an idle start. Its prediction here "
    "is for the same requests, and its error is the predicted time over the measured one."
)
_TIMES = ("p50", "p99")


def replay_blocks(replays: Sequence[MeasuredReplay]) -> list[Block]:
    columns = [Column("layout", "name"), Column("requests/s"), Column("requests", optional=True)]
    for name in _TIMES:
        columns += [Column(f"measured {name}"), Column("predicted"), Column("error")]
    rows = [_row(each, each.measured) for each in replays if each.measured]
    notes = [Paragraph(f"{each.result.name}: {note}", "warning") for each in replays for note in each.notes]
    return [Table(columns, rows), Paragraph(_KEY, "note"), *notes] if rows else [*notes]


def _row(replay: MeasuredReplay, measured: Replay) -> list[str]:
    cells = [replay.result.name, digits(measured.rate), f"{replay.requests:,}"]
    for name in _TIMES:
        measured_us, predicted_us = (getattr(each, f"{name}_us") for each in (measured, replay.predicted))
        error = f"{predicted_us / measured_us - 1:+.0%}" if math.isfinite(measured_us) else "-"
        cells += [duration(measured_us), duration(predicted_us), error]
    return cells


def replay_data(replay: MeasuredReplay) -> dict[str, object]:
    def times(each: Replay) -> dict[str, float]:
        return {
            name: getattr(each, name)
            for name in ("mean_us", "p50_us", "p99_us", "queueing_us", "computing_us")
        }

    return {
        "strategy": replay.result.strategy,
        "layout": str(replay.result.layout),
        "replicas": replay.result.replicas,
        "rate": replay.predicted.rate,
        "requests": replay.requests,
        "measured": replay.measured and times(replay.measured),
        "predicted": times(replay.predicted),
        "notes": list(replay.notes),
    }
