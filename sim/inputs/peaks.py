"""Reads dense peaks in TFLOP/s, as datasheets give them, in place of the parameters that the models use."""

from collections.abc import Mapping
from typing import Any

from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs import typed


def peak_tflop_s(system: System, key: str) -> float:
    """Returns the system's dense peak that `key` names, which is one of `typed.PEAKS`."""
    flop_per_cycle = system.gpu.peak_flop_per_cycle(typed.PEAKS[key].element_bytes)
    return float(flop_per_cycle * system.gpu.sms * system.power.top_clock_ghz / 1e3)


def without_peaks(system: System, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `given` with each peak turned into the parameter that gives `system` that peak."""
    values = {key: value for key, value in given.items() if key not in typed.PEAKS}
    for key, peak in typed.PEAKS.items():
        if key not in given:
            continue
        so_far = system.varied(values)
        if peak.parameter in given:
            raise InputError(f"{key} and {peak.parameter} say the same thing. Give one of them")
        if not so_far.gpu.multiplies(peak.element_bytes):
            title = so_far.gpu.tensor_cores.title
            raise InputError(f"{key} is given, but {title} has no such type. Choose another gpu.architecture")
        value = so_far[peak.parameter] * given[key] / peak_tflop_s(so_far, key)
        spec = typed.parameters()[peak.parameter].spec
        if not spec.low <= value <= spec.high:
            raise InputError(
                f"{key} = {given[key]:g} makes {peak.parameter} {value:.3g}, which must be from {spec.low:g} "
                f"to {spec.high:g}. Check that every peak is in TFLOP/s, for the whole GPU"
            )
        values[peak.parameter] = value
    return values
