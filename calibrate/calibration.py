"""The command `calibrate`, which turns measurements of this machine or from files into a profile."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ctaflow.calibrate.fitting import fittable
from ctaflow.calibrate.links import LINK_KEYS
from ctaflow.calibrate.measurements import Measurements, as_paths, read_measurements
from ctaflow.calibrate.profile import fit_system, validated
from ctaflow.calibrate.results import Calibration, Progress, no_progress
from ctaflow.calibrate.rows import ClockRow, MicroRow, SustainRow
from ctaflow.calibrate.wiring import preset_of, without_unsuited_runs
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.collisions import Destination, check_destination, check_input, writing
from ctaflow.sim.inputs.files import PathLike, as_path, check_writable
from ctaflow.sim.inputs.profiles import PRESETS, load_system, save_profile, user_overrides
from ctaflow.sim.planner.evidence.changes import changed_keys
from ctaflow.sim.planner.evidence.kinds import LINKED, link_of

_BETWEEN_GPUS = ("link.", "collectives.", "exchange.", "launch.engine_us")
"""The prefixes of the parameters that a run on one whole GPU doesn't use, unless an engine serves it."""


def calibrate(
    measurements: PathLike | Sequence[PathLike] = (),
    *,
    output: PathLike,
    base: System | None = None,
    raw: PathLike | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """Fits a system to measurements, and writes it to the profile `output`.

    `measurements` are case tables, nccl-tests logs, folders of raw rows or archives of `lab`. With none, this
    machine is measured into the folder `raw`, by default beside `output`, and rows that are already there are
    kept. The fit starts from `base`, by default the preset of the GPU that was measured.
    """
    progress, profile = progress or no_progress, as_path(output)
    paths = as_paths(measurements)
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
    result = fit_profile(base, rows, profile, progress)
    save_profile(result.system, profile)
    return replace(result, profile=profile, raw_rows=folder, notes=(*notes, *result.notes))


def fit_profile(base: System, rows: Measurements, profile: Path, progress: Progress) -> Calibration:
    """Fits and validates a system that is named after the file `profile`, and writes nothing."""
    rows = without_unsuited_runs(base, _rows_for(base, rows))
    keys = [key for key in fittable(base) if key not in user_overrides(base)]
    link_keys = [key for key in LINK_KEYS if key not in user_overrides(base)]
    described = replace(
        base, name=profile.stem, description=f"Fitted, from {base.name}", profile=str(profile)
    )
    fitted = fit_system(described, rows, keys, progress, link_keys=link_keys)
    if _changes_one_gpu_unseen(fitted, rows):
        # The links' rate and latency are left to `fit_links`, or the latency would soak up the whole miss.
        keys = [key for key in keys if key.startswith(_BETWEEN_GPUS) and key not in LINK_KEYS]
        fitted = fit_system(described, rows, keys, progress, link_keys=link_keys)
        note = "No row times one GPU, so only parameters of the exchange between GPUs were fitted."
        fitted = replace(fitted, notes=(*fitted.notes, note))
    return validated(fitted, rows.cases, progress)


def _changes_one_gpu_unseen(fitted: Calibration, rows: Measurements) -> bool:
    """Whether a fit to runs on several GPUs changed predictions for one GPU that would stay validated.

    Such runs can't tell a slightly slow GPU from a slightly slow exchange between GPUs.
    """
    times_one_gpu = any(link_of(row.case) not in LINKED for row in rows.cases) or any(
        isinstance(row, ClockRow | SustainRow | MicroRow) for row in rows.others
    )
    stays_validated = bool(fitted.system.validation) and not changed_keys(fitted.system)
    moves_one_gpu = any(not each.key.startswith(_BETWEEN_GPUS) for each in fitted.parameters)
    return stays_validated and moves_one_gpu and not times_one_gpu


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
    # A row that was measured under another GPU's preset names that preset, with its own GPU as a change.
    if rows.cases and (named := load_system(rows.cases[0].case.system.profile or "")).gpu.model in rows.gpus:
        return named
    return preset_of(rows.gpus[0])


def _rows_for(base: System, rows: Measurements) -> Measurements:
    """Keeps the rows of the GPU model in `base`, with a note on any others."""
    own = rows.on(base.gpu.model)
    if not own.cases and not own.others:
        named = f"; they are of {', '.join(rows.gpus)}" if rows.gpus else ""
        raise InputError(f"no measured row is of the {base.gpu.model} in {base.name}{named}")
    if others := [gpu for gpu in rows.gpus if gpu != base.gpu.model]:
        own = replace(own, notes=[*own.notes, f"Rows of other GPUs are left out: {', '.join(others)}."])
    return own
