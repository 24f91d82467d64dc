"""The parameters of a serving engine's kernels for a layer of experts."""

from dataclasses import dataclass

from ctaflow.sim.hardware.parameters import parameter

_NARROW = "The same on narrow operands"


@dataclass(frozen=True, kw_only=True)
class GroupedGemm:
    """One launch multiplies each expert's rows by its weights. Engines have other kernels for FP8."""

    efficiency: float = parameter(
        "", "The share of the peak that its main loop reaches", 0.9, low=0.01, high=1
    )
    narrow_efficiency: float = parameter("", _NARROW, 0.6, low=0.01, high=1)
    epilogue_cycles: float = parameter(
        "cycles", "Tensor cores idle while 128 x 256 results are written out", 2500.0, better="lower"
    )
    narrow_epilogue_cycles: float = parameter("cycles", _NARROW, 5000.0, better="lower")
    passes: float = parameter(
        "",
        "The traffic of sorting, activating and summing, over that of a pass for each",
        0.8,
        better="lower",
    )
    narrow_passes: float = parameter("", _NARROW, 1.0, better="lower")
    foreign_share: float = parameter(
        "", "What those spend on a row for another rank's expert, over one of their own", 0.1, high=1
    )
    narrow_foreign_share: float = parameter("", _NARROW, 0.3, high=1)
    exposed_share: float = parameter(
        "",
        "The share of the weights' time from HBM for which tensor cores wait, however busy",
        0.2,
        high=1,
        better="lower",
    )
    launch_us: float = parameter(
        "µs", "Sorting the routes, and the launches of a layer's kernels", 25.0, better="lower"
    )
