"""Collectives: NCCL's between GPUs, and one summing kernel between partitions of a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ctaflow.sim.arrays import Quantity, choose, smaller
from ctaflow.sim.hardware.parameters import parameter
from ctaflow.sim.hardware.small_kernels import moving_work
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.operations import CollectiveKind

if TYPE_CHECKING:
    from ctaflow.sim.hardware.system import System


@dataclass(frozen=True, kw_only=True)
class Collectives:
    """NCCL takes the fastest of three algorithms. Their waits are counted in latencies of the link."""

    sms: int = parameter("", "SMs that NCCL holds on each GPU", 24, low=1, high=4096)
    start_us: float = parameter("µs", "Starting and ending NCCL's kernel", 3.1, better="lower")
    flagged_step_hops: float = parameter("", "Latencies a ring step, with flags among the data", 1.0)
    flagged_efficiency: float = parameter(
        "", "The share of the ring's bandwidth that such flags leave", 0.45, low=0.01, high=1
    )
    ring_step_hops: float = parameter("", "Latencies a ring step, with a fence after each slice", 1.15)
    ring_efficiency: float = parameter(
        "", "The share of the link that such a ring tends to", 0.92, low=0.01, high=1
    )
    last_step_share: float = parameter(
        "", "The time of a ring's last step, which only receives, over that of the others", 0.48, high=1
    )
    slice_us: float = parameter("µs", "What each further slice of a buffer costs", 2.5)
    switch_hops: float = parameter("", "Latencies of a collective that the switch sums and copies", 45.0)
    switch_efficiency: float = parameter("", "The share of the link that it tends to", 0.73, low=0.01, high=1)


class _Algorithm(NamedTuple):
    wait_us: Quantity
    link_us: Quantity
    sent_bytes: Quantity

    def or_faster(self, other: _Algorithm) -> _Algorithm:
        faster = other.wait_us + other.link_us < self.wait_us + self.link_us
        return _Algorithm._make(choose(faster, new, old) for new, old in zip(other, self, strict=True))


def nccl_work(system: System, kind: CollectiveKind, ranks: Quantity, buffer_bytes: Quantity) -> Work:
    """Of each rank, from when the last one arrives. It takes `fixed_us + link_us` if the ports are free."""
    nccl, link = system.collectives, system.link
    hop_us = link.loaded_latency_us
    # Over direct links, NCCL runs one ring through each link to another rank.
    port_share = smaller(link.pair_share(system.node.gpus) * (ranks - 1), 1)
    port_bytes_per_us = link.available_gb_s * 1e3 * port_share

    steps = (ranks - 1) * (2 if kind == "all_reduce" else 1)
    sent_bytes = buffer_bytes if kind in ("broadcast", "reduce") else buffer_bytes * steps / ranks
    ring_bytes = sent_bytes + nccl.last_step_share * buffer_bytes / ranks
    ring_us = ring_bytes / (port_bytes_per_us * nccl.ring_efficiency)
    flagged = _Algorithm(
        steps * nccl.flagged_step_hops * hop_us, ring_us / nccl.flagged_efficiency, sent_bytes
    )
    fenced = _Algorithm(
        steps * nccl.ring_step_hops * hop_us + _slicing_us(nccl, ring_us), ring_us, sent_bytes
    )
    best = flagged.or_faster(fenced)
    if _switch_helps(system, kind):
        # A rank sends its whole buffer to be summed, and its share of the sum to be copied to all.
        switched_bytes = buffer_bytes * (1 + 1 / ranks) if kind == "all_reduce" else buffer_bytes
        switched_us = switched_bytes / (port_bytes_per_us * nccl.switch_efficiency)
        wait_us = nccl.switch_hops * hop_us + _slicing_us(nccl, switched_us)
        best = best.or_faster(_Algorithm(wait_us, switched_us, switched_bytes))
    fixed_us = nccl.start_us + best.wait_us
    return Work(cycles=0.0, sms=nccl.sms, fixed_us=fixed_us, link_bytes=best.sent_bytes, link_us=best.link_us)


def nccl_us(system: System, kind: CollectiveKind, ranks: Quantity, buffer_bytes: Quantity) -> Quantity:
    """What nccl-tests reports: the time of each of many calls in a row."""
    work = nccl_work(system, kind, ranks, buffer_bytes)
    return system.launch.gap_us + work.fixed_us + work.link_us


def partition_work(
    system: System, kind: CollectiveKind, ranks: int, buffer_bytes: Quantity, sms: int
) -> Work:
    """Of each partition. It takes one share of the rows, reading and writing the others' buffers in place."""
    buffers_touched = 2 * ranks if kind == "all_reduce" else ranks + (kind in ("reduce", "reduce_scatter"))
    moved_bytes = buffer_bytes / ranks * buffers_touched
    # The buffers of all ranks pass through the one L2.
    hbm_bytes = moved_bytes * system.gpu.miss_share(ranks * buffer_bytes)
    return replace(moving_work(system, moved_bytes, sms), hbm_bytes=hbm_bytes)


def _slicing_us(nccl: Collectives, stream_us: Quantity) -> Quantity:
    """The least sum of `stream_us / s` to fill the pipeline with s slices, and `s * slice_us` for them."""
    return 2 * (stream_us * nccl.slice_us) ** 0.5


def _switch_helps(system: System, kind: CollectiveKind) -> bool:
    link = system.link
    sums, copies = kind not in ("all_gather", "broadcast"), kind not in ("reduce_scatter", "reduce")
    return (
        link.topology == "switch"
        and (link.switch_reduction or not sums)
        and (link.switch_multicast or not copies)
    )
