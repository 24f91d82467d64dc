"""Links between devices: NVLink behind a switch or direct, and pinned host memory between partitions."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ctaflow.sim.arrays import Quantity, choose, larger, smaller
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.parameters import parameter
from ctaflow.sim.hardware.work import Work

Port = tuple[int | None, int | None]
"""A resource that transfers share, as (source GPU, target GPU).

Behind a switch, (gpu, None) is a GPU's egress and (None, gpu) its ingress. With both, it is a direct link.
"""


class Route(NamedTuple):
    """The rates and the latency from one device to another's memory, while the plan sends nothing else."""

    store_bytes_per_us: Quantity
    copy_bytes_per_us: Quantity
    latency_us: Quantity
    """The latency in one direction."""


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
        "GB/s", "The datasheet's rate of all links in one direction, to check against", 450.0, low=0.001
    )
    store_efficiency: float = parameter(
        "", "The share of the links' rate that SM stores reach", 0.82, low=0.01, high=1
    )
    copy_efficiency: float = parameter(
        "", "The share of the links' rate that a copy engine reaches", 0.87, low=0.01, high=1
    )
    latency_us: float = parameter("µs", "From a store until the peer's memory has it", 0.9, better="lower")
    store_buffer_kb: float = parameter(
        "kB", "Output that an SM of a library kernel can leave behind as it starts its next tile", 7.5
    )
    switch_multicast: bool = parameter("", "Whether the switch copies one store to several GPUs", True)
    multicast_tiles: bool = parameter(
        "",
        "Whether GEMM kernels use the switch's multicast. Collectives do; the shipped kernels don't",
        False,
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
        """The rate of a port that is left to this workload, before any sender's efficiency.

        It is that of the reserved planes if there are any, and otherwise what the background traffic leaves.
        """
        reserved = smaller(self.reserved_planes / self.planes, 1.0)
        return self.one_direction_gb_s * choose(reserved > 0, reserved, 1 - self.background_share)

    @property
    def loaded_latency_us(self) -> Quantity:
        """The latency including the wait behind background traffic, by the formula of an M/D/1 queue."""
        load = choose(self.reserved_planes > 0, 0.0, self.background_share)
        return self.latency_us * (1 + load / (2 * (1 - load)))

    def pair_share(self, gpus: Quantity) -> Quantity:
        """Returns the share of a GPU's port that reaches one peer, in a node of `gpus` GPUs."""
        return 1 / larger(gpus - 1, 1) if self.topology == "direct" else 1.0

    def group_share(self, gpus: Quantity, ranks: Quantity) -> Quantity:
        """Returns the share of a GPU's port that reaches the others of `ranks` ranks, in a node of `gpus`."""
        return smaller(self.pair_share(gpus) * (ranks - 1), 1)

    def route(self, source: Device, target: Device, gpus: Quantity) -> Route | None:
        """Returns the route between two devices in a node of `gpus` GPUs, or None if they share memory."""
        if source.gpu != target.gpu:
            rate = self.available_gb_s * self.pair_share(gpus) * 1e3
            return Route(rate * self.store_efficiency, rate * self.copy_efficiency, self.loaded_latency_us)
        if self.between_partitions == "host":
            rate = self.host_one_direction_gb_s * 1e3
            return Route(rate, rate, self.host_latency_us)
        return None

    def ports(self, source: Device, target: Device) -> tuple[Port, ...]:
        """Returns the ports that a transfer from `source` to `target` saturates at its route's full rate."""
        if self.topology == "direct" or source.gpu == target.gpu:
            return ((source.gpu, target.gpu),)
        return (source.gpu, None), (None, target.gpu)

    @property
    def multicasts(self) -> bool:
        """Whether a tile that is stored to several GPUs leaves its port once."""
        return self.multicast_tiles and self.switch_multicast and self.topology == "switch"


def exposed_bytes(output_bytes: Quantity, work: Work, buffer_kb: Quantity) -> Quantity:
    """Returns how much of a kernel's output to a peer is not hidden behind the kernel's compute.

    SMs end their tiles together, so stores come in one burst a wave. An SM goes on once the rest of its tile
    fits in its buffer, and the kernel ends only once the last burst has drained.
    """
    waves = larger(work.waves, 1.0)
    burst, earlier = output_bytes / waves, np.ceil(waves - 1e-9) - 1
    return output_bytes - earlier * smaller(burst, work.sms * buffer_kb * 1e3)
