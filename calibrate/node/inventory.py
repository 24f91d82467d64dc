"""Checks that the GPUs that were ordered are all there."""

import statistics
from collections.abc import Sequence

from ctaflow.calibrate.node.machine import NodeGpu
from ctaflow.calibrate.node.report import Check, Verdict
from ctaflow.sim.hardware.system import System

_MEMORY_SLACK = 0.1
"""The share of memory that may be missing, for ECC and the driver.

A lost HBM stack takes an eighth or more.
"""


def take_inventory(gpus: Sequence[NodeGpu], system: System | None, ordered: int | None) -> list[Check]:
    """Checks the GPUs' count, model, SMs and memory against `system` or, without it, the majority."""
    usable = [gpu for gpu in gpus if gpu.index is not None]
    if system is None:
        wanted = statistics.mode((gpu.name, gpu.sms, round(gpu.memory_gb)) for gpu in usable)
        checks = [_count(usable, ordered or len(gpus)), _no_preset(wanted[0], ordered)]
    else:
        wanted = (system.gpu.model, system.gpu.sms, round(system.gpu.memory_gb))
        checks = [_count(usable, ordered or min(system.node.gpus, system.node.gpus_per_host))]
    listed = gpus if checks[0].outcome == "fail" else usable
    return checks + [_identify(gpu, "the preset has" if system else "most have", *wanted) for gpu in listed]


def _count(usable: Sequence[NodeGpu], expected: int) -> Check:
    missing = len(usable) < expected
    detail = f"CUDA can use {len(usable)} of the {expected} GPUs that must be there"
    if missing and usable:
        detail += f", at PCI {', '.join(gpu.pci_address for gpu in usable)}"
    return _check("GPU count", (), "fail" if missing else "pass", detail)


def _no_preset(name: str, ordered: int | None) -> Check:
    detail = f"none describes {name}, so a fault that all GPUs share would not show in their rates or sizes"
    return _check(
        "preset", (), "inconclusive", detail + ("" if ordered else ". Give their number with --devices")
    )


def _identify(gpu: NodeGpu, whose: str, model: str, sms: int, memory_gb: int) -> Check:
    if gpu.index is None:
        detail = "the driver lists it and CUDA doesn't: it has failed, or CUDA_VISIBLE_DEVICES hides it"
        return _check(gpu.uuid, (gpu,), "fail", detail)
    found = f"{gpu.name}, {gpu.sms} SMs, {gpu.memory_gb:.0f} GB"
    if (
        model.lower().replace("-", " ") in gpu.name.lower().replace("-", " ")
        and gpu.sms >= sms
        and gpu.memory_gb >= memory_gb * (1 - _MEMORY_SLACK)
    ):
        return _check(gpu.label, (gpu,), "pass", found)
    return _check(gpu.label, (gpu,), "fail", f"{found}, where {whose} {model}, {sms} SMs, {memory_gb} GB")


def _check(subject: str, gpus: tuple[NodeGpu, ...], outcome: Verdict, detail: str) -> Check:
    return Check(part="inventory", subject=subject, gpus=gpus, outcome=outcome, detail=detail)
