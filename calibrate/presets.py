"""Rebuilds the presets from their datasheets and the shipped measurements."""

from dataclasses import replace
from functools import partial

from ctaflow.calibrate.fitting import fittable
from ctaflow.calibrate.measurements import SHIPPED, read_shipped
from ctaflow.calibrate.paper import at_paper_speed
from ctaflow.calibrate.profile import fit_system, validated
from ctaflow.calibrate.results import Calibration, Progress, no_progress
from ctaflow.calibrate.solver import solve_for
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE, KernelKind
from ctaflow.sim.hardware.parameters import Provenance
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.files import PathLike, as_path, read_text
from ctaflow.sim.inputs.profile_files import parse_profile
from ctaflow.sim.inputs.profiles import PRESET_FOLDER, save_profile
from ctaflow.sim.planner import latency_us

DATASHEETS = SHIPPED / "datasheets"
_BELOW_THE_NOISE = ("link.latency_us", "launch.copy_us")
"""Only the published runs on several GPUs touch these, and would fill them with their harness's overhead."""
_BLACKWELL_KEYS = (
    *("cublas.", "collectives.", "launch.run_us", "launch.gap_us"),
    *("gpu.hbm_efficiency", "gpu.l2_bytes_per_cycle", "gpu.overlap_sharpness"),
    *("power.cycle_nj", "power.tensor_nj"),
)
"""Its only cases are looped cuBLAS GEMMs. Left free, the rest of the physics would bend to suit those."""


def rebuild_presets(
    output: PathLike | None = None, *, progress: Progress | None = None
) -> tuple[Calibration, ...]:
    """Writes every preset into the folder `output`, by default over the installed ones."""
    progress = progress or no_progress
    shipped = read_shipped()

    def fitted(name: str, parent: System, prefixes: tuple[str, ...] = ("",)) -> Calibration:
        base = from_datasheet(name, parent)
        keys = [key for key in fittable(base) if key.startswith(prefixes) and not _is_known(base, key)]
        return fit_system(base, shipped.on(base.gpu.model), keys, progress)

    def checked(calibration: Calibration) -> Calibration:
        return validated(calibration, shipped.on(calibration.system.gpu.model).cases, progress)

    h200 = fitted("hgx-h200", System(name=""))
    h100 = checked(fitted("hgx-h100", h200.system))
    # Only H100s were measured several at a time, so the others lean on those errors.
    h200 = checked(replace(h200, system=replace(h200.system, validation=h100.system.validation)))
    b200 = checked(fitted("hgx-b200", _as_assumed(h200.system), _BLACKWELL_KEYS))
    b200 = replace(b200, system=_with_published_kernel_speed(b200.system))
    calibrations = (
        *(h100, h200, b200),
        fitted("gb200-nvl72", b200.system),
        _unfitted(from_datasheet("h100-direct", h100.system)),
        _unfitted(from_datasheet("h200-host", h200.system)),
        _unfitted(at_paper_speed(from_datasheet("paper-b200", b200.system))),
    )
    folder = PRESET_FOLDER if output is None else as_path(output)
    saved = tuple(replace(each, profile=folder / f"{each.system.name}.toml") for each in calibrations)
    for each in saved:
        save_profile(each.system, str(each.profile))
    return saved


def from_datasheet(name: str, parent: System) -> System:
    """`parent`, with the published values of the preset `name` in place of its own."""
    path = DATASHEETS / f"{name}.toml"
    sheet = parse_profile(read_text(path), str(path))
    provenance = {**parent.provenance, **sheet.provenance}
    return replace(parent.varied(sheet.values), name=name, provenance=provenance, **sheet.records)


def _is_known(system: System, key: str) -> bool:
    """Whether the shipped rows cannot improve on it, as where a datasheet holds a direct measurement."""
    origin = system.provenance.get(key, Provenance())
    return key in _BELOW_THE_NOISE or (origin.origin == "measured" and origin.uncertainty is None)


def _with_published_kernel_speed(system: System) -> System:
    """Our kernel has never run on a B200, so it gets the speed of a published one of the same design."""

    def gemm_us(settings: Settings, varied: System) -> float:
        return latency_us(Case(Workload(4096, (4096, 4096)), varied, devices=1, settings=settings))

    wanted_us = gemm_us(Settings("single"), system) * 1359 / 1054
    origin = Provenance(
        "assumed", "a published one-CTA tcgen05 kernel has 1054 TFLOP/s to cuBLAS's 1359 at 4096³"
    )
    kernel: KernelKind
    for kernel in ("tuned", "plain"):
        time_us = partial(gemm_us, Settings("pipeline", kernel=kernel, tile=PLAIN_TILE, band=8))
        system = solve_for(system, f"{kernel}.efficiency", time_us, wanted_us, origin)
    return system


def _as_assumed(system: System) -> System:
    """For another architecture, on which nothing that was fitted to this one has been seen."""
    carried = {
        key: Provenance("assumed", f"as {origin.origin} {origin.source}")
        for key, origin in system.provenance.items()
        if origin.uncertainty is not None
    }
    return replace(system, provenance={**system.provenance, **carried}, machines=(), measured=None)


def _unfitted(system: System) -> Calibration:
    return Calibration(system=system, parameters=(), undetermined=(), validation=None)
