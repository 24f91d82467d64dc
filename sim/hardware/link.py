"""Links between devices: NVLink behind a switch or direct, PCIe, and pinned host memory between partitions.

PCIe is a tree. A few GPUs hang on each switch, a few switches on the root complex of each CPU, and the CPUs
are joined by a link of their own. GPUs are numbered along the tree's leaves. A transfer is slower the higher
it has to climb, and shares each link on its way with every other transfer that takes that link.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ctaflow.sim.arrays import Quantity, choose, larger, smaller
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.parameters import parameter
from ctaflow.sim.hardware.work import Work

Port = tuple[int | str | None, int | str | None]
"""A resource that transfers share, as (source GPU, target GPU).

Behind a switch, (gpu, None) is a GPU's egress and (None, gpu) its ingress. With both, it is a direct link.
The uplink of a PCIe switch or a root complex has a name, such as "switch 1", in place of the GPU.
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

    topology: Literal["switch", "direct", "pcie"] = parameter(
        "",
        "Whether a GPU's links go to NVSwitches, are divided evenly among its peers, or are PCIe",
        "switch",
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
    gpus_per_switch: int = parameter(
        "",
        "On PCIe: GPUs that share a switch and its one uplink; 1 if there is no switch",
        2,
        low=1,
        high=256,
    )
    gpus_per_root: int = parameter("", "On PCIe: GPUs under the root complex of one CPU", 4, low=1, high=256)
    root_share: float = parameter(
        "", "On PCIe: the share of a link's rate that gets through a root complex", 0.6, low=0.01, high=1
    )
    socket_share: float = parameter(
        "", "On PCIe: the share of a link's rate that gets from one CPU to another", 0.5, low=0.01, high=1
    )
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

    def pair_share(self, gpus: Quantity, first: Quantity = 0, second: Quantity = 1) -> Quantity:
        """Returns the share of the port of GPU `first` that reaches GPU `second`, in a node of `gpus`."""
        if self.topology != "pcie":
            return 1 / larger(gpus - 1, 1) if self.topology == "direct" else 1.0
        share = 1.0
        for _, size, uplink_share in self._levels:
            share = choose(first // size == second // size, share, smaller(share, uplink_share))
        return share

    def group_share(self, gpus: Quantity, ranks: Quantity, members: Sequence[int] = ()) -> Quantity:
        """Returns the share of a GPU's port at which `ranks` ranks send round a ring, in a node of `gpus`.

        `members` are the ranks' GPUs, by default the first ones. On PCIe the ring leaves each branch of the
        tree once, so it goes at the pace of its highest hop.
        """
        if self.topology == "pcie":
            return self.pair_share(gpus, min(members, default=0), max(members, default=ranks - 1))
        return smaller(self.pair_share(gpus) * (ranks - 1), 1)

    def exchange_share(self, gpus: Quantity, ranks: Quantity) -> Quantity:
        """Returns the share of a GPU's port at which the first `ranks` GPUs all send to all the others.

        On PCIe, an uplink carries all that the GPUs below it send to the rest.
        """
        share = self.group_share(gpus, ranks)
        for _, size, uplink_share in self._levels:
            senders = size * larger(ranks - size, 0) / (ranks - 1)
            share = smaller(share, uplink_share / larger(senders, uplink_share))
        return share

    @property
    def _levels(self) -> tuple[tuple[str, int, Quantity], ...]:
        """Each level of a PCIe tree: its name, the GPUs in one branch, and the share of its uplink's rate."""
        if self.topology != "pcie":
            return ()
        switch = ("switch", min(self.gpus_per_switch, self.gpus_per_root), self.root_share)
        return switch, ("root", self.gpus_per_root, self.socket_share)

    def route(self, source: Device, target: Device, gpus: Quantity) -> Route | None:
        """Returns the route between two devices in a node of `gpus` GPUs, or None if they share memory."""
        if source.gpu != target.gpu:
            rate = self.available_gb_s * self.pair_share(gpus, source.gpu, target.gpu) * 1e3
            return Route(rate * self.store_efficiency, rate * self.copy_efficiency, self.loaded_latency_us)
        if self.between_partitions == "host":
            rate = self.host_one_direction_gb_s * 1e3
            return Route(rate, rate, self.host_latency_us)
        return None

    def ports(self, source: Device, target: Device) -> tuple[Port, ...]:
        """Returns the ports that a transfer from `source` to `target` saturates at its route's full rate."""
        if self.topology == "direct" or source.gpu == target.gpu:
            return ((source.gpu, target.gpu),)
        uplinks: list[Port] = []
        for name, size, _ in self._levels:
            if (up := source.gpu // size) != (down := target.gpu // size):
                uplinks += (f"{name} {up}", None), (None, f"{name} {down}")
        return (source.gpu, None), *uplinks, (None, target.gpu)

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
