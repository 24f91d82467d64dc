"""Predicts the time of each microbenchmark, in µs. A function's name is the `benchmark` of its rows."""

from collections.abc import Callable, Mapping

from ctaflow.calibrate.rows import MicroRow
from ctaflow.sim.arrays import Quantity
from ctaflow.sim.hardware.roofline import elapsed
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.elementwise import moving_work


def launches(system: System, row: MicroRow) -> Quantity:
    """Predicts `size` tiny kernels in a row on one stream."""
    launch = system.launch
    return launch.run_us + row.size * (launch.gap_us + launch.small_kernel_us)


def hops(system: System, row: MicroRow) -> Quantity:
    """Predicts `size` tiny kernels that alternate between two partitions, each waiting for the last."""
    return launches(system, row) + system.launch.join_us + (row.size - 1) * system.launch.event_us


def host_launch(system: System, row: MicroRow) -> Quantity:
    """Predicts the host's time for one launch."""
    return system.launch.host_us


def stream(system: System, row: MicroRow) -> Quantity:
    """Predicts a kernel on `sms` SMs that reads and writes `size` bytes in all, in L2 if they fit."""
    work = moving_work(system, row.size, row.sms)
    return _one_launch_us(system) + work.fixed_us + elapsed(system, work).total_us


def store(system: System, row: MicroRow) -> Quantity:
    """Predicts the time from the end of a tile's main loop until it is stored, with nobody to signal."""
    return system.tuned.epilogue_cycles / system.power.top_clock_ghz / 1e3 + system.protocol.store_us


def fence(system: System, row: MicroRow) -> Quantity:
    """Predicts the time to store a tile, fence and raise a flag, in the tuned kernel."""
    return store(system, row) + system.protocol.fence_us


def count(system: System, row: MicroRow) -> Quantity:
    """Predicts the time to store a tile, fence and count it on the scoreboard, in the plain kernel."""
    protocol, epilogue_us = system.protocol, system.plain.epilogue_cycles / system.power.top_clock_ghz / 1e3
    return epilogue_us + protocol.store_us + protocol.fence_us + protocol.count_us


def poll(system: System, row: MicroRow) -> Quantity:
    """Predicts the time from the count that releases a tile until an idle consumer has taken it."""
    return system.protocol.publish_us + system.protocol.poll_us


def peer_store(system: System, row: MicroRow) -> Quantity:
    """Predicts a kernel that stores `size` bytes in another GPU's memory."""
    link = system.link
    return _storing_us(system, row.size, _pair_gb_s(system) * link.store_efficiency, link.latency_us)


def peer_copy(system: System, row: MicroRow) -> Quantity:
    """Predicts a copy engine's transfer of `size` bytes to another GPU."""
    link = system.link
    sending_us = row.size / (_pair_gb_s(system) * link.copy_efficiency * 1e3)
    return _one_launch_us(system) + system.launch.copy_us + sending_us + link.latency_us


def peer_load(system: System, row: MicroRow) -> Quantity:
    """Predicts one load in a dependent chain from another GPU's memory, which is the link's latency."""
    return system.link.latency_us


def host_store(system: System, row: MicroRow) -> Quantity:
    """Predicts a kernel that stores `size` bytes in pinned host memory."""
    return _storing_us(system, row.size, system.link.host_one_direction_gb_s, system.link.host_latency_us)


def host_load(system: System, row: MicroRow) -> Quantity:
    """Predicts one load in a dependent chain from pinned host memory."""
    return system.link.host_latency_us


def _one_launch_us(system: System) -> Quantity:
    return system.launch.run_us + system.launch.gap_us


def _pair_gb_s(system: System) -> Quantity:
    return system.link.one_direction_gb_s * system.link.pair_share(system.node.gpus)


def _storing_us(system: System, size: int, gb_s: Quantity, latency_us: Quantity) -> Quantity:
    return _one_launch_us(system) + system.launch.small_kernel_us + size / (gb_s * 1e3) + 2 * latency_us


FORMULAS: Mapping[str, Callable[..., Quantity]] = {
    formula.__name__: formula
    for formula in (
        *(launches, hops, host_launch, stream),
        *(store, fence, count, poll),
        *(peer_store, peer_copy, peer_load, host_store, host_load),
    )
}
