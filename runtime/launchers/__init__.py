"""The launch of each kind of operation. A new one is a file here, its kernel, and an entry in a table.

Tiled operations have their table in `stages`, as they share the protocol's state.
"""

from collections.abc import Callable
from typing import Any

from ctaflow.runtime.launchers.cublas import load_gemm
from ctaflow.runtime.launchers.elementwise import load_norm, load_pointwise
from ctaflow.runtime.launchers.launcher import Bind, Context
from ctaflow.runtime.launchers.transfers import load_collective, load_copy
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.cublas import CublasGemm
from ctaflow.sim.ops.elementwise import NormKernel, Pointwise
from ctaflow.sim.ops.operation import Copy, Operation

LAUNCHERS: dict[type[Operation], Callable[[Context, Any], Bind]] = {
    CublasGemm: load_gemm,
    Pointwise: load_pointwise,
    NormKernel: load_norm,
    Copy: load_copy,
    Collective: load_collective,
}
