"""The acceptance test: which loads run, in what order, and what each is held to."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from ctaflow.calibrate.node.blame import LINK_TOTALS, find_culprits
from ctaflow.calibrate.node.expected import link_total_gb_s, preset_rate
from ctaflow.calibrate.node.inventory import take_inventory
from ctaflow.calibrate.node.judging import Sample, Standard, judge
from ctaflow.calibrate.node.machine import Load, LoadKind, NodeGpu, NodeUnderTest, Reading
from ctaflow.calibrate.node.report import Check, Mode, NodeReport
from ctaflow.calibrate.results import Progress, no_progress
from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.profiles import PRESETS, load_system

MAX_SECONDS = 86_400
_SHORTEST_S = 0.3
"""Long enough for the power limit to act before the half of a load that is timed."""
_SHARE_ALONE: dict[LoadKind, float] = {"compute": 0.05, "memory": 0.05, "host link": 0.01, "link": 0.01}
_HOST_LINK_TOLERANCE = 0.35
"""A far NUMA node costs a sound link up to a third. Half its lanes, or a generation less, cost a half."""


def accept_node(
    preset: str | None = None,
    *,
    gpus: int | None = None,
    seconds: float = 60.0,
    tolerance: float = 0.1,
    progress: Progress | None = None,
    machine: NodeUnderTest | None = None,
) -> NodeReport:
    """Loads every GPU and every directed link, alone and all at once, and judges speed and bits.

    `preset` is by default the one nearest to the machine, and `gpus`, the number that must be there,
    is by default the preset's. Each all-at-once load lasts `seconds`. A rate may fall short of the preset's,
    and of its siblings', by the share `tolerance`.
    """
    _check_options(preset, gpus, seconds, tolerance)
    if machine is None:
        from ctaflow.calibrate.node.cuda_node import CudaNode

        machine = CudaNode()
    found = machine.gpus()
    preset = preset or machine.preset()
    system = load_system(preset)
    usable = [gpu for gpu in found if gpu.index is not None]
    checks = take_inventory(found, system, gpus or system.node.gpus)
    if usable:
        checks += _LoadTest(machine, system, usable, seconds, tolerance, progress).run()
    return NodeReport(
        preset=preset,
        tolerance=tolerance,
        seconds=seconds,
        gpus=tuple(found),
        checks=tuple(checks),
        culprits=find_culprits(checks, tolerance),
    )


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


class _LoadTest:
    """Runs the loads. A GPU that is busy, or has faulted, is left out from then on."""

    def __init__(
        self,
        machine: NodeUnderTest,
        system: System,
        gpus: Sequence[NodeGpu],
        seconds: float,
        tolerance: float,
        progress: Progress | None,
    ) -> None:
        self.machine, self.system, self.gpus = machine, system, gpus
        self.seconds, self.tolerance = seconds, tolerance
        self.progress = progress or no_progress
        self.left_out = {gpu: f"{gpu.label} is busy: {why}" for gpu in gpus if (why := machine.busy(gpu))}
        self.loads: dict[LoadKind, list[Load]] = {
            kind: [Load(kind, ends) for ends in permutations(gpus, 2 if kind == "link" else 1)]
            for kind in _SHARE_ALONE
        }
        self.has_faulted = False
        self.steps_done = 0
        self.steps = sum(len(loads) + 1 for loads in self.loads.values() if loads)

    def run(self) -> list[Check]:
        """Everything alone first, so that a part that is bad in itself is known before the long loads."""
        kinds = [kind for kind, loads in self.loads.items() if loads]
        checks = [check for kind in kinds for check in self._alone(kind)]
        checks += [check for kind in kinds for check in self._all_at_once(kind)]
        self.progress("done", self.steps, self.steps)
        return checks

    def _alone(self, kind: LoadKind) -> list[Check]:
        seconds = self.seconds * _SHARE_ALONE[kind]
        samples = [self._sample(f"{kind}, {load.subject}", [load], seconds)[0] for load in self.loads[kind]]
        return judge(self._standard(kind, "alone"), samples, self.machine.busy)

    def _all_at_once(self, kind: LoadKind) -> list[Check]:
        seconds = self.seconds * (_SHARE_ALONE["compute"] if kind == "host link" else 1)
        samples = self._sample(f"{kind}, all at once", self.loads[kind], seconds)
        standard = self._standard(kind, "all at once")
        if kind in ("compute", "memory"):
            return judge(standard, samples, self.machine.busy)
        # Links that share a port or a PCIe switch need not share it evenly, so only sums are held to a rate.
        checks = judge(replace(standard, preset_rate=None, tolerance=None), samples, self.machine.busy)
        return checks + (self._link_totals(standard, samples) if kind == "link" else [])

    def _link_totals(self, standard: Standard, links: Sequence[Sample]) -> list[Check]:
        standard = replace(standard, preset_rate=link_total_gb_s(self.system, len(self.gpus) - 1))
        checks = []
        for end, part in enumerate(LINK_TOTALS):
            totals = [_total(gpu, [link for link in links if link.gpus[end] == gpu]) for gpu in self.gpus]
            checks += judge(replace(standard, part=part), totals, self.machine.busy)
        return checks

    def _standard(self, kind: LoadKind, mode: Mode) -> Standard:
        return Standard(
            part=kind,
            mode=mode,
            unit="TFLOP/s" if kind == "compute" else "GB/s",
            preset_rate=preset_rate(self.system, kind),
            tolerance=max(self.tolerance, _HOST_LINK_TOLERANCE) if kind == "host link" else self.tolerance,
        )

    def _sample(self, step: str, loads: Sequence[Load], seconds: float) -> list[Sample]:
        self.progress(step, self.steps_done, self.steps)
        self.steps_done += 1
        readings = {load: reading for load in loads if (reading := self._obstacle(load))}
        if ready := [load for load in loads if load not in readings]:
            readings.update(zip(ready, self.machine.sustain(ready, max(seconds, _SHORTEST_S)), strict=True))
        self._note_faults(readings, [load for load in ready if readings[load].fault])
        return [Sample(load.subject, load.gpus, readings[load]) for load in loads]

    def _note_faults(self, readings: dict[Load, Reading], faulted: Sequence[Load]) -> None:
        """One fault can leave CUDA unusable on every GPU of the process, so later ones prove nothing."""
        for load in faulted:
            self.left_out |= dict.fromkeys(load.gpus, f"{load.kind} of {load.subject} faulted")
            if self.has_faulted:
                readings[load] = Reading(skipped=f"{readings[load].fault}, perhaps from an earlier fault")
        self.has_faulted |= bool(faulted)

    def _obstacle(self, load: Load) -> Reading | None:
        for gpu in load.gpus:
            if gpu in self.left_out:
                return Reading(skipped=self.left_out[gpu])
        if load.kind == "link" and not self.machine.reaches(*load.gpus):
            return Reading(fault="there is no peer access")
        return None


def _total(gpu: NodeGpu, links: Sequence[Sample]) -> Sample:
    for link in links:
        if link.reading.skipped or link.reading.fault:
            return Sample(gpu.label, (gpu,), Reading(skipped=f"{link.subject} did not run"))
    return Sample(gpu.label, (gpu,), Reading(rate=sum(link.reading.rate for link in links)))
