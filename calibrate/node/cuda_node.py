"""Runs the acceptance test's loads on real GPUs. Those between several GPUs have not yet been run."""

import math
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from ctaflow.calibrate.node import all_reduce, nvml_health, sensors
from ctaflow.calibrate.node.exercises import Checker, Exercise, Products, Stores
from ctaflow.calibrate.node.machine import GpuLoad, Health, NodeGpu, Reading
from ctaflow.calibrate.node.sustain import Runner
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import GpuInfo, Stream
from ctaflow.runtime.machine import preset_for, preset_named, start_driver
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.errors import CtaflowError, HardwareError

_MEMORY_BUFFER_BYTES = 2**31
_MEMORY_SHARE = 0.9
"""The share of a GPU's free memory that the memory load writes and checks."""
_LINK_BUFFER_BYTES = 2**29
_HOST_BUFFER_BYTES = 2**27
_BLOCKS_PER_SM = 2
"""Two blocks take half of an SM's threads, so that writing and checking kernels fit side by side."""
_NEVER_FREED: list[object] = []
"""Keeps the memory of failed loads alive, because freeing it would wait for a kernel that has hung."""


class CudaNode:
    def __init__(self) -> None:
        self._streams: dict[tuple[int, int], Stream] = {}
        self._seen: tuple[GpuInfo, ...] = ()
        self._cuda_error: str | None = None

    @property
    def _driver(self) -> Driver:
        return start_driver()

    def gpus(self) -> list[NodeGpu]:
        try:
            self._seen = self._driver.gpus()
        except HardwareError as error:
            # A library that doesn't load is bad setup. Any other failure to start counts against the node.
            if isinstance(error.__cause__, ImportError | OSError | RuntimeError):
                raise
            self._cuda_error = str(error)
        usable = {gpu.uuid: _node_gpu(gpu) for gpu in self._seen}
        return [*usable.values(), *(gpu for gpu in sensors.listed_gpus() if gpu.uuid not in usable)]

    def preset(self) -> str:
        listed = sensors.listed_gpus() if self._cuda_error else []
        return (preset_named(listed[0].name) if listed else None) or preset_for(self._driver)

    def cuda_error(self) -> str | None:
        return self._cuda_error

    def health(self, gpu: NodeGpu) -> Health:
        return nvml_health.read_health(gpu)

    def watching_xids(
        self, gpus: Sequence[NodeGpu]
    ) -> AbstractContextManager[Mapping[NodeGpu, tuple[int, ...]]]:
        return nvml_health.watching_xids(gpus)

    def all_reduce(self, gpus: Sequence[NodeGpu]) -> Reading:
        try:
            return Reading(wrong_words=all_reduce.wrong_sums(self._driver, [_index(gpu) for gpu in gpus]))
        except (CtaflowError, RuntimeError) as error:
            return _failed(error)

    def busy(self, gpu: NodeGpu) -> str | None:
        # Containers renumber processes, so ours is known by its context and not by its id.
        _, ours = self._driver.call("cuDevicePrimaryCtxGetState", gpu.index)
        return sensors.other_work(gpu, own_processes=int(ours))

    def reaches(self, sender: NodeGpu, receiver: NodeGpu) -> bool:
        return self._driver.peer(_index(sender), _index(receiver)).access

    def sustain(self, loads: Sequence[GpuLoad], seconds: float) -> list[Reading]:
        runners, readings = self._prepare(loads)
        with collection_paused():
            end = time.monotonic() + seconds
            active = _advance(list(runners.values()), end, until=end - seconds / 10)
            with ThreadPoolExecutor(1) as pool:  # NVML takes milliseconds, which the GPUs would idle through.
                answers = pool.map(self._sense, runners)
                _advance(active, end, until=math.inf)
        for (load, runner), sensed in zip(runners.items(), answers, strict=True):
            readings[load] = runner.reading(sensed)
        if any(reading.fault for reading in readings.values()):
            _NEVER_FREED.append(runners)
        return [readings[load] for load in loads]

    def _sense(self, load: GpuLoad) -> Reading:
        """Reads from NVML the clocks or the PCIe link of the part under load, while the load still runs."""
        if load.kind == "compute":
            return Reading(condition=sensors.condition(self._seen[_index(load.gpus[0])]))
        return Reading(pcie=sensors.pcie_link(load.gpus[0]) if load.kind == "host link" else None)

    def _prepare(self, loads: Sequence[GpuLoad]) -> tuple[dict[GpuLoad, Runner], dict[GpuLoad, Reading]]:
        """Returns a runner for each load that can start, and a reading for each that can't.

        All memory and kernels are set up before any load starts, as allocating and loading wait for running
        kernels.
        """
        runners, readings = {}, {}
        streams_taken: Counter[int] = Counter()
        sharers = Counter(load.gpus[0] for load in loads)

        def checker(gpu: NodeGpu) -> Checker:
            key = (_index(gpu), streams_taken[_index(gpu)])
            streams_taken[key[0]] += 1
            if key not in self._streams:
                self._streams[key] = self._driver.stream(key[0])
            blocks = gpu.sms * _BLOCKS_PER_SM // max(sharers[gpu], 1)
            return Checker(self._driver, self._seen[key[0]], self._streams[key], max(blocks, 1))

        for load in loads:
            try:
                runners[load] = Runner(self._exercise(load, checker(load.gpus[0]), checker(load.gpus[-1])))
            except (CtaflowError, RuntimeError) as error:
                readings[load] = _failed(error)
        return runners, readings

    def _exercise(self, load: GpuLoad, writer: Checker, checker: Checker) -> Exercise:
        driver, gpu = self._driver, checker.stream.gpu
        if load.kind == "compute":
            return Products(checker)
        if load.kind == "memory":
            count = max(int(driver.free_bytes(gpu) * _MEMORY_SHARE) // _MEMORY_BUFFER_BYTES, 2)
            buffers = [driver.allocate(gpu, _MEMORY_BUFFER_BYTES) for _ in range(count)]
            return Stores(writer, checker, buffers, 2 * _MEMORY_BUFFER_BYTES / 1e9)  # Written and read.
        if load.kind == "host link":
            buffers = [driver.allocate_host(_HOST_BUFFER_BYTES, through_gpu=gpu) for _ in range(2)]
        else:
            driver.enable_peer(writer.stream.gpu, gpu)
            buffers = [driver.allocate(gpu, _LINK_BUFFER_BYTES) for _ in range(2)]
        return Stores(writer, checker, buffers, buffers[0].size / 1e9)


def _failed(error: Exception) -> Reading:
    """Turns an error into a reading. A lack of memory or of a library skips the load, and is no fault."""
    if re.search("out.of.memory|library was not found|needs NVRTC", str(error), re.IGNORECASE):
        return Reading(skipped=str(error))
    _NEVER_FREED.append(error)  # Its traceback holds what was allocated.
    return Reading(fault=str(error))


def _advance(runners: list[Runner], end: float, until: float) -> list[Runner]:
    while runners and time.monotonic() < until:
        runners = [runner for runner in runners if runner.advance(end)]
    return runners


def _index(gpu: NodeGpu) -> int:
    assert gpu.index is not None, "loads only name GPUs that CUDA can use"
    return gpu.index


def _node_gpu(gpu: GpuInfo) -> NodeGpu:
    return NodeGpu(
        index=gpu.index,
        uuid=gpu.uuid,
        pci_address=gpu.pci_address,
        name=gpu.name,
        sms=gpu.sms,
        memory_gb=gpu.memory_bytes / 1e9,
    )
