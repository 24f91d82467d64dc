"""Which measured shapes the fit never sees."""

import zlib

from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System

ONE_IN = 3


def shape_of(workload: Workload) -> str:
    """A lone layer is one shape at all token counts, since a GEMM of 1025 rows gives away that of 1024.

    Chains were measured at few widths, so their shape includes the token count.
    """
    dims = "-".join(map(str, workload.dims))
    return dims if workload.depth == 1 else f"{workload.tokens}x{dims}"


def is_held_out(workload: Workload) -> bool:
    """One shape in three, by a checksum: the same on every GPU, in every table and whatever the errors."""
    return zlib.crc32(shape_of(workload).encode()) % ONE_IN == 0


def was_fitted(workload: Workload, system: System) -> bool:
    """Whether any row of this shape went into the system's fit, or that of a system that it builds on."""
    return system.measured is not None and shape_of(workload) in system.measured.fitted_shapes
