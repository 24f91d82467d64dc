"""Fits a profile by a deadline.

A fit's time can only be estimated, and a fit that is cut off gives nothing. So up to three run side by side:
of all rows, of those that are quickest to simulate, and of the benchmarks alone. The fullest that ends wins.
"""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

from ctaflow.calibrate.archives import as_folder
from ctaflow.calibrate.bench.journal import CASES, Cells, table_text
from ctaflow.calibrate.calibration import fit_profile
from ctaflow.calibrate.lab.worker import Worker
from ctaflow.calibrate.measurements import read_measurements
from ctaflow.calibrate.results import Calibration, no_progress
from ctaflow.sim.errors import CtaflowError
from ctaflow.sim.hardware.system import System

PROFILE = "lab.toml"
FIT_S = "x_fit_s"
"""The column that holds roughly how long a case's row adds to a fit."""
_USUAL_ROW_S = 0.15
_QUICK_SHARE = 1 / 3
"""The second fit is meant to take this share of the first one's time, or of the time left if that is less."""


def cost_s(row: Cells) -> float:
    """Returns roughly how long a case's row adds to a fit."""
    return float(str(row.get(FIT_S) or _USUAL_ROW_S))


def fit_by(
    deadline_s: float, base: System, tables: Mapping[str, Sequence[Cells]]
) -> tuple[Calibration | None, list[str]]:
    """Returns the fullest fit to the tables of raw rows that ends by the deadline, if any, and notes."""
    cases = tables.get(CASES, ())
    quick_s = _QUICK_SHARE * min(sum(map(cost_s, cases)), deadline_s - time.monotonic())
    choices = {len(rows): rows for rows in (_quickest(cases, most_s) for most_s in (math.inf, quick_s, 0))}
    workers, reasons = {count: Worker() for count in choices}, []
    with ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.stop)
            worker.start()
        for count, worker in workers.items():
            with suppress(CtaflowError):  # `receive` meets the same failure.
                worker.send(partial(_fit, base, {**tables, CASES: choices[count]}), deadline_s)
        for count, worker in workers.items():
            try:
                calibration: Calibration = worker.receive(deadline_s)
            except CtaflowError as error:
                reasons.append(error)
                continue
            return calibration, [
                _shortfall(f"has {count} of the {len(cases)} cases", reasons[0])
            ] if reasons else []
    return None, [_shortfall("is missing", reasons[0])]


def _shortfall(state: str, reason: CtaflowError) -> str:
    return (
        f"The profile {state}, as the full fit gave no result: {reason}. "
        "`ctaflow calibrate` fits all rows of the archive, and needs no GPU."
    )


def _quickest(cases: Sequence[Cells], most_s: float) -> list[Cells]:
    """Returns as many of the rows as a fit can take in `most_s`, in their own order."""
    ranked = sorted(cases, key=cost_s)
    kept = {
        id(row) for row, sum_s in zip(ranked, accumulate(map(cost_s, ranked)), strict=True) if sum_s < most_s
    }
    return [row for row in cases if id(row) in kept]


def _fit(base: System, tables: Mapping[str, Sequence[Cells]]) -> Calibration:
    with as_folder(
        {f"{name}.csv": table_text(rows).encode() for name, rows in tables.items() if rows}
    ) as folder:
        rows = read_measurements([folder])
    return fit_profile(base, rows, Path(PROFILE), no_progress)
