"""Links between devices: NVLink behind a switch or direct, and pinned host memory between partitions."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ctaflow.sim.arrays import Quantity, choose, larger, smaller
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.parameters import parameter
from ctaflow.sim.hardware.work import Work

Port = tuple[int | None, int | None]
"""What a transfer can fill: all that leaves one GPU, all that enters one, or the link from one to another."""


class Route(NamedTuple):
    """The way from one device to another's memory, when the plan sends nothing else."""

    store_bytes_per_us: Quantity
    copy_bytes_per_us: Quantity
    latency_us: Quantity
    """One way."""


@dataclass(frozen=True, kw_only=True)
class Link:
    """The rates and latencies between devices, and how they are wired."""

    topology: Literal["switch", "direct"] = parameter(
        "", "Whether a GPU's links go to switches, or are divided evenly among its peers", "switch"
    )
    one_direction_gb_s: float = parameter(
        "GB/s", "All of one GPU's links together, in one direction", 450.0, low=0.001, better="higher"
    )
    nominal_one_direction_gb_s: float = parameter(
        "GB/s", "The same by the part's datasheet, to check the above against", 450.0, low=0.001
    )
    store_efficiency: float = parameter("", "The share of it that SM stores reach", 0.82, low=0.01, high=1)
    copy_efficiency: float = parameter(
        "", "The share of it that a copy engine reaches", 0.87, low=0.01, high=1
    )
    latency_us: float = parameter("µs", "From a store until the peer's memory has it", 0.9, better="lower")
    store_buffer_kb: float = parameter(
        "kB", "Output that an SM of a library kernel can leave behind as it starts its next tile", 7.5
    )
    switch_multicast: bool = parameter("", "Whether the switch copies one store to several GPUs", True)
    multicast_tiles: bool = parameter(
        "", "Whether GEMM kernels use that multicast. Collectives do; the shipped kernels don't", False
    )
    switch_reduction: bool = parameter("", "Whether the switch sums what several GPUs send", True)
    background_share: float = parameter(
        "", "The share of every port that other traffic takes", 0.0, high=0.99, better="lower"
    )
    planes: int = parameter("", "Switch planes that a GPU's links are spread over", 18, low=1, high=1024)
    reserved_planes: int = parameter(
        "", "Planes kept for this workload alone; with 0 it shares all with the other traffic", 0, high=1024
    )
    between_partitions: Literal["memory", "host"] = parameter(
        "", "Where a partition's output to another lands: the GPU's memory, or pinned host memory", "memory"
    )
    host_one_direction_gb_s: float = parameter(
        "GB/s", "Between SMs and pinned host memory, in one direction", 50.0, low=0.001
    )
    host_latency_us: float = parameter("µs", "From a store until pinned host memory has it", 1.0)

    @property
    def available_gb_s(self) -> Quantity:
        """What other traffic and placement leave of a port, before any sender's efficiency."""
        reserved = smaller(self.reserved_planes / self.planes, 1.0)
        return self.one_direction_gb_s * choose(reserved > 0, reserved, 1 - self.background_share)

    @property
    def loaded_latency_us(self) -> Quantity:
        """The latency with the wait behind other traffic, as in a queue with fixed service times."""
        load = choose(self.reserved_planes > 0, 0.0, self.background_share)
        return self.latency_us * (1 + load / (2 * (1 - load)))

    def pair_share(self, gpus: Quantity) -> Quantity:
        """The share of a GPU's port that reaches one peer, in a node of this many GPUs."""
        return 1 / larger(gpus - 1, 1) if self.topology == "direct" else 1.0

    def group_share(self, gpus: Quantity, ranks: Quantity) -> Quantity:
        """Returns the share of a GPU's port that reaches the others of `ranks` ranks, in a node of `gpus`."""
        return smaller(self.pair_share(gpus) * (ranks - 1), 1)

    def route(self, source: Device, target: Device, gpus: Quantity) -> Route | None:
        """Between two different devices of a node of `gpus`. None if they share their memory."""
        if source.gpu != target.gpu:
            rate = self.available_gb_s * self.pair_share(gpus) * 1e3
            return Route(rate * self.store_efficiency, rate * self.copy_efficiency, self.loaded_latency_us)
        if self.between_partitions == "host":
            rate = self.host_one_direction_gb_s * 1e3
            return Route(rate, rate, self.host_latency_us)
        return None

    def ports(self, source: Device, target: Device) -> tuple[Port, ...]:
        """What a transfer fills if it goes at its route's full rate."""
        if self.topology == "direct" or source.gpu == target.gpu:
            return ((source.gpu, target.gpu),)
        return (source.gpu, None), (None, target.gpu)

    @property
    def multicasts(self) -> bool:
        """Whether a tile that is stored to several GPUs leaves its port once."""
        return self.multicast_tiles and self.switch_multicast and self.topology == "switch"


def exposed_bytes(output_bytes: Quantity, work: Work, buffer_kb: Quantity) -> Quantity:
    """The part of a kernel's output to a peer that its SMs wait for.

    SMs end their tiles together, so stores come in one burst a wave. An SM goes on once the rest of its tile
    fits in its buffer, and the kernel ends only once the last burst has drained.
    """
    waves = larger(work.waves, 1.0)
    burst, earlier = output_bytes / waves, np.ceil(waves - 1e-9) - 1
    return output_bytes - earlier * smaller(burst, work.sms * buffer_kb * 1e3)
