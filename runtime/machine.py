"""Identifies this machine's GPUs, reads their clocks, and picks the preset that describes them."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from ctaflow.runtime.cuda.driver import Driver, get_driver
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.cuda.installation import cuda_version
from ctaflow.runtime.results import Clocks, MeasuredHardware
from ctaflow.sim.case import Case
from ctaflow.sim.errors import HardwareError

_PRESETS = {"h100": "hgx-h100", "h200": "hgx-h200", "b200": "hgx-b200", "gb200": "gb200-nvl72"}
_NEAREST: dict[str | int, str] = {
    "h20": "hgx-h20",
    "b300": "hgx-b300",
    "gb300": "gb300-nvl72",
    "rtx-pro-6000": "pcie-rtx-pro-6000",
    9: "hgx-h100",
    10: "hgx-b200",
}
"""The nearest preset for a GPU that no fitted one describes, by its model or else its compute capability."""
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
"""The bits of NVML's reasons for a lowered clock. Idling and the user's own settings are left out."""


def detect_preset() -> str:
    """Returns the name of the preset nearest to this machine. Raises HardwareError if it has no GPU."""
    return preset_for(start_driver())


def start_driver() -> Driver:
    """Returns the driver. Where CUDA only says that it isn't ready, the error names Fabric Manager."""
    try:
        return get_driver()
    except HardwareError as error:
        if "CUDA_ERROR_SYSTEM_NOT_READY" not in str(error):
            raise
        raise HardwareError(
            "CUDA is not ready (error 802). GPUs behind NVSwitches need Fabric Manager, of the driver's own "
            "version, running on the host: see `systemctl status nvidia-fabricmanager`. In an NVL72 rack it "
            "runs on the switch trays"
        ) from None


def preset_for(driver: Driver) -> str:
    gpu = driver.gpus()[0]
    preset = preset_named(gpu.name) or _NEAREST.get(model_of(gpu)) or _NEAREST.get(gpu.capability[0])
    if preset is None:
        raise HardwareError(f"no preset describes {gpu.name}. Name a profile of it with --system")
    if preset == "hgx-h100" and len(driver.gpus()) > 1 and _has_direct_links(gpu):
        return "h100-direct"
    return preset


def preset_named(name: str) -> str | None:
    """Returns the preset of exactly the GPU model that the driver calls `name`, if there is one."""
    return _PRESETS.get(_model_in(name))


def model_of(gpu: GpuInfo) -> str:
    """Returns the GPU's short model name, such as `h100` for `NVIDIA H100 80GB HBM3`."""
    return _model_in(gpu.name)


def _model_in(name: str) -> str:
    found = re.search(r"\b[A-Z]{1,2}\d{2,3}\b|\bRTX PRO \d+", name)
    return (found.group().replace(" ", "-") if found else name).lower()


def mismatch(driver: Driver, case: Case) -> str | None:
    """Returns a warning if the case's system describes other GPUs than this machine has."""
    gpu, described = driver.gpus()[0], case.system.gpu
    if (
        model_of(gpu).removeprefix("g") == described.model.lower().removeprefix("g")
        and gpu.sms == described.sms
    ):
        return None
    return (
        f"this machine has {gpu.name} with {gpu.sms} SMs, but the system {case.system.name} describes "
        f"{described.model} with {described.sms}: its settings and predictions are for other hardware. "
        "`ctaflow doctor` names the nearest preset, and `ctaflow calibrate` makes a profile"
    )


def hardware(driver: Driver, gpus: Iterable[int]) -> MeasuredHardware:
    nvml = load_nvml()
    version = nvml.nvmlSystemGetDriverVersion() if nvml else "of unknown version"
    described = tuple(driver.gpus()[gpu] for gpu in gpus)
    return MeasuredHardware(gpus=described, driver=f"{version} (CUDA {cuda_version(driver.version())})")


def clocks(gpus: Iterable[GpuInfo]) -> tuple[Clocks, ...]:
    """Returns each GPU's clocks, or none if NVML is missing or refuses. A time is useful without them."""
    if (nvml := load_nvml()) is None:
        return ()
    try:
        return tuple(_clocks(nvml, gpu) for gpu in gpus)
    except nvml.NVMLError:
        return ()


@functools.cache
def load_nvml() -> Any:
    """Returns the initialised pynvml module, or None if it is missing or can't start."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _clocks(nvml: Any, gpu: GpuInfo) -> Clocks:
    handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
    reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    return Clocks(
        gpu=gpu.index,
        sm_mhz=nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
        memory_mhz=nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_MEM),
        power_w=nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
        temperature_c=nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
        throttled_by=tuple(dict.fromkeys(name for bit, name in _THROTTLES.items() if reasons & bit)),
    )


def _has_direct_links(gpu: GpuInfo) -> bool:
    """Returns whether the GPU's first NVLink ends at another GPU, and not at a switch."""
    if (nvml := load_nvml()) is None:
        return False
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        return bool(nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, 0) == nvml.NVML_NVLINK_DEVICE_TYPE_GPU)
    except nvml.NVMLError:
        return False
