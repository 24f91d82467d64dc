"""Runs the acceptance test: takes the inventory, runs the loads, and reads the GPUs' health around them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ctaflow.calibrate.node.blame import find_culprits
from ctaflow.calibrate.node.health import judge_health
from ctaflow.calibrate.node.inventory import take_inventory
from ctaflow.calibrate.node.load_test import LoadTest
from ctaflow.calibrate.node.machine import Diagnostics, NodeGpu, NodeUnderTest
from ctaflow.calibrate.node.report import Check, NodeReport
from ctaflow.calibrate.results import Progress
from ctaflow.runtime.cuda.installation import INSTALL_HINT
from ctaflow.runtime.machine import preset_named
from ctaflow.sim import limits
from ctaflow.sim.errors import HardwareError, InputError, check_count
from ctaflow.sim.inputs.profiles import PRESETS, load_system

MAX_SECONDS = 86_400


def accept_node(
    preset: str | None = None,
    *,
    gpus: int | None = None,
    seconds: float = 60.0,
    tolerance: float = 0.1,
    progress: Progress | None = None,
    machine: NodeUnderTest | None = None,
) -> NodeReport:
    """Loads every GPU and every directed link, alone and all at once, and judges speed, bits and health.

    `preset` is by default the one nearest to the machine, and `gpus`, the number that must be there,
    is by default the preset's. Each all-at-once load lasts `seconds`. A rate may fall short of the preset's,
    and of its siblings', by the share `tolerance`. GPUs that no preset describes are held to their siblings.
    """
    _check_options(preset, gpus, seconds, tolerance)
    machine = machine or _this_node()
    found = machine.gpus()
    preset = preset or machine.preset()
    usable = [gpu for gpu in found if gpu.index is not None]
    system = None if _lacks_a_preset(machine, usable, preset) else load_system(preset)
    notes: list[str] = []
    if isinstance(machine, Diagnostics) and (error := machine.cuda_error()):
        checks = [Check(part="CUDA", subject="start", gpus=(), outcome="fail", detail=error)]
    else:
        checks = take_inventory(found, system, gpus)
    if usable:
        loaded, notes = _run_monitored(LoadTest(machine, system, usable, seconds, tolerance, progress))
        checks += loaded
    return NodeReport(
        preset=preset,
        tolerance=tolerance,
        seconds=seconds,
        gpus=tuple(found),
        checks=tuple(checks),
        culprits=find_culprits(checks, tolerance),
        notes=tuple(notes),
    )


def _this_node() -> NodeUnderTest:
    try:
        from ctaflow.calibrate.node.cuda_node import CudaNode
    except ImportError as error:
        raise HardwareError(
            f"the test needs {error.name}, which is missing. To get it, {INSTALL_HINT}"
        ) from None
    return CudaNode()


def _lacks_a_preset(machine: NodeUnderTest, gpus: Sequence[NodeGpu], preset: str) -> bool:
    """Whether no preset describes these GPUs, such as B300s, and `preset` is merely the nearest one.

    If the user asked for any other preset, the GPUs are held to it, and so fail as the wrong model.
    """
    if not gpus or any(preset_named(gpu.name) for gpu in gpus):
        return False
    try:
        return machine.preset() == preset
    except HardwareError:
        return False


def _run_monitored(loads: LoadTest) -> tuple[list[Check], list[str]]:
    """Runs the loads between two readings of the GPUs' health. Returns all checks, and notes on gaps."""
    machine = loads.machine
    if not isinstance(machine, Diagnostics):
        return loads.run(), []
    before = {gpu: machine.health(gpu) for gpu in loads.gpus}
    with machine.watching_xids(loads.gpus) as xids:
        loaded = loads.run()
    after = {gpu: replace(machine.health(gpu), xids=xids.get(gpu)) for gpu in loads.gpus}
    nvlinks = loads.system.link.planes if loads.system else None
    records, notes = judge_health(before, after, loads.loaded_s, nvlinks)
    # A GPU is blamed for its first failure, and a dead link says more than the low rate that it causes.
    return records + loaded, notes


def _check_options(preset: str | None, gpus: int | None, seconds: float, tolerance: float) -> None:
    if preset is not None and preset not in PRESETS:
        raise InputError(
            f"a node is tested against a shipped preset, and {preset!r} is none: a profile that was fitted "
            f"on this node would excuse its faults. Choose from: {', '.join(PRESETS)}"
        )
    if gpus is not None:
        check_count("the number of GPUs", gpus, limits.MAX_DEVICES)
    if not (math.isfinite(seconds) and 0 < seconds <= MAX_SECONDS):
        raise InputError(f"seconds must be above 0 and at most {MAX_SECONDS:,}, not {seconds!r}")
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must be a share between 0 and 1, such as 0.1, not {tolerance!r}")
