"""Checks the scaling laws: hides a GPU's rows, derives the GPU from its datasheet, and predicts those rows.

A preset that was fitted later may have started from the hidden GPU's values. Such a preset is derived and
fitted again without them, so that nothing of the hidden rows reaches the prediction.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, get_args

from ctaflow.calibrate.checking import check_rows
from ctaflow.calibrate.derived import DERIVED, keys_to_fit
from ctaflow.calibrate.fitting import fit
from ctaflow.calibrate.groups import RowGroup, report_group
from ctaflow.calibrate.measurements import SHIPPED, Measurements, read_measurements
from ctaflow.calibrate.results import DEFAULT_TOLERANCE, CheckedRow, Progress, Validation, no_progress
from ctaflow.calibrate.wiring import on_system
from ctaflow.sim.errors import check_choice
from ctaflow.sim.hardware.derivation import NEEDED, derive
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.profiles import SOURCES, load_system
from ctaflow.sim.planner.results import Engine

_GEMM_TABLES = ("gemm_hopper.csv", "gemm_b200.csv", "gemm_other.csv")
_RATED_CLOCKS_GHZ = {"hgx-h100": 1.83, "hgx-b200": 1.856}
"""The clocks of the datasheets' dense peaks, for the presets whose own clock is fitted or assumed."""


class _Test(NamedTuple):
    preset: str
    hidden: tuple[str, ...]
    """The presets whose rows are hidden."""


_TESTS = (
    *(_Test(name, (name,)) for name in ("hgx-h100", "hgx-b200", "gb200-nvl72", "pcie-l40s")),
    *(_Test(name, ("hgx-b200", "gb200-nvl72")) for name in ("hgx-b200", "gb200-nvl72")),
)
"""The last two hide a whole generation. They show what to expect of the next one, and have no target."""


def validate_laws(*, engine: Engine = "des", progress: Progress | None = None) -> Validation:
    """Predicts each measured GPU's cuBLAS GEMMs from its datasheet, with its rows hidden from every fit."""
    check_choice("engine", engine, get_args(Engine))
    progress = progress or no_progress
    gemms = read_measurements(SHIPPED / name for name in _GEMM_TABLES)
    checked: list[CheckedRow] = []
    groups = []
    for preset, hidden in _TESTS:
        system = _from_figures(preset, _visible_sources(preset, hidden, gemms, progress))
        assert system.derivation is not None
        name = f"{system.gpu.model.upper()} from {', '.join(system.derivation.sources)}"
        is_judged = len(hidden) == 1
        group = RowGroup(name, DEFAULT_TOLERANCE if is_judged else None, judged=is_judged)
        rows = check_rows(on_system(system, gemms.on(system.gpu.model).cases), engine, progress)
        members = [replace(row, group=name) for row in rows]
        checked += members
        groups.append(report_group(group, members))
    origin = "the shipped GEMMs, each GPU derived from its datasheet with its own rows hidden"
    return Validation(engine=engine, origin=origin, rows=tuple(checked), groups=tuple(groups))


def _from_figures(preset: str, sources: list[System]) -> System:
    real = load_system(preset)
    figures = {key: real[key] for key in (*NEEDED, "gpu.model", "link.topology")}
    figures["power.top_clock_ghz"] = _RATED_CLOCKS_GHZ.get(preset, real.power.top_clock_ghz)
    return derive(preset, figures, sources)


def _visible_sources(
    preset: str, hidden: Collection[str], gemms: Measurements, progress: Progress
) -> list[System]:
    """Returns the measured GPUs that `preset` would be derived from if the `hidden` ones had no rows."""
    measured = [system for system in map(load_system, SOURCES) if system.is_measured]
    architecture = load_system(preset).gpu.architecture
    kin = [each for each in measured if each.gpu.architecture == architecture and each.name not in hidden]
    sources: list[System] = []
    follows_hidden = False
    for system in measured[: measured.index(kin[-1]) + 1] if kin else measured:
        if system.name in hidden:
            follows_hidden = True
        elif follows_hidden and system.name in DERIVED:
            base, own = _from_figures(system.name, sources), gemms.on(system.gpu.model)
            refitted = fit(base, own, keys_to_fit(base, own), progress).system
            sources.append(replace(refitted, derivation=None, validation=system.validation))
        else:
            sources.append(_without_values_of(system, hidden))
    return sources


def _without_values_of(system: System, hidden: Collection[str]) -> System:
    """Returns the system with the defaults in place of any values that it took from a hidden GPU's fit."""
    marks, defaults = [f"on {load_system(name).gpu.model.upper()}" for name in hidden], System(name="")
    taken = [key for key, origin in system.provenance.items() if origin.source in marks]
    provenance = {key: origin for key, origin in system.provenance.items() if key not in taken}
    return replace(system.varied({key: defaults[key] for key in taken}), provenance=provenance)
