"""Reads from NVML what a GPU has recorded of its own faults. The module `health` judges these records.

NVML leaves many queries unanswered in a virtual machine, in a container or under an older driver, so each
record is optional. These queries have not yet been run on a node: tests check them against a stand-in for
NVML's library.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ctaflow.calibrate.node.machine import Health, NodeGpu, NvlinkCounter, RowRemapping
from ctaflow.calibrate.node.sensors import pcie_link
from ctaflow.runtime.machine import load_nvml

# Each table maps the name of an NVML field, without its prefix NVML_FI_DEV_, to the kind of error it counts.
_HOPPER_LINK_FIELDS = {
    "NVLINK_ERROR_DL_CRC": "CRC",
    "NVLINK_ERROR_DL_REPLAY": "replay",
    "NVLINK_ERROR_DL_RECOVERY": "recovery",
}
_BLACKWELL_LINK_FIELDS = {
    "NVLINK_COUNT_SYMBOL_ERRORS": "symbol",
    "NVLINK_COUNT_EFFECTIVE_ERRORS": "effective",
    "NVLINK_COUNT_MALFORMED_PACKET_ERRORS": "malformed packet",
    "NVLINK_COUNT_BUFFER_OVERRUN_ERRORS": "buffer overrun",
    "NVLINK_COUNT_RCV_ERRORS": "receive",
    "NVLINK_COUNT_RCV_REMOTE_ERRORS": "remote receive",
    "NVLINK_COUNT_RCV_GENERAL_ERRORS": "general receive",
    "NVLINK_COUNT_LOCAL_LINK_INTEGRITY_ERRORS": "integrity",
    "NVLINK_COUNT_LINK_RECOVERY_EVENTS": "link recovery",
    "NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS": "successful recovery",
    "NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS": "failed recovery",
}
_ALL_LINKS_FIELDS = {
    "NVLINK_ECC_DATA_ERROR_COUNT_TOTAL": "data ECC",
    "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": "flit CRC",
    "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": "data CRC",
    "NVLINK_REPLAY_ERROR_COUNT_TOTAL": "data link replay",
    "NVLINK_RECOVERY_ERROR_COUNT_TOTAL": "data link recovery",
}
_FABRIC_FLAGS = {
    "DEGRADED_BW": "its bandwidth is degraded",
    "ROUTE_UNHEALTHY": "a route is unhealthy",
    "ROUTE_RECOVERY": "a route is being recovered",
    "ACCESS_TIMEOUT_RECOVERY": "it is recovering from an access that timed out",
}
"""What each flag of the fabric's health mask means when it is true, by NVML's name for the flag."""
_MOST_XIDS = 1000
"""Reading stops after this many Xids of one GPU, since a failing GPU can raise them without end."""


def read_health(gpu: NodeGpu) -> Health:
    """Returns the GPU's records as they stand now. Xids are events, which `watching_xids` collects."""
    if (nvml := load_nvml()) is None:
        return Health()
    try:
        return _NvmlGpu(nvml, gpu).health()
    except nvml.NVMLError as error:
        return Health(lost=str(error) if _is_lost(nvml, error) else None)


@contextlib.contextmanager
def watching_xids(gpus: Sequence[NodeGpu]) -> Iterator[Mapping[NodeGpu, tuple[int, ...]]]:
    """Yields a mapping that, once the block has ended, holds the Xids that each GPU raised during the block.

    A GPU that NVML can't watch is left out of the mapping.
    """
    xids: dict[NodeGpu, tuple[int, ...]] = {}
    nvml, event_sets = load_nvml(), {}
    with contextlib.ExitStack() as stack:
        for gpu in gpus if nvml else ():
            with contextlib.suppress(nvml.NVMLError):
                events = nvml.nvmlEventSetCreate()
                stack.callback(_free, nvml, events)
                handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
                event_sets[gpu] = events
        yield xids
        xids.update((gpu, tuple(_queued_xids(nvml, events))) for gpu, events in event_sets.items())


def _queued_xids(nvml: Any, events: Any) -> Iterator[int]:
    with contextlib.suppress(nvml.NVMLError):  # NVML reports an empty queue as a timeout.
        for _ in range(_MOST_XIDS):
            yield int(nvml.nvmlEventSetWait_v2(events, 1).eventData)


def _free(nvml: Any, events: Any) -> None:
    with contextlib.suppress(nvml.NVMLError):  # A GPU that is lost must not cost the user the report.
        nvml.nvmlEventSetFree(events)


def _is_lost(nvml: Any, error: Any) -> bool:
    return error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)


class _NvmlGpu:
    """Makes NVML's queries of one GPU. A query raises an error only if the GPU is lost."""

    def __init__(self, nvml: Any, gpu: NodeGpu) -> None:
        self.nvml, self.gpu = nvml, gpu
        self.handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)

    def health(self) -> Health:
        links = range(self.nvml.NVML_NVLINK_MAX_LINKS)
        is_up = {link: up for link in links if (up := self._is_up(link)) is not None}
        rows = self._ask(self.nvml.nvmlDeviceGetRemappedRows)
        unrepairable = self._ask(self.nvml.nvmlDeviceGetUnrepairableMemoryFlag_v1)
        return Health(
            errors=self._errors(),
            pcie=pcie_link(self.gpu),
            nvlinks_up=frozenset(link for link, up in is_up.items() if up) if is_up else None,
            nvlink_errors=self._nvlink_errors(list(is_up)),
            fabric_faults=self._fabric_faults(),
            remapping=rows and RowRemapping(*rows),
            unrepairable_memory=None if unrepairable is None else bool(unrepairable),
            recovery_action=self._field("GET_GPU_RECOVERY_ACTION"),
        )

    def _is_up(self, link: int) -> bool | None:
        """Returns None if the GPU has no such link. A link that sleeps to save power counts as up."""
        if (active := self._ask(self.nvml.nvmlDeviceGetNvLinkState, link)) is None:
            return None
        return bool(active) or self._field("NVLINK_GET_STATE", link) == self.nvml.NVML_NVLINK_STATE_SLEEP

    def _errors(self) -> dict[str, int]:
        nvml = self.nvml
        ecc = {
            "corrected ECC": nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
            "uncorrected ECC": nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        }
        counts = {
            name: self._ask(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
            for name, kind in ecc.items()
        }
        counts["PCIe replay"] = self._ask(nvml.nvmlDeviceGetPcieReplayCounter)
        return {name: count for name, count in counts.items() if count is not None}

    def _nvlink_errors(self, links: Sequence[int]) -> dict[NvlinkCounter, int]:
        nvml = self.nvml
        architecture = self._ask(nvml.nvmlDeviceGetArchitecture) or 0
        # Hopper's fields are deprecated from Blackwell on, so their values there are not evidence.
        is_recent = nvml.NVML_DEVICE_ARCH_BLACKWELL <= architecture < nvml.NVML_DEVICE_ARCH_UNKNOWN
        per_link = _BLACKWELL_LINK_FIELDS if is_recent else _HOPPER_LINK_FIELDS | _BLACKWELL_LINK_FIELDS
        scopes = [*((link, per_link) for link in links), (None, _ALL_LINKS_FIELDS)]
        return {
            NvlinkCounter(kinds[name], link): count
            for link, kinds in scopes
            for name, count in self._fields(list(kinds), link or 0).items()
        }

    def _fabric_faults(self) -> tuple[str, ...] | None:
        """Returns None for a GPU that has no NVSwitch fabric to register with."""
        nvml, info = self.nvml, self.nvml.c_nvmlGpuFabricInfo_v2_t()
        answered = self._ask(nvml.nvmlDeviceGetGpuFabricInfoV, ctypes.byref(info)) is not None
        if not answered or info.state == nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
            return None
        if info.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED:
            stage = "started" if info.state == nvml.NVML_GPU_FABRIC_STATE_NOT_STARTED else "finished"
            return (f"Fabric Manager has not {stage} registering the GPU",)
        if info.status == nvml.NVML_ERROR_NOT_SUPPORTED:
            return None
        if info.status != nvml.NVML_SUCCESS:
            return (f"Fabric Manager failed to register the GPU, with NVML's error {info.status}",)
        return tuple(self._mask_faults(info.healthMask))

    def _mask_faults(self, mask: int) -> Iterator[str]:
        def constant(name: str) -> int:
            return int(getattr(self.nvml, f"NVML_GPU_FABRIC_HEALTH_MASK_{name}"))

        def value_of(flag: str) -> int:
            return mask >> constant(f"SHIFT_{flag}") & constant(f"WIDTH_{flag}")

        yield from (
            text for flag, text in _FABRIC_FLAGS.items() if value_of(flag) == constant(f"{flag}_TRUE")
        )
        if (reason := value_of("INCORRECT_CONFIGURATION")) > constant("INCORRECT_CONFIGURATION_NONE"):
            yield f"its configuration is incorrect (NVML's reason {reason}, which `nvidia-smi -q` names)"

    def _field(self, name: str, link: int = 0) -> int | None:
        return self._fields([name], link).get(name)

    def _fields(self, names: Sequence[str], link: int) -> dict[str, int]:
        """Returns the values of those fields that NVML reports. Each field has a status of its own."""
        nvml = self.nvml
        ids = [(getattr(nvml, f"NVML_FI_DEV_{name}"), link) for name in names]
        if (fields := self._ask(nvml.nvmlDeviceGetFieldValues, ids)) is None:
            return {}
        narrow = nvml.NVML_VALUE_TYPE_UNSIGNED_INT
        return {
            name: int(field.value.uiVal if field.valueType == narrow else field.value.ullVal)
            for name, field in zip(names, fields, strict=True)
            if field.nvmlReturn == nvml.NVML_SUCCESS
        }

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            return query(self.handle, *arguments)
        except self.nvml.NVMLError as error:
            if _is_lost(self.nvml, error):
                raise
            return None
