"""Decides which loads run, in what order, and what standard each is held to."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from ctaflow.calibrate.node.blame import LINK_TOTALS
from ctaflow.calibrate.node.expected import HOST_LINK_FLOOR_GB_S, link_total_gb_s, preset_rate
from ctaflow.calibrate.node.judging import PartReading, Standard, judge, judge_bits
from ctaflow.calibrate.node.machine import Diagnostics, GpuLoad, LoadKind, NodeGpu, NodeUnderTest, Reading
from ctaflow.calibrate.node.report import Check, Mode
from ctaflow.calibrate.results import Progress, no_progress
from ctaflow.sim.hardware.system import System

_SHORTEST_S = 0.3
"""The shortest load. It lets the power limit act before the second half, which is the part that is timed."""
_SHARE_ALONE: dict[LoadKind, float] = {"compute": 0.05, "memory": 0.05, "host link": 0.01, "link": 0.01}
"""How long each part is loaded alone, as a share of the time for which all are loaded at once."""
_HOST_LINK_TOLERANCE = 0.35
"""A far NUMA node costs a sound host link up to a third, while half the lanes or one generation cost half."""


class LoadTest:
    """Runs the loads. A GPU that is busy, or has faulted, is left out from then on.

    With no `system`, rates are held to the siblings alone.
    """

    def __init__(
        self,
        machine: NodeUnderTest,
        system: System | None,
        gpus: Sequence[NodeGpu],
        seconds: float,
        tolerance: float,
        progress: Progress | None,
    ) -> None:
        self.machine, self.system, self.gpus = machine, system, gpus
        self.seconds, self.tolerance = seconds, tolerance
        self.progress = progress or no_progress
        self.left_out = {gpu: f"{gpu.label} is busy: {why}" for gpu in gpus if (why := machine.busy(gpu))}
        self.loads: dict[LoadKind, list[GpuLoad]] = {
            kind: [GpuLoad(kind, ends) for ends in permutations(gpus, 2 if kind == "link" else 1)]
            for kind in _SHARE_ALONE
        }
        self.has_faulted = False
        self.loaded_s = 0.0
        self.steps_done = 0
        self.steps = sum(len(loads) + 1 for loads in self.loads.values() if loads) + isinstance(
            machine, Diagnostics
        )

    def run(self) -> list[Check]:
        """Returns the checks of all loads.

        Parts run alone first, so a bad one is known before the long loads.
        """
        kinds = [kind for kind, loads in self.loads.items() if loads]
        checks = [check for kind in kinds for check in self._alone(kind)]
        checks += [check for kind in kinds for check in self._all_at_once(kind)]
        if isinstance(self.machine, Diagnostics):  # Last, as NCCL may leave the GPUs hung.
            checks.append(self._nccl(self.machine))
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

    def _link_totals(self, standard: Standard, links: Sequence[PartReading]) -> list[Check]:
        standard = replace(
            standard, preset_rate=link_total_gb_s(self.system, len(self.gpus) - 1) if self.system else None
        )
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
            preset_rate=preset_rate(self.system, kind) if self.system else None,
            tolerance=max(self.tolerance, _HOST_LINK_TOLERANCE) if kind == "host link" else self.tolerance,
            floor=HOST_LINK_FLOOR_GB_S if (kind, mode) == ("host link", "alone") else 0.0,
        )

    def _nccl(self, machine: Diagnostics) -> Check:
        self.progress("NCCL", self.steps_done, self.steps)
        if self.left_out:
            reading = Reading(skipped=next(iter(self.left_out.values())))
        else:
            reading = machine.all_reduce(self.gpus)
        outcome, detail = judge_bits(reading) or ("pass", "it started, and every sum was right")
        return Check(part="NCCL", subject="all-reduce", gpus=(), outcome=outcome, detail=detail)

    def _sample(self, step: str, loads: Sequence[GpuLoad], seconds: float) -> list[PartReading]:
        self.progress(step, self.steps_done, self.steps)
        self.steps_done += 1
        readings = {load: reading for load in loads if (reading := self._obstacle(load))}
        if ready := [load for load in loads if load not in readings]:
            seconds = max(seconds, _SHORTEST_S)
            readings.update(zip(ready, self.machine.sustain(ready, seconds), strict=True))
            self.loaded_s += seconds
        self._note_faults(readings, [load for load in ready if readings[load].fault])
        return [PartReading(load.subject, load.gpus, readings[load]) for load in loads]

    def _note_faults(self, readings: dict[GpuLoad, Reading], faulted: Sequence[GpuLoad]) -> None:
        """Leaves the GPUs of faulted loads out of later loads, and records later faults as skips.

        One fault can leave CUDA unusable on every GPU of the process, so later faults prove nothing.
        """
        for load in faulted:
            self.left_out |= dict.fromkeys(load.gpus, f"{load.kind} of {load.subject} faulted")
            if self.has_faulted:
                readings[load] = Reading(skipped=f"{readings[load].fault}, perhaps from an earlier fault")
        self.has_faulted |= bool(faulted)

    def _obstacle(self, load: GpuLoad) -> Reading | None:
        for gpu in load.gpus:
            if gpu in self.left_out:
                return Reading(skipped=self.left_out[gpu])
        if load.kind == "link" and not self.machine.reaches(*load.gpus):
            return Reading(fault="there is no peer access")
        return None


def _total(gpu: NodeGpu, links: Sequence[PartReading]) -> PartReading:
    for link in links:
        if link.reading.skipped or link.reading.fault:
            return PartReading(gpu.label, (gpu,), Reading(skipped=f"{link.subject} did not run"))
    return PartReading(gpu.label, (gpu,), Reading(rate=sum(link.reading.rate for link in links)))
