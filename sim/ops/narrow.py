"""What the type of its operands changes in any GEMM's cost."""

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.graph.tensors import BF16, FP8_BLOCK, ElementType
from ctaflow.sim.hardware.system import System


def relative_efficiency(system: System, dtype: ElementType) -> Quantity:
    if dtype == BF16:
        return 1.0
    return system.narrow.block_efficiency if dtype == FP8_BLOCK else system.narrow.efficiency


def energy_ratio(system: System, dtype: ElementType) -> Quantity:
    return 1.0 if dtype == BF16 else system.narrow.energy_ratio
