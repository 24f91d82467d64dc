"""Checks that the GPUs of the preset are all there."""

from collections.abc import Sequence

from ctaflow.calibrate.node.machine import NodeGpu
from ctaflow.calibrate.node.report import Check
from ctaflow.sim.hardware.system import System

_MEMORY_SLACK = 0.1
"""ECC and the driver keep some memory for themselves. A lost HBM stack takes an eighth or more."""


def take_inventory(gpus: Sequence[NodeGpu], system: System, expected: int) -> list[Check]:
    usable = [gpu for gpu in gpus if gpu.index is not None]
    missing = len(usable) < expected
    detail = f"CUDA can use {len(usable)} of the {expected} GPUs that must be there"
    if missing and usable:
        detail += f", at PCI {', '.join(gpu.pci_address for gpu in usable)}"
    count = Check(
        part="inventory", subject="GPU count", gpus=(), outcome="fail" if missing else "pass", detail=detail
    )
    return [count, *(_identify(gpu, system) for gpu in (gpus if missing else usable))]


def _identify(gpu: NodeGpu, system: System) -> Check:
    wanted = system.gpu
    found = f"{gpu.name}, {gpu.sms} SMs, {gpu.memory_gb:.0f} GB"
    if gpu.index is None:
        problem = "the driver lists it and CUDA doesn't: it has failed, or CUDA_VISIBLE_DEVICES hides it"
    elif (
        wanted.model.lower() not in gpu.name.lower()
        or gpu.sms < wanted.sms
        or gpu.memory_gb < wanted.memory_gb * (1 - _MEMORY_SLACK)
    ):
        problem = f"{found}, where the preset has {wanted.model}, {wanted.sms} SMs, {wanted.memory_gb:.0f} GB"
    else:
        problem = None
    return Check(
        part="inventory",
        subject=gpu.uuid if gpu.index is None else gpu.label,
        gpus=(gpu,),
        outcome="fail" if problem else "pass",
        detail=problem or found,
    )
