"""What it costs to hand a tile from a producer to a consumer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.hardware.parameters import parameter

Sync = Literal["counters", "hardware_signal", "lamport_software", "lamport_hardware"]


class Handover(NamedTuple):
    """The steps from the end of a tile's epilogue to the start of a consumer's main loop, in order.

    The time in which the tile's bytes and the backlog ahead of them drain through a link comes first.
    """

    store_us: Quantity
    """Until the producer knows that its stores have landed."""
    fence_us: Quantity
    """The fence, and any count on the scoreboard."""
    visibility_us: Quantity
    """Until the entry stands in the consumer's queue, or the flag in its inbox."""
    prologue_us: Quantity
    """Until a consumer that polls has the entry. A busy persistent kernel hides it."""


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """The cost of each step within one GPU. `handover` adds the crossings of a link."""

    sync: Sync = parameter("", "How a consumer learns that its input exists", "counters")
    store_us: float = parameter("µs", "Storing a tile in the GPU's own memory", 0.7, better="lower")
    fence_us: float = parameter("µs", "A fence after a tile's stores, on one GPU", 1.3, better="lower")
    count_us: float = parameter("µs", "Counting a tile on the scoreboard", 0.6, better="lower")
    publish_us: float = parameter("µs", "Writing ready tiles into a queue, on one GPU", 1.0, better="lower")
    poll_us: float = parameter("µs", "Finding an entry and sharing it in the CTA", 0.8, better="lower")
    classical_cta_us: float = parameter("µs", "Starting one CTA of a classical kernel", 1.0, better="lower")
    classical_store_share: float = parameter(
        "", "The share of the rate of SM stores that a classical kernel's reach", 1.0, low=0.001, high=1
    )
    hardware_signal_us: float = parameter("µs", "Waking a CTA by a signal in hardware", 0.2)
    sentinel_bytes_per_cycle: float = parameter(
        "B/cycle", "How fast an SM searches its input for the sentinel of software Lamport", 128.0, low=0.1
    )

    def handover(
        self,
        latency_us: Quantity = 0.0,
        backlog_us: Quantity = 0.0,
        *,
        counts: bool = True,
        queues: bool = True,
    ) -> Handover:
        """Over a link with this latency one way, or zero within a GPU.

        `backlog_us` is how long a fence waits for what else its SM has in flight. The producer `counts`
        unless a tile alone makes a signal, and `queues` the consumer's tiles unless it raises a flag.
        """
        round_trip_us = 2 * latency_us
        store_us, fence_us = (
            self.store_us + round_trip_us,
            self.fence_us + self.count_us * counts + backlog_us,
        )
        match self.sync:
            case "counters":
                visibility_us = self.publish_us * queues + latency_us
                return Handover(store_us, fence_us + round_trip_us, visibility_us, self.poll_us)
            case "hardware_signal":
                # The signal follows the data down the same link, so nothing waits for a reply.
                return Handover(self.store_us + latency_us, fence_us, 0.0, self.hardware_signal_us)
            case "lamport_software":
                return Handover(self.store_us + latency_us, 0.0, 0.0, self.poll_us)
            case "lamport_hardware":
                return Handover(self.store_us + latency_us, 0.0, 0.0, 0.0)
