"""What NVML knows and CUDA doesn't: failed GPUs, other people's jobs, clocks, links and error counters.

NVML answers many queries with NOT_SUPPORTED in a virtual machine or a container, so each may go unanswered.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from ctaflow.calibrate.node.machine import ErrorCounter, Health, NodeGpu, PcieLink, RowRemapping
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.machine import clocks, load_nvml

_IDLE_PERCENT = 5
_SETTLE_S = 2.0
"""Utilisation is an average over up to a second, so a load of our own lingers in it."""
_NVLINK_ERROR_FIELDS = {
    # Up to Hopper
    "NVML_FI_DEV_NVLINK_ERROR_DL_CRC": "CRC",
    "NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY": "replay",
    "NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY": "recovery",
    # Blackwell
    "NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS": "receive",
    "NVML_FI_DEV_NVLINK_COUNT_LOCAL_LINK_INTEGRITY_ERRORS": "integrity",
    "NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS": "recovery",
}


def listed_gpus() -> list[NodeGpu]:
    """Those that still answer the driver, with no CUDA index."""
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
    """What else is using the GPU, or why that can't be ruled out."""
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
    """It must be asked under load, since an idle GPU lowers its link's generation to save power."""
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


def health(gpu: NodeGpu) -> Health:
    if (nvml := load_nvml()) is None:
        return Health()
    try:
        return _Device(nvml, nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).health()
    except nvml.NVMLError as error:
        return Health(lost=str(error) if _is_lost(nvml, error) else None)


def _is_lost(nvml: Any, error: Any) -> bool:
    return error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)


class _Device:
    """NVML's queries of one GPU. They raise only if it is lost."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self.nvml, self.handle = nvml, handle

    def health(self) -> Health:
        states = {
            link: up
            for link in range(self.nvml.NVML_NVLINK_MAX_LINKS)
            if (up := self._is_up(link)) is not None
        }
        rows = self._ask(self.nvml.nvmlDeviceGetRemappedRows)
        return Health(
            nvlinks_up=frozenset(link for link, up in states.items() if up) if states else None,
            errors=self._gpu_errors() | self._nvlink_errors([link for link, up in states.items() if up]),
            remapping=rows and RowRemapping(*rows),
        )

    def _is_up(self, link: int) -> bool | None:
        """None past its last link. One that sleeps to save power is up."""
        if (active := self._ask(self.nvml.nvmlDeviceGetNvLinkState, link)) is None:
            return None
        return (
            bool(active)
            or self._field("NVML_FI_DEV_NVLINK_GET_STATE", link) == self.nvml.NVML_NVLINK_STATE_SLEEP
        )

    def _gpu_errors(self) -> dict[ErrorCounter, int]:
        nvml = self.nvml
        ecc = {
            "corrected": nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
            "uncorrected": nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        }
        counts = {
            f"{name} ECC": self._ask(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
            for name, kind in ecc.items()
        }
        counts["PCIe replay"] = self._ask(nvml.nvmlDeviceGetPcieReplayCounter)
        return {ErrorCounter(kind): count for kind, count in counts.items() if count is not None}

    def _nvlink_errors(self, links: list[int]) -> dict[ErrorCounter, int]:
        return {
            ErrorCounter(kind, link): count
            for link in links
            for field, kind in _NVLINK_ERROR_FIELDS.items()
            if (count := self._field(field, link)) is not None
        }

    def _field(self, name: str, link: int) -> int | None:
        """A field has a status of its own, beside the call's."""
        fields = self._ask(self.nvml.nvmlDeviceGetFieldValues, [(getattr(self.nvml, name), link)])
        if fields is None or (field := fields[0]).nvmlReturn != self.nvml.NVML_SUCCESS:
            return None
        is_32_bit = field.valueType == self.nvml.NVML_VALUE_TYPE_UNSIGNED_INT
        return int(field.value.uiVal if is_32_bit else field.value.ullVal)

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            return query(self.handle, *arguments)
        except self.nvml.NVMLError as error:
            if _is_lost(self.nvml, error):
                raise
            return None
