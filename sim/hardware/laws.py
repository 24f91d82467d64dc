"""The scaling laws, by which parameters that no datasheet gives follow from those that one does.

Each law is a power law between two GPUs, so it needs no constant of its own: it starts from a GPU that was
measured. A parameter that no law names keeps its value in its own unit. Cycles then scale with the clock,
shares with the rate that they are a share of, and microseconds not at all.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.hardware.system import System

CHIP_FIGURES = (
    *("gpu.architecture", "gpu.sms", "gpu.flop_per_cycle", "gpu.fp8_speedup", "gpu.fp4_speedup"),
    *("power.top_clock_ghz", "gpu.hbm_gb_s", "gpu.l2_mb", "power.limit_w"),
)
"""The figures of a GPU's datasheet that decide its speed."""


class Exponent(NamedTuple):
    """The power of a datasheet's figure to which a parameter is proportional."""

    figure: str
    value: float
    error: float
    """One standard error of `value`. It is a judgement, since few GPUs were measured."""


_SMS = Exponent("gpu.sms", 1.0, 0.3)
"""What all SMs share is taken to grow with their number."""
_SM_SIZE = Exponent("gpu.flop_per_cycle", 0.6, 0.25)
"""The energy and the operands of an SM grow more slowly than its peak.

A square array's multipliers draw energy in proportion to their number, but need operands only as its root.
So the exponent lies between 0.5 and 1. The sustained rates of an H200 and a B200 at their power limits, 755
and 1439 TFLOP/s by stas00/ml-engineering, give 0.58.
"""
_REUSE = _SM_SIZE._replace(value=_SM_SIZE.value - 1)
"""A larger SM uses each operand more often. The models' tiles don't grow, so their bytes get cheaper."""
_L2_RATE = (
    _SMS._replace(value=_SMS.value / 2),
    _SM_SIZE._replace(value=_SM_SIZE.value / 2),
    Exponent("gpu.l2_mb", 0.5, 0.25),
)
"""L2's rate follows the geometric mean of what the SMs ask and of its own slices, which its size counts."""
_POWER = Exponent("power.limit_w", 1.0, 0.5)
"""A GPU's power is averaged over a fixed time, so the energy that it may overdraw grows with the limit."""

LAWS: Mapping[str, tuple[Exponent, ...]] = {
    "power.cycle_nj": (_SMS, _SM_SIZE),
    "power.tensor_nj": (_SM_SIZE,),
    "power.l2_byte_pj": (_REUSE,),
    "narrow.energy_ratio": (_SM_SIZE._replace(figure="gpu.fp8_speedup"),),
    "power.reserve_j": (_POWER,),
    "gpu.l2_bytes_per_cycle": _L2_RATE,
    "gpu.smem_bytes_per_cycle": (_SM_SIZE,),
    "gpu.feed_bytes_per_cycle": (_SM_SIZE,),
    "cublas.feed_bytes_per_cycle": (_SM_SIZE,),
}

_VOLTAGE = (
    Exponent("power.limit_w", 1 / 3, 0.2),
    Exponent("gpu.sms", -_SMS.value / 3, 0.0),
    Exponent("gpu.flop_per_cycle", -_SM_SIZE.value / 3, 0.0),
)
"""More power for the same SMs buys a higher clock only at a higher voltage, so each cycle costs more.

Power goes as the clock at the lowest voltage, and as its cube at the highest. These exponents make it the
clock to the power of 1.5. They hold within an architecture, since each has a curve of its own.
"""
_AT_CORE_VOLTAGE = ("power.cycle_nj", "power.tensor_nj", "power.l2_byte_pj")

SAME_SM_BAND = 0.18
"""The error that nine in ten GEMMs stay within, on a GPU derived from one with the same kind of SM."""
NEW_SM_BAND = 0.45
"""The same for a GPU whose SM is of an architecture or a size that was never measured.

Each band covers the worst GPU of its kind in `ctaflow validate --laws`.
"""


def band_of_laws(system: System) -> float:
    """Returns the least error band of what the system's own rows don't cover, or 0 if nothing is derived."""
    if system.derivation is None:
        return 0.0
    return NEW_SM_BAND if system.derivation.new_sm else SAME_SM_BAND


class Scaled(NamedTuple):
    """What a law does to one parameter."""

    key: str
    factor: Quantity
    error: Quantity
    """The standard error of the factor's logarithm."""


def scalings(system: System, figures: Mapping[str, Quantity]) -> Iterator[Scaled]:
    """Yields each parameter that moves if the system takes the values `figures`, which may be arrays."""
    keeps_curve = figures.get("gpu.architecture", system.gpu.architecture) == system.gpu.architecture
    for key, exponents in LAWS.items():
        law = (*exponents, *(_VOLTAGE if keeps_curve and key in _AT_CORE_VOLTAGE else ()))
        ratios = [
            (each, figures[each.figure] / system[each.figure]) for each in law if each.figure in figures
        ]
        if any(np.any(ratio != 1) for _, ratio in ratios):
            factor = math.prod(ratio**each.value for each, ratio in ratios)
            yield Scaled(key, factor, sum((each.error * np.log(ratio)) ** 2 for each, ratio in ratios) ** 0.5)


def dependants(system: System, values: Mapping[str, Quantity]) -> dict[str, Quantity]:
    """Returns the values that follow from setting `values`. A parameter that the user has set stays."""
    moved = (each for each in scalings(system, values) if each.key not in system.overrides)
    return {each.key: system[each.key] * each.factor for each in moved}


def varied_by_laws(system: System, values: Mapping[str, Quantity]) -> System:
    """Returns `system.varied(values)`, in which the dependants of those values have moved too."""
    return system.varied({**dependants(system, values), **values})


def describe_law(key: str) -> str:
    """Returns a parameter's law as a product, such as "gpu.sms × gpu.flop_per_cycle^0.6"."""
    factors = [each.figure + (f"^{each.value:g}" if each.value != 1 else "") for each in LAWS[key]]
    return " × ".join([*factors, *["voltage²"] * (key in _AT_CORE_VOLTAGE)])
