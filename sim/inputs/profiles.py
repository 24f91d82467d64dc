"""Loads a System from a preset or a profile, applying its bases and then the user's overrides."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, LimitError, unknown
from ctaflow.sim.hardware.parameters import Provenance
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs import typed, values
from ctaflow.sim.inputs.files import PathLike, as_path, exists, read_text, write_atomically
from ctaflow.sim.inputs.profile_files import Profile, parse_profile, profile_text

PRESET_FOLDER = Path(__file__).parent.parent / "presets"
PRESETS = tuple(sorted(path.stem for path in PRESET_FOLDER.glob("*.toml")))
DEFAULT_PRESET = "paper-b200"

_SET_BY_USER = Provenance("assumed", "set by the user")
_MAX_BASES = 32


def load_system(
    name_or_path: PathLike = DEFAULT_PRESET, overrides: Mapping[str, object] | None = None
) -> System:
    """Loads a preset, such as `hgx-h200`, or a TOML profile, and applies `overrides` as `--set` does."""
    reference = _find(os.fspath(name_or_path), Path())
    return with_overrides(_assemble(reference, _lineage(reference)), overrides or {})


def with_overrides(system: System, overrides: Mapping[str, object]) -> System:
    """Returns a copy with the overrides checked, applied and recorded. Text such as `900` or `2x` works."""
    changes: dict[str, Any] = {}
    notes = []
    for key, value in overrides.items():
        parameter = typed.find_parameter(key)
        if parameter.dropped_note:
            notes.append(parameter.dropped_note)
            continue
        if parameter.key in changes:
            raise InputError(f"{parameter.key} is given twice")
        changes[parameter.key] = parameter.read(value, system[parameter.key])
    return _overridden(system, tuple(changes.items()), tuple(notes)) if overrides else system


def user_overrides(system: System) -> dict[str, Any]:
    """Returns the overrides that were made after loading, leaving out those that the profile itself lists."""
    return {
        key: value for key, value in system.overrides.items() if system.provenance.get(key) == _SET_BY_USER
    }


def save_profile(system: System, path: PathLike) -> None:
    """Writes every parameter with its origin, and the system's records, atomically."""
    write_atomically(path, profile_text(system))


def _find(reference: str, folder: Path) -> str:
    """Resolves a reference to a preset's name or a file's path. A preset wins unless `./` comes first."""
    reference = reference.strip()
    for preset in PRESETS:
        if values.fold(preset) == values.fold(reference):
            return preset
    path = folder / as_path(reference)
    if reference and exists(path):
        return f"./{path}" if str(path) in PRESETS else str(path)
    if path.suffix.lower() == ".toml" or os.sep in reference:
        raise InputError(f"there is no profile {path}. The presets are: {', '.join(PRESETS)}")
    raise InputError(f"{unknown('system', reference[:80], PRESETS)} A profile's path works too")


@cache
def _preset(name: str) -> Profile:
    path = PRESET_FOLDER / f"{name}.toml"
    return parse_profile(path.read_text(encoding="utf-8"), str(path))


def _read(reference: str) -> Profile:
    if reference in PRESETS:
        return _preset(reference)
    return parse_profile(read_text(reference, max_bytes=limits.MAX_TOML_BYTES), reference)


def _lineage(reference: str) -> tuple[Profile, ...]:
    """Returns the chain of profiles that ends in `reference`, starting from its furthest base."""
    lineage = [_read(reference)]
    while (child := lineage[0]).base is not None:
        with child.file.at("base"):
            found = _find(child.base, Path(child.file.path).parent)
        base = _read(found)
        with child.file.at("base"):
            if any(Path(base.file.path).samefile(other.file.path) for other in lineage):
                raise InputError(f"base {child.base!r} makes a cycle: a profile cannot extend itself")
            if len(lineage) == _MAX_BASES:
                raise LimitError(f"the chain of bases is past the limit of {_MAX_BASES}")
        lineage.insert(0, base)
    return tuple(lineage)


# Later caches know a System by its identity, so the caches below return the same object for equal requests.
@lru_cache(maxsize=64)
def _assemble(reference: str, lineage: tuple[Profile, ...]) -> System:
    system = System(name="", profile=reference)
    for profile in lineage:
        system = _extended(system, profile)
    own = lineage[-1]
    system = replace(
        system,
        name=own.records.get("name") or Path(reference).stem,
        description=own.records.get("description", f"Extends {own.base}" if own.base else ""),
        notes=(*system.notes, *(note for profile in lineage for note in profile.dropped_notes)),
    )
    if reference in PRESETS:
        return system
    if not any(profile.values for profile in lineage):
        raise InputError(f'{reference} gives no parameter and no base. Start it with base = "hgx-h200"')
    if missing := len(typed.parameters()) - len(system.provenance):
        note = f"{system.name} leaves {missing} parameters at their defaults, which describe an H200 node."
        system = replace(system, notes=(*system.notes, note))
    return _with_nominal_notes(system, own.values)


def _extended(system: System, profile: Profile) -> System:
    """Applies one profile on top of `system`, and records the values that no validation covers."""
    if "validation" in profile.records:
        system, changed = replace(system, validated_values=""), list(profile.changed)
    else:  # The inherited validation doesn't cover values that differ from the base's.
        differing = [
            key for key, value in profile.values.items() if system.validation and value != system[key]
        ]
        changed = [*system.overrides, *differing, *profile.changed]
    with profile.file.at():
        system = system.varied(profile.values)
    return replace(
        system,
        **profile.records,
        provenance={**system.provenance, **profile.provenance},
        overrides={key: system[key] for key in changed},
    )


@lru_cache(maxsize=256)
def _overridden(system: System, pairs: tuple[tuple[str, Any], ...], notes: tuple[str, ...]) -> System:
    changes = dict(pairs)
    changed = replace(
        system.varied(changes),
        provenance={**system.provenance, **dict.fromkeys(changes, _SET_BY_USER)},
        overrides={**system.overrides, **changes},
        notes=(*system.notes, *notes),
    )
    return _with_nominal_notes(changed, changes)


def _with_nominal_notes(system: System, given: Mapping[str, Any]) -> System:
    notes = [
        f"{key} = {value:g} is past the nominal {nominal:g} {typed.parameters()[key].spec.unit} "
        f"of the {system.gpu.model.upper()}.{_likely_slip(key, value / nominal)}"
        for key, value in given.items()
        if (nominal := _nominal(system, key)) and value > nominal
    ]
    return replace(system, notes=tuple(dict.fromkeys((*system.notes, *notes))))


def _nominal(system: System, key: str) -> float | None:
    """Returns the rated value that a parameter should not exceed, or None if it has none.

    That is the parameter of the same name with `nominal_` in front or, for a figure from a datasheet, the
    highest value that any preset gives this GPU model.
    """
    if (twin := key.replace(".", ".nominal_")) in typed.parameters():
        return float(system[twin])
    if typed.parameters()[key].spec.better != "higher":
        return None
    presets = [preset for preset in map(load_system, PRESETS) if preset.gpu.model == system.gpu.model]
    is_rated = any(preset.provenance.get(key, Provenance()).origin == "datasheet" for preset in presets)
    return max(float(preset[key]) for preset in presets) if is_rated else None


def _likely_slip(key: str, ratio: float) -> str:
    if ratio < 1.5:
        return ""
    if key.startswith("link."):
        return " Link rates are for one direction, and vendors quote the sum of both."
    return " Peaks are dense, and vendors often quote sparse ones." if "flop" in key else ""
