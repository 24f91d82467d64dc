"""Using what partitions keep in pinned host memory. L2 holds none of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.operations import CollectiveKind, Operation

if TYPE_CHECKING:
    from ctaflow.sim.hardware.system import System
    from ctaflow.sim.plan.plan import Plan


def host_read_cycles(system: System, plan: Plan, op: Operation, device_bytes: Quantity) -> Quantity:
    """For all SMs of its device to load this many bytes of its input. Zero if that lies in the GPU."""
    if system.link.between_partitions != "host" or not plan.devices[op.device].partition:
        return 0.0
    hosted = {
        target.buffer
        for each in plan.operations.values()
        for target in each.targets
        if target.device != each.device
    }
    if op.sources[0].buffer not in hosted:
        return 0.0
    # The devices that read through the link do so at the same time, and share it.
    readers = {each.device for each in plan.operations.values() if each.sources[0].buffer in hosted}
    return device_bytes * len(readers) * system.power.top_clock_ghz / system.link.host_one_direction_gb_s


def host_collective_us(system: System, kind: CollectiveKind, ranks: int, buffer_bytes: Quantity) -> Quantity:
    """How long a collective between partitions fills the host link. Zero if its buffers lie in the GPU.

    This includes storing what the ranks contribute. It then reads and writes their buffers at the same time.
    """
    if system.link.between_partitions != "host":
        return 0.0
    contributions = 1 if kind in ("all_gather", "broadcast") else ranks
    return (contributions + ranks) * buffer_bytes / (system.link.host_one_direction_gb_s * 1e3)
