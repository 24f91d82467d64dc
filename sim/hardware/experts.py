"""The parameters of a serving engine's kernels for a layer of experts."""

from dataclasses import dataclass

from ctaflow.sim.hardware.parameters import parameter


@dataclass(frozen=True, kw_only=True)
class GroupedGemm:
    """One launch multiplies each expert's rows by its weights, in tiles of 128 x 256."""

    efficiency: float = parameter(
        "", "The share of the peak that its main loop reaches", 0.9, low=0.01, high=1
    )
    narrow_efficiency: float = parameter("", "The same on narrow operands", 0.6, low=0.01, high=1)
    epilogue_cycles: float = parameter(
        "cycles", "Tensor cores idle while a tile is started and written out", 2500.0, better="lower"
    )
    launch_us: float = parameter(
        "µs", "Sorting the routes, and the launches of a layer's kernels", 25.0, better="lower"
    )
