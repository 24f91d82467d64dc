"""The parameters of GEMMs on narrow operands (FP8 and FP4), other than their peak and their bytes."""

from dataclasses import dataclass

from ctaflow.sim.hardware.parameters import parameter


@dataclass(frozen=True, kw_only=True)
class Narrow:
    efficiency: float = parameter(
        "", "The share of its BF16 main loop's efficiency that a library keeps in FP8", 0.9, low=0.01, high=1
    )
    block_efficiency: float = parameter(
        "",
        "The share of its BF16 efficiency that a library keeps in FP8 with block scales",
        0.8,
        low=0.01,
        high=1,
    )
    own_scale_cycles: float = parameter(
        "cycles", "What FP8 block scales add to each k-block of our Hopper kernel", 110.0, better="lower"
    )
    fp4_efficiency: float = parameter(
        "", "The share of its BF16 efficiency that a library keeps in FP4", 0.6, low=0.01, high=1
    )
    energy_ratio: float = parameter(
        "",
        "The energy of a cycle of tensor cores on narrow operands, over that on BF16",
        1.0,
        low=0.1,
        high=10,
    )
    launch_us: float = parameter(
        "µs", "What scales add to the start of a library's GEMM", 1.5, better="lower"
    )
    row_scale_passes: float = parameter(
        "",
        "Passes that a kernel which only quantises to fp8 takes, to find each row's scale first",
        2.0,
        low=1,
        high=10,
    )
