"""`calibrate`: from this machine, or from files, to a profile."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ctaflow.calibrate.fitting import fittable
from ctaflow.calibrate.measurements import Measurements, read_measurements
from ctaflow.calibrate.profile import fit_system, validated
from ctaflow.calibrate.results import Calibration, Progress, no_progress
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.collisions import Destination, check_destination, check_input, writing
from ctaflow.sim.inputs.files import PathLike, as_path, check_writable
from ctaflow.sim.inputs.nccl_log import NcclRun
from ctaflow.sim.inputs.profiles import PRESETS, load_system, save_profile, user_overrides

_MOST_GPUS_IN_A_HOST = 8
_OTHER_PART = re.compile(r"\b[abhv]\d+\b.*\b(pcie|nvl|mig|hbm2e)\b")
"""A card or a slice that shares its model's name with the SXM part of the presets, but not its links."""


def calibrate(
    measurements: PathLike | Sequence[PathLike] = (),
    *,
    output: PathLike,
    base: System | None = None,
    raw: PathLike | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """Fits a system to measurements, and writes it to the profile `output`.

    `measurements` are case tables, nccl-tests logs or folders of raw rows. With none, this machine is
    measured into the folder `raw`, by default beside `output`, and rows that are already there are kept.
    The fit starts from `base`, by default the preset of the GPU that was measured.
    """
    progress, profile = progress or no_progress, as_path(output)
    paths = [measurements] if isinstance(measurements, str | os.PathLike) else list(measurements)
    folder, notes = None, list[str]()
    with writing(Destination("the profile", profile)):
        check_writable(profile)
        if base and base.profile and base.profile not in PRESETS:
            check_input(as_path(base.profile))
        if not paths:
            folder = profile.with_suffix(".rows") if raw is None else as_path(raw)
            for tables in (folder, folder / "trace"):
                check_destination(Destination("the raw rows", tables, ".csv"))
            base, notes = _measure(base, folder, progress)
            paths = [folder]
        elif raw is not None:
            raise InputError(
                "raw is where this machine's rows go, so it doesn't go with files of measurements"
            )
        rows = read_measurements(paths, system=base.profile if base else None)
    if base is None:
        base = _preset_for(rows)
        notes.append(f"The fit started from {base.name}. Choose another with --system.")
    rows = _without_unsuited_runs(base, _rows_for(base, rows))
    keys = [key for key in fittable(base) if key not in user_overrides(base)]
    described = replace(
        base, name=profile.stem, description=f"Fitted, from {base.name}", profile=str(profile)
    )
    result = validated(fit_system(described, rows, keys, progress), rows.cases, progress)
    save_profile(result.system, profile)
    return replace(result, profile=profile, raw_rows=folder, notes=(*notes, *result.notes))


def _measure(base: System | None, folder: Path, progress: Progress) -> tuple[System, list[str]]:
    from ctaflow.calibrate.bench.detection import this_machine
    from ctaflow.calibrate.bench.steps import measure_machine
    from ctaflow.runtime.cuda.driver import get_driver

    driver = get_driver()
    base = this_machine(driver, base)
    return base, measure_machine(driver, base, folder, progress)


def _preset_for(rows: Measurements) -> System:
    if len(rows.gpus) != 1:
        found = f"are of several GPUs ({', '.join(rows.gpus)})" if rows.gpus else "name no GPU"
        raise InputError(f"a profile is for one machine, but the measurements {found}. Choose with --system")
    if rows.cases:
        return load_system(rows.cases[0].case.system.profile or "")
    presets = [system for system in map(load_system, PRESETS) if system.gpu.model == rows.gpus[0]]
    if not presets:
        raise InputError(f"no preset has a GPU called {rows.gpus[0]!r}. Give a profile of it with --system")
    return max(presets, key=lambda system: system.name.startswith("hgx"))


def _rows_for(base: System, rows: Measurements) -> Measurements:
    own = rows.on(base.gpu.model)
    if not own.cases and not own.others:
        named = f"; they are of {', '.join(rows.gpus)}" if rows.gpus else ""
        raise InputError(f"no measured row is of the {base.gpu.model} in {base.name}{named}")
    if others := [gpu for gpu in rows.gpus if gpu != base.gpu.model]:
        own = replace(own, notes=[*own.notes, f"Rows of other GPUs are left out: {', '.join(others)}."])
    return own


def _without_unsuited_runs(base: System, rows: Measurements) -> Measurements:
    """Leaves out the runs of nccl-tests that timed other links than those of `base`."""
    others, notes, faults = rows.others, list(rows.notes), []
    for run in (run for run in rows.runs if run.rows[0].gpu in (base.gpu.model, "")):
        if reason := _why_unsuited(base, run):
            faults.append(f"{run.where}: {reason}")
            left_out = set(map(id, run.rows))
            others = [row for row in others if id(row) not in left_out]
        elif run.hosts > 1:
            notes.append(f"{run.where}: its {run.hosts} hosts are taken to share one NVLink fabric.")
        elif _OTHER_PART.search(run.part):
            notes.append(f"{run.where}: {base.name} is taken to describe its {run.part.upper()}.")
    if not rows.cases and not others:
        raise InputError(faults[0])
    return replace(
        rows, others=others, notes=[*notes, *(f"{fault}. That run is left out." for fault in faults)]
    )


def _why_unsuited(base: System, run: NcclRun) -> str | None:
    ranks, gpus = run.rows[0].ranks, base.node.gpus
    if run.hosts > 1 and gpus <= _MOST_GPUS_IN_A_HOST:
        return (
            f"its {ranks} ranks are on {run.hosts} hosts, so it times the network and not the links of "
            f"{base.name}. Run nccl-tests within one node"
        )
    if ranks > gpus:
        return f"it has {ranks} ranks, but {base.name} links {gpus} GPUs. Choose another with --system"
    if _OTHER_PART.search(run.part) and base.profile in PRESETS and not user_overrides(base):
        return (
            f"its GPU is the {run.part.upper()}, not the SXM part of {base.name}. Describe it with a "
            "profile as --system, or with --set, such as link.one_direction_gb_s and link.topology"
        )
    return None
