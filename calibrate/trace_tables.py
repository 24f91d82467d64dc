"""Stores a measured trace as tables among a calibration's raw rows, and reads it back."""

from pathlib import Path

import numpy as np

from ctaflow.sim.case import Case
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.cells import cells_from_case
from ctaflow.sim.inputs.files import write_atomically
from ctaflow.sim.inputs.tables import csv_text, read_table
from ctaflow.sim.inputs.values import FORMAT_VERSION
from ctaflow.sim.plan.trace import CTA, Trace
from ctaflow.sim.strategies import make_plan

_COLUMNS = tuple(CTA.names or ())


def save_trace(folder: Path, case: Case, trace: Trace) -> None:
    """Writes the case to `case.csv` and the trace's tiles to `tiles.csv` in `folder`."""
    cells = {"version": str(FORMAT_VERSION), **cells_from_case(case)}
    tiles = [
        {name: round(cta[name].item(), 2) for name in _COLUMNS}
        | {"operation": trace.operations[cta["operation"]]}
        for cta in trace.ctas
    ]
    write_atomically(folder / "tiles.csv", csv_text(_COLUMNS, tiles))
    write_atomically(folder / "case.csv", csv_text(list(cells), [cells]))


def load_trace(folder: Path) -> tuple[Case, Trace]:
    """Reads what `save_trace` wrote. The trace holds tiles, but no launches or transfers."""
    case = read_cases(folder / "case.csv").rows[0].case
    plan = make_plan(case)
    names = tuple(plan.operations)
    rows = [row.cells for row in read_table(folder / "tiles.csv", _COLUMNS).rows]
    ctas = np.zeros(len(rows), CTA)
    for column in _COLUMNS:
        ctas[column] = [
            names.index(row[column]) if column == "operation" else float(row[column]) for row in rows
        ]
    return case, Trace(origin="measured", devices=plan.devices, operations=names, ctas=ctas)
