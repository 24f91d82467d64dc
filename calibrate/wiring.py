"""Moves measured rows onto another System. Each keeps the links that it was measured with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctaflow.calibrate.measurements import MeasuredCase
from ctaflow.sim.case import Case
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.files import located
from ctaflow.sim.inputs.profiles import user_overrides

_WIRING = ("link.topology", "link.between_partitions", "node.gpus")


def as_wired(system: System, case: Case) -> System:
    """`system`, but wired like the case's own and with whatever its row set."""
    given = {key: case.system[key] for key in _WIRING} | user_overrides(case.system)
    changes = {key: value for key, value in given.items() if not np.array_equal(system[key], value)}
    return system.varied(changes) if changes else system


def on_system(system: System, rows: Sequence[MeasuredCase]) -> list[MeasuredCase]:
    """The rows with `system` for their own, but for its wiring."""
    wired = {row.case.system: as_wired(system, row.case) for row in rows}
    moved = []
    for row in rows:
        with located(row.where):
            moved.append(replace(row, case=replace(row.case, system=wired[row.case.system])))
    return moved
