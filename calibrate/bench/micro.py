"""Microbenchmarks of launches, memory and links. `formulas` holds what the models expect of each.

The benchmarks between two or more GPUs have not been run on hardware.
"""

import statistics
import timeit
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

import numpy as np

from ctaflow.calibrate.rows import MicroRow
from ctaflow.runtime.cuda.build import Source, architecture, build
from ctaflow.runtime.cuda.devices import home_stream, open_devices
from ctaflow.runtime.cuda.driver import WAIT_S, Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.launchers import elementwise
from ctaflow.runtime.launchers.nccl import Nccl
from ctaflow.runtime.measurement.timing import Stopwatch
from ctaflow.runtime.ranks.caller import ranks_for
from ctaflow.runtime.ranks.hosting import Remote
from ctaflow.runtime.ranks.world import Need, World
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.inputs.nccl_log import CollectiveTime
from ctaflow.sim.ops.collective import CollectiveKind

MIB = 2**20

_SAMPLES = 9
_ROW_BYTES = 4096
_CHAIN_LENGTHS = (1, 4, 32)
_HOP_SMS = 64
_EAGER_LAUNCHES = 200
_LOADS = 512
_LOAD_STRIDE_BYTES = 128
_COLLECTIVES: tuple[CollectiveKind, ...] = ("all_reduce", "all_gather", "reduce_scatter")
_COLLECTIVE_BYTES = tuple(2**power for power in range(15, 30, 2))
_CALLS_IN_A_ROW = 10


class Microbenchmarks:
    """Each public method times one mechanism, and yields rows for the GPU called `model`."""

    def __init__(self, driver: Driver, model: str) -> None:
        self._driver, self._gpus, self._model = driver, driver.gpus(), model

    def launches(self) -> Iterator[MicroRow]:
        devices = open_devices(self._driver, [Device(0, _HOP_SMS, partition=True)] * 2)
        streams = [devices.stream(0), devices.stream(1)]
        memory = self._matrix(0, _ROW_BYTES)
        kernels = [elementwise.pointwise(self._driver, stream, memory, memory) for stream in streams]
        for count in _CHAIN_LENGTHS:
            yield self._row("launches", self._time_us(streams[:1], [kernels[0]] * count), size=count)
        for count in _CHAIN_LENGTHS[1:]:
            hops = [self._hop(kernels[i % 2], streams[i % 2], streams[1 - i % 2]) for i in range(count)]
            yield self._row("hops", self._time_us(streams, hops), size=count)

        with self._driver.on(0):
            host_us = timeit.timeit(kernels[0], number=_EAGER_LAUNCHES) / _EAGER_LAUNCHES * 1e6
        self._driver.wait(streams[0])
        yield self._row("host_launch", host_us)

    def memory(self, sms: int) -> Iterator[MicroRow]:
        """Times copies on `sms` SMs, from sizes that fit in L2 to sizes that stream through HBM."""
        device = Device(0, sms, partition=sms < self._gpus[0].sms)
        stream = open_devices(self._driver, [device]).stream(0)
        for size in (mib * MIB for mib in (4, 16, 32, 64, 128, 1024)):
            source, target = self._matrix(0, size // 2), self._matrix(0, size // 2)
            copy = elementwise.pointwise(self._driver, stream, target, source)
            yield self._row("stream", self._time_us([stream], [copy]), sms=sms, size=size)

    def host_link(self) -> Iterator[MicroRow]:
        yield from self._link("host", home_stream(self._driver, 0), None, (8 * MIB, 32 * MIB))

    def peer_link(self) -> Iterator[MicroRow]:
        """Times the link from the first GPU to the second. Only `validate --node` tries every pair."""
        stream = home_stream(self._driver, 0)
        self._driver.enable_peer(0, 1)
        yield from self._link("peer", stream, 1, (32 * MIB, 256 * MIB))
        for size in (_ROW_BYTES, 32 * MIB, 256 * MIB):
            source, target = self._matrix(0, size), self._matrix(1, size)
            copy = self._driver.copy(stream, target, source)
            yield self._row("peer_copy", self._time_us([stream], [copy]), size=size)

    def collectives(self, ranks: int) -> Iterator[CollectiveTime]:
        """Times NCCL's collectives as nccl-tests does, by the mean of several calls in a row."""
        devices = [Device(gpu.index, gpu.sms) for gpu in self._gpus[:ranks]]
        world = Remote(ranks_for(self._driver, devices), lambda own: own, run_s=WAIT_S)
        for size in _COLLECTIVE_BYTES:
            for kind, each_us in world.call(collective_times_us, size).items():
                yield CollectiveTime(
                    gpu=self._model, op=kind, ranks=ranks, bytes=size, latency_us=round(each_us, 2)
                )

    def _link(
        self, name: str, stream: Stream, far_gpu: int | None, sizes: Sequence[int]
    ) -> Iterator[MicroRow]:
        """Times stores to `far_gpu`, or to the host if that is None, and the latency of loads from there."""
        for size in sizes:
            source, target = self._matrix(0, size), self._matrix(far_gpu, size)
            store = elementwise.pointwise(self._driver, stream, target, source)
            yield self._row(f"{name}_store", self._time_us([stream], [store]), size=size)
        zeros = self._allocate(far_gpu, 2 * _LOADS * _LOAD_STRIDE_BYTES)
        short_us, long_us = (
            self._time_us([stream], [self._chase(stream, zeros, n * _LOADS)]) for n in (1, 2)
        )
        yield self._row(f"{name}_load", (long_us - short_us) / _LOADS)

    def _chase(self, stream: Stream, zeros: Memory, loads: int) -> Enqueue:
        cubin = build(chase_source(architecture(self._gpus[stream.gpu].capability))).cubin
        kernel = self._driver.kernel(stream.gpu, cubin, "chase")
        return self._driver.launch(stream, kernel, 1, 1, (np.uint64(zeros.address), np.uint32(loads)))

    def _hop(self, kernel: Enqueue, stream: Stream, following: Stream) -> Enqueue:
        done = self._driver.event(stream.gpu)

        def enqueue() -> None:
            kernel()
            self._driver.record(stream, done)
            self._driver.wait_event(following, done)

        return enqueue

    def _time_us(self, streams: Iterable[Stream], steps: Sequence[Enqueue]) -> float:
        return _median_us(World(self._driver, [Device(0, self._gpus[0].sms)]), streams, steps)

    def _allocate(self, gpu: int | None, size: int) -> Memory:
        """Allocates zeroed memory on a GPU or, if `gpu` is None, in pinned host memory."""
        memory = self._driver.allocate_host(size) if gpu is None else self._driver.allocate(gpu, size)
        self._driver.fill(memory)
        return memory

    def _matrix(self, gpu: int | None, size: int) -> Matrix:
        return Matrix.over(self._allocate(gpu, size), size // _ROW_BYTES, _ROW_BYTES // BF16_BYTES)

    def _row(self, benchmark: str, latency_us: float, *, sms: int = 1, size: int = 1) -> MicroRow:
        return MicroRow(
            gpu=self._model, benchmark=benchmark, sms=sms, size=size, latency_us=round(latency_us, 3)
        )


def collective_times_us(world: World, size: int) -> dict[CollectiveKind, float]:
    """Times each kind of collective on a buffer of `size` bytes. Every rank calls it."""
    assert world.rank is not None
    ranks, nccl, stream = range(len(world.devices)), world.service(Nccl), home_stream(world.driver, world.gpu)
    memory = world.allocate([Need(rank, size) for rank in ranks])[world.rank]
    world.driver.fill(memory)
    buffer, times_us = Matrix.over(memory, size // _ROW_BYTES, _ROW_BYTES // BF16_BYTES), {}
    nccl.connect((kind, ranks) for kind in _COLLECTIVES)
    for kind in _COLLECTIVES:
        calls = [nccl.collective(kind, ranks, stream, buffer)] * _CALLS_IN_A_ROW
        times_us[kind] = _median_us(world, [stream], calls) / _CALLS_IN_A_ROW
    return times_us


def _median_us(world: World, streams: Iterable[Stream], steps: Sequence[Enqueue]) -> float:
    def work() -> None:
        for step in steps:
            step()

    stopwatch = Stopwatch(world, streams)
    stopwatch.time(work, gated=False)
    return statistics.median(stopwatch.time(work) for _ in range(_SAMPLES))


def chase_source(target: str) -> Source:
    """Returns the source of the kernel that runs a chain of dependent loads."""
    return Source("chase.cu", target, text=resources.files(__package__).joinpath("chase.cu").read_text())
