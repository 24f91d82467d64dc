"""Notes the figures of a system that may have been copied wrongly from a datasheet.

Such a figure is never refused, since a what-if may mean it.
"""

from collections.abc import Sequence

from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs import typed
from ctaflow.sim.inputs.peaks import peak_tflop_s

_WITH_UNITS = (
    *("gpu.flop_per_cycle", "gpu.hbm_gb_s", "gpu.memory_gb", "gpu.l2_mb"),
    *("power.limit_w", "link.one_direction_gb_s"),
)
_FAR = 30
"""A figure this many times beyond any GPU's is nearer to a slip of 1,000 in its unit than to no slip."""
_CLOCKS_DIFFER = 0.12
"""Peaks of the same SM may differ by this share, as vendors rate some below the boost clock."""
_DENSE = "Peaks are dense, and vendors often quote sparse ones."
_PEAK_OF = {peak.parameter: key for key, peak in typed.PEAKS.items()}


def may_slip(key: str) -> bool:
    """Whether `slip_note` can have a note on the parameter. For any other, no preset needs to be loaded."""
    known = typed.parameters()
    return key in (*_WITH_UNITS, *_PEAK_OF) or known[key].spec.better == "higher" or _twin(key) in known


def _twin(key: str) -> str:
    return key.replace(".", ".nominal_")


def slip_note(system: System, key: str, presets: Sequence[System]) -> str | None:
    """Returns a note if the parameter is past its rating, in another unit, or a sparse peak."""
    return (
        _past_nominal(system, key, presets)
        or _other_unit(system, key, presets)
        or _sparse(system, key, presets)
    )


def _past_nominal(system: System, key: str, presets: Sequence[System]) -> str | None:
    if not (nominal := _nominal(system, key, presets)) or system[key] <= nominal:
        return None
    return (
        f"{key} = {system[key]:g} is past the nominal {nominal:g} {typed.parameters()[key].spec.unit} "
        f"of the {system.gpu.model.upper()}.{_likely_slip(key, system[key] / nominal)}"
    )


def _nominal(system: System, key: str, presets: Sequence[System]) -> float | None:
    """Returns the rated value that a parameter should not exceed, or None if it has none.

    That is the parameter of the same name with `nominal_` in front or, for a figure from a datasheet, the
    highest value that any preset gives this GPU model.
    """
    if (twin := _twin(key)) in typed.parameters():
        return float(system[twin])
    if typed.parameters()[key].spec.better != "higher":
        return None
    alike = [preset for preset in presets if preset.gpu.model == system.gpu.model]
    is_rated = any(preset.origin_of(key).origin == "datasheet" for preset in alike)
    return max(float(preset[key]) for preset in alike) if is_rated else None


def _likely_slip(key: str, ratio: float) -> str:
    if ratio < 1.5:
        return ""
    if key.startswith("link."):
        return " Link rates are for one direction, and vendors quote the sum of both."
    return f" {_DENSE}" if "flop" in key else ""


def _other_unit(system: System, key: str, presets: Sequence[System]) -> str | None:
    if key not in _WITH_UNITS:
        return None
    is_link = key.startswith("link.")
    known = [each[key] for each in presets if not is_link or each.link.topology == system.link.topology]
    if not known or min(known) / _FAR < system[key] < max(known) * _FAR:
        return None
    side = "above" if system[key] > max(known) else "below"
    return f"{_as_written(system, key)} is over {_FAR} times {side} that of any preset. Check its unit."


def _sparse(system: System, key: str, presets: Sequence[System]) -> str | None:
    if key not in _PEAK_OF:
        return None
    ratios = [system[key] / each[key] for each in presets if each.gpu.architecture == system.gpu.architecture]
    is_known, is_double = (any(abs(each / n - 1) < _CLOCKS_DIFFER for each in ratios) for n in (1, 2))
    if is_known or not is_double:
        return None
    title = system.gpu.tensor_cores.title
    return f"{_as_written(system, key)} is twice what {title}'s SMs do at this clock. {_DENSE}"


def _as_written(system: System, key: str) -> str:
    """Returns the figure as a datasheet gives it, which for a peak is that of the whole GPU."""
    if key in _PEAK_OF:
        return f"{_PEAK_OF[key]} = {peak_tflop_s(system, _PEAK_OF[key]):g} TFLOP/s"
    return f"{key} = {system[key]:g} {typed.parameters()[key].spec.unit}"
