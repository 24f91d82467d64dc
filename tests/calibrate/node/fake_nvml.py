"""Stands in for libnvidia-ml.so beneath the real pynvml, so that pynvml's own wrappers are exercised too."""

import functools
from collections import Counter
from ctypes import cast
from dataclasses import dataclass, field

import pynvml

NOT_SUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED
HOPPER_FIELDS = (38, 45, 52, 59, 161, 162, 163)
BLACKWELL_FIELDS = (160, *range(201, 223))
HEALTHY_FABRIC = 0x1AA
"""Four flags of two bits that are each false, and a configuration with nothing incorrect."""
SLEEP = 2


@dataclass
class FakeGpu:
    name: str
    link_fields: tuple = HOPPER_FIELDS
    architecture: int = pynvml.NVML_DEVICE_ARCH_HOPPER
    links: list = field(default_factory=lambda: [1] * 18)
    """0 is down, 1 is up and 2 is asleep."""
    pcie: tuple = (5, 16)
    most_pcie: tuple = (5, 16)
    rows: tuple = (0, 0, 0, 0)
    unrepairable: int = 0
    recovery_action: int = 0
    fabric: tuple = (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, 0, HEALTHY_FABRIC)
    """The fabric's state, status and health mask."""
    xids: list = field(default_factory=list)
    """The Xids that wait to be delivered. Registering for events clears the list."""
    counts: Counter = field(default_factory=Counter)
    """Error counts, keyed by `corrected`, `uncorrected`, `replays`, or a field's id and a link."""
    refusals: dict = field(default_factory=dict)
    """Maps part of a function's name to the error status that every such function returns."""


class FakeNvml:
    """Each method has the arguments of its C function, with the GPU for the handle."""

    def __init__(self, gpus):
        self.gpus = gpus
        self.event_sets = {}
        """The GPU that each open set watches, by the set's address."""

    def function(self, name):
        return functools.partial(self._call, name.partition("_v")[0].removeprefix("nvml"))

    def _call(self, name, *arguments):
        if not hasattr(self, name):
            return NOT_SUPPORTED
        arguments = [getattr(each, "_obj", each) for each in arguments]
        if arguments and isinstance(arguments[0], pynvml.c_nvmlDevice_t):
            gpu = arguments[0] = self.gpus[cast(arguments[0], pynvml.c_void_p).value - 1]
            for key, status in gpu.refusals.items():
                if key in name:
                    return status
        return getattr(self, name)(*arguments) or 0

    def InitWithFlags(self, flags):
        pass

    def SystemGetDriverVersion(self, text, size):
        text.value = b"580.65.06"

    SystemGetNVMLVersion = SystemGetDriverVersion

    def DeviceGetCount(self, count):
        count.value = len(self.gpus)

    def DeviceGetHandleByIndex(self, index, handle):
        pynvml.c_void_p.from_buffer(handle).value = index.value + 1

    def DeviceGetHandleByUUID(self, uuid, handle):
        pynvml.c_void_p.from_buffer(handle).value = int(uuid.value.removeprefix(b"GPU-")) + 1

    def _index(self, gpu):
        return [each is gpu for each in self.gpus].index(True)

    def DeviceGetUUID(self, gpu, text, size):
        text.value = b"GPU-%d" % self._index(gpu)

    def DeviceGetName(self, gpu, text, size):
        text.value = gpu.name.encode()

    def DeviceGetPciInfo(self, gpu, info):
        info.busId = b"0000:%02d:00.0" % self._index(gpu)

    def DeviceGetCurrPcieLinkGeneration(self, gpu, out):
        out.value = gpu.pcie[0]

    def DeviceGetCurrPcieLinkWidth(self, gpu, out):
        out.value = gpu.pcie[1]

    def DeviceGetMaxPcieLinkGeneration(self, gpu, out):
        out.value = gpu.most_pcie[0]

    def DeviceGetMaxPcieLinkWidth(self, gpu, out):
        out.value = gpu.most_pcie[1]

    def DeviceGetPcieReplayCounter(self, gpu, out):
        out.value = gpu.counts["replays"]

    def DeviceGetTotalEccErrors(self, gpu, kind, since, out):
        assert since.value == pynvml.NVML_VOLATILE_ECC
        out.value = gpu.counts[("corrected", "uncorrected")[kind.value]]

    def DeviceGetRemappedRows(self, gpu, *outs):
        for out, value in zip(outs, gpu.rows, strict=True):
            out.value = value

    def DeviceGetArchitecture(self, gpu, out):
        out.value = gpu.architecture

    def DeviceGetUnrepairableMemoryFlag(self, gpu, out):
        out.unrepairableMemory = gpu.unrepairable

    def DeviceGetGpuFabricInfoV(self, gpu, info):
        assert info.version == pynvml.nvmlGpuFabricInfo_v2
        info.state, info.status, info.healthMask = gpu.fabric

    def EventSetCreate(self, events):
        address = pynvml.c_void_p.from_buffer(events).value = max(self.event_sets, default=0) + 1
        self.event_sets[address] = None

    def DeviceRegisterEvents(self, gpu, kinds, events):
        assert kinds.value == pynvml.nvmlEventTypeXidCriticalError
        self.event_sets[cast(events, pynvml.c_void_p).value] = gpu
        gpu.xids.clear()

    def EventSetWait(self, events, out, timeout_ms):
        if not (xids := self.event_sets[cast(events, pynvml.c_void_p).value].xids):
            return pynvml.NVML_ERROR_TIMEOUT
        out.eventData = xids.pop(0)
        return 0

    def EventSetFree(self, events):
        del self.event_sets[cast(events, pynvml.c_void_p).value]

    def DeviceGetNvLinkState(self, gpu, link, out):
        if link >= len(gpu.links):
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        out.value = gpu.links[link] == 1
        return 0

    def DeviceGetFieldValues(self, gpu, count, fields):
        for each in fields[: count.value]:
            if each.fieldId == pynvml.NVML_FI_DEV_NVLINK_GET_STATE:
                each.value.ullVal = 2**40  # What lies above a 32-bit value is undefined.
                each.valueType, each.value.uiVal = (
                    pynvml.NVML_VALUE_TYPE_UNSIGNED_INT,
                    gpu.links[each.scopeId],
                )
            elif each.fieldId == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION:
                each.valueType, each.value.uiVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, gpu.recovery_action
            elif each.fieldId in gpu.link_fields:
                each.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
                each.value.ullVal = gpu.counts[each.fieldId, each.scopeId]
            else:
                each.nvmlReturn, each.value.ullVal = NOT_SUPPORTED, 12345
