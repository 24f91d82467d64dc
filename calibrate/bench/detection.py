"""Asks the driver about this machine's GPUs and links, and notes the measurements that it refuses."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import permutations

from ctaflow.calibrate.bench import kernels
from ctaflow.runtime import machine
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.profiles import load_system, with_overrides


def this_machine(driver: Driver, base: System | None) -> System:
    """Returns `base`, or else the nearest preset, with the GPU model and SM count that the driver reports."""
    base, gpu = base or load_system(machine.preset_for(driver)), driver.gpus()[0]
    found = {"gpu.model": machine.model_of(gpu), "gpu.sms": gpu.sms}
    return with_overrides(base, {key: value for key, value in found.items() if base[key] != value})


def machine_record(driver: Driver) -> Machine:
    """Returns the GPU model and count, the driver and today's date, which a folder of raw rows records."""
    gpus = driver.gpus()
    version, _, cuda = machine.hardware(driver, [0]).driver.removesuffix(")").partition(" (CUDA ")
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    return Machine(gpu=machine.model_of(gpus[0]), gpus=len(gpus), driver=version, cuda=cuda, date=today)


def linked_gpus(driver: Driver) -> int:
    """Returns how many GPUs, counted from the first, can all reach one another's memory."""
    counts = range(1, len(driver.gpus()) + 1)
    return max(n for n in counts if all(driver.peer(*pair).access for pair in permutations(range(n), 2)))


@contextmanager
def noting_refusal(driver: Driver, task: str, notes: list[str]) -> Iterator[None]:
    """Turns a measurement that this machine can't take into a note. A fault of the GPU is raised."""
    try:
        yield
    except kernels.UnfitTimeError as error:
        notes.append(str(error))
    except HardwareError as error:
        try:
            driver.free_bytes(0)
        except HardwareError:
            raise error from None
        notes.append(f"{task}: left out, as {error}.")
