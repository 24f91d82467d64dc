"""When and where each CTA, launch and transfer ran: one type for simulated and measured runs."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim.hardware.device import Device

CTA = np.dtype(
    [
        ("operation", "i4"),
        ("tile", "i4"),
        ("device", "i4"),
        ("sm", "i4"),  # counted from 0 within the device
        ("taken_us", "f8"),  # the SM got the tile from its queue
        ("start_us", "f8"),  # the main loop began
        ("end_us", "f8"),  # the main loop ended
        ("signalled_us", "f8"),  # the tile was stored, and counted if anything waits for it
    ]
)
LAUNCH = np.dtype([("operation", "i4"), ("device", "i4"), ("start_us", "f8"), ("end_us", "f8")])
TRANSFER = np.dtype(
    [
        ("operation", "i4"),
        ("source", "i4"),  # a device
        ("target", "i4"),
        ("start_us", "f8"),
        ("end_us", "f8"),
        ("bytes", "f8"),
    ]
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """The events of one run, as structured arrays of the dtypes above. Times count from the run's start."""

    origin: Literal["simulated", "measured"]
    devices: tuple[Device, ...]
    operations: tuple[str, ...]
    """The names that the `operation` fields index."""
    ctas: NDArray[np.void]
    """One row for each tile of a tiled operation. cuBLAS and other kernels appear only in `launches`."""
    launches: NDArray[np.void] = field(default_factory=lambda: np.empty(0, LAUNCH))
    transfers: NDArray[np.void] = field(default_factory=lambda: np.empty(0, TRANSFER))


def tiles_of(trace: Trace, operation: str) -> NDArray[np.void]:
    """Returns the rows of `ctas` that belong to the operation of this name."""
    return np.asarray(trace.ctas[trace.ctas["operation"] == trace.operations.index(operation)])
