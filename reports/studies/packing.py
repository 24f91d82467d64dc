"""Packs a prediction's Uncertainty into one cell, so that a resumed sweep decides ties without a model."""

import base64
import struct

from ctaflow.sim.planner.draws import DRAWS
from ctaflow.sim.planner.intervals import Uncertainty

_LAYOUT = struct.Struct(f"<dd{2 * DRAWS}s")
_MARK = "u"
"""The letter stops a spreadsheet from reading the cell as a number or a formula."""


def packed(uncertainty: Uncertainty) -> str:
    data = _LAYOUT.pack(uncertainty.pair_error, uncertainty.own_error, uncertainty.draws)
    return _MARK + base64.urlsafe_b64encode(data).decode()


def unpacked(cell: str) -> Uncertainty:
    """Reads what `packed` wrote. Raises ValueError if the cell is damaged."""
    data = base64.urlsafe_b64decode(cell.removeprefix(_MARK))
    if len(data) != _LAYOUT.size:
        raise ValueError("the cell of an uncertainty is cut short")
    pair_error, own_error, draws = _LAYOUT.unpack(data)
    if not (0 <= pair_error < 100 and 0 <= own_error < 100):
        raise ValueError("the cell of an uncertainty was edited")
    return Uncertainty(draws, pair_error, own_error)
