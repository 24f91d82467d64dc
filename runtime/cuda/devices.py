"""Opens a Plan's devices: whole GPUs or SM partitions, and their streams."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Partition, Stream
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.plan.plan import Plan

_OLDEST_CAPABILITY = (9, 0)
_CHOOSE_GPUS = "Choose GPUs that NVLink joins with CUDA_VISIBLE_DEVICES (`ctaflow doctor` lists the pairs)"


@dataclass(frozen=True)
class DeviceSet:
    driver: Driver
    devices: tuple[Device, ...]

    def stream(self, device: int, name: str = "main") -> Stream:
        """Returns a device's stream of this name. All cases on the same devices share it."""
        return self.joint_stream((device,), name)

    def joint_stream(self, devices: tuple[int, ...], name: str) -> Stream:
        """Returns a stream that runs on the SMs of all these partitions, or of one whole GPU."""
        first, partition = self.devices[devices[0]], None
        if first.partition:
            partition = _partition(self.driver, first, len(self.devices), tuple(sorted(devices)))
        return _stream(self.driver, first.gpu, partition, name)


def home_stream(driver: Driver, gpu: int) -> Stream:
    """Returns the whole-GPU stream from which runs fork and to which they join. It also fills memory."""
    return _stream(driver, gpu, None, None)


def open_devices(driver: Driver, devices: Sequence[Device]) -> DeviceSet:
    """Opens whole GPUs, or equal partitions of one GPU."""
    check_devices(driver, devices)
    if devices[0].partition:
        _groups(driver, devices[0], len(devices))
    return DeviceSet(driver, tuple(devices))


def check_devices(driver: Driver, devices: Sequence[Device]) -> None:
    """Refuses devices that this machine lacks, and GPUs that can't reach one another's memory."""
    found, gpus = driver.gpus(), dict.fromkeys(device.gpu for device in devices)
    if (needed := max(gpus) + 1) > len(found):
        raise HardwareError(
            f"this case needs {needed} GPUs, and this machine has {len(found)}. Use fewer devices, or split "
            f"one GPU into partitions with --sms {max(found[0].sms // len(devices) // 8 * 8, 2)}"
        )
    for gpu in (found[index] for index in gpus):
        if gpu.capability < _OLDEST_CAPABILITY:
            raise HardwareError(f"GPU {gpu.index} ({gpu.name}) is too old: running needs Hopper or Blackwell")
    for source, target in permutations(gpus, 2):
        if not driver.peer(source, target).access:
            raise HardwareError(f"GPU {source} has no peer access to GPU {target}. {_CHOOSE_GPUS}")


def check_atomics(driver: Driver, plan: Plan) -> None:
    """Refuses a plan that hands tiles between GPUs that have no native atomics."""
    gpus = {name: plan.devices[op.device].gpu for name, op in plan.tiled.items()}
    for source, target in sorted({(gpus[name], gpus[fed]) for name in gpus for fed in plan.consumers[name]}):
        if source != target and not driver.peer(source, target).atomics:
            raise HardwareError(
                f"GPU {source} has no native peer atomics to GPU {target}, which the protocol needs. "
                f"{_CHOOSE_GPUS}, or use --strategy tp"
            )


@functools.cache
def _groups(driver: Driver, like: Device, count: int) -> Sequence[object]:
    gpu, sms = like.gpu, like.sms
    # cuBLAS can use all its kernels only if the split keeps the SMs of each thread block cluster together.
    made = driver.split(gpu, count, sms) or driver.split(gpu, count, sms, keep_clusters=False)
    if not made:
        info = driver.gpus()[gpu]
        raise HardwareError(
            f"GPU {gpu} ({info.name}, {info.sms} SMs) cannot be split into {count} x {sms} SMs. "
            "A partition has an even number of SMs, at best a multiple of 8, and all must fit in the GPU"
        )
    return made


@functools.cache
def _partition(driver: Driver, like: Device, count: int, members: tuple[int, ...]) -> Partition:
    groups = _groups(driver, like, count)
    return driver.partition(like.gpu, [groups[member] for member in members])


@functools.cache
def _stream(driver: Driver, gpu: int, partition: Partition | None, name: str | None) -> Stream:
    # Without priority, NCCL would wait for SMs until the GEMM beside it had started its last wave.
    return driver.stream(gpu, partition, urgent=name == "collective")
