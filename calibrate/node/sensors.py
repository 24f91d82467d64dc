"""Asks NVML about a GPU's present state: whether it answers, who else uses it, its clocks and its PCIe link.

NVML answers many queries with NOT_SUPPORTED in a virtual machine or a container, so each may go unanswered.
"""

import contextlib
import time

from ctaflow.calibrate.node.machine import NodeGpu, PcieLink
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.machine import clocks, load_nvml

_IDLE_PERCENT = 5
_SETTLE_S = 2.0
"""How long to wait for a GPU to look idle.

Utilisation averages up to a second, so our own loads linger in it.
"""


def listed_gpus() -> list[NodeGpu]:
    """Returns the GPUs that answer NVML, whether or not CUDA can use them. None has a CUDA index."""
    nvml, gpus = load_nvml(), []
    for number in range(nvml.nvmlDeviceGetCount() if nvml else 0):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(number)
            gpu = NodeGpu(
                index=None,
                uuid=nvml.nvmlDeviceGetUUID(handle),
                pci_address=nvml.nvmlDeviceGetPciInfo(handle).busId,
                name=nvml.nvmlDeviceGetName(handle),
            )
            gpus.append(gpu)
    return gpus


def other_work(gpu: NodeGpu, own_processes: int) -> str | None:
    """Returns what else is using the GPU, or why that can't be ruled out, or None if the GPU is idle."""
    if (nvml := load_nvml()) is None:
        return "without NVML (the nvidia-ml-py package) nothing shows that it is idle"
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        if len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)) > own_processes:
            return "another process is using it"
        # A container may not see the processes of its neighbours, but it sees their work.
        deadline = time.monotonic() + _SETTLE_S
        while (percent := nvml.nvmlDeviceGetUtilizationRates(handle).gpu) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return f"it is {percent}% utilised by something else"
            time.sleep(0.05)
    except nvml.NVMLError as error:
        return f"NVML can't show that it is idle ({error})"
    return None


def condition(gpu: GpuInfo) -> str:
    for now in clocks([gpu]):
        limits = f", held back by {' and '.join(now.throttled_by)}" if now.throttled_by else ""
        return f"{now.sm_mhz} MHz, {now.power_w:.0f} W, {now.temperature_c} °C{limits}"
    return ""


def pcie_link(gpu: NodeGpu) -> PcieLink | None:
    """Returns the GPU's PCIe link as it is now. An idle GPU lowers the link's generation to save power."""
    if (nvml := load_nvml()) is None:
        return None
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        return PcieLink(
            generation=nvml.nvmlDeviceGetCurrPcieLinkGeneration(handle),
            width=nvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
            max_generation=nvml.nvmlDeviceGetMaxPcieLinkGeneration(handle),
            max_width=nvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
        )
    except nvml.NVMLError:
        return None
