"""What the type of its operands changes in any GEMM's cost."""

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.graph.precision import LinearType
from ctaflow.sim.graph.tensors import BF16, FP4, FP8, FP8_BLOCK, ElementType
from ctaflow.sim.hardware.system import System


def widening_efficiency(system: System, linear: LinearType) -> Quantity:
    """Returns the share of its speed that a main loop keeps if it must dequantise the weights first."""
    return system.narrow.widening_efficiency if linear.widens else 1.0


def relative_efficiency(system: System, dtype: ElementType) -> Quantity:
    narrow = system.narrow
    return {
        BF16: 1.0,
        FP8: narrow.efficiency,
        FP8_BLOCK: narrow.block_efficiency,
        FP4: narrow.fp4_efficiency,
    }[dtype]


def own_loop_cycles(system: System, dtype: ElementType, unscaled_cycles: Quantity, k_blocks: int) -> Quantity:
    """Returns the cycles of our GEMM's main loop with its scales.

    Beyond Hopper we have no such kernel, so it is taken to lose as much as the libraries' kernels do.
    """
    if system.gpu.architecture != "hopper":
        return unscaled_cycles / relative_efficiency(system, dtype)
    return unscaled_cycles + k_blocks * (system.narrow.own_scale_cycles if dtype == FP8_BLOCK else 0.0)


def quantising_launches(dtype: ElementType) -> int:
    """Returns the launches in which an eager engine quantises an operand. It also reorders block scales."""
    return 0 if dtype == BF16 else 2 if dtype == FP8_BLOCK else 1


def energy_ratio(system: System, dtype: ElementType) -> Quantity:
    return 1.0 if dtype == BF16 else system.narrow.energy_ratio
