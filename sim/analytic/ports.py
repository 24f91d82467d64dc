"""How transfers that run side by side slow one another at the ports that they share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from ctaflow.sim.analytic.cases import TINY, latest
from ctaflow.sim.arrays import Quantity, larger, smaller
from ctaflow.sim.hardware.link import Port, Route
from ctaflow.sim.hardware.system import System
from ctaflow.sim.plan.plan import Plan

Usage: TypeAlias = Mapping[Port, float]
"""What a sender puts through each port, in a unit that all the senders share."""


class _Traffic(NamedTuple):
    """The time for which transfers fill a port, spread evenly over an interval."""

    start_us: Quantity
    end_us: Quantity
    full_us: Quantity
    senders: int


class Ports:
    def __init__(self, plan: Plan, system: System) -> None:
        self._devices, self._link = plan.devices, system.link
        self._traffic: dict[Port, _Traffic] = {}
        self.route: Route | None = None
        """Between any two devices: a plan has either whole GPUs or partitions of one."""
        if len(plan.devices) > 1:
            self.route = system.link.route(plan.devices[0], plan.devices[1], system.node.gpus)

    def usage(self, source: int, amounts: Iterable[tuple[int, float]], *, stores: bool) -> Usage:
        """Of sending an amount to each of some devices. The switch may multicast stores, but never a copy."""
        usage: dict[Port, float] = defaultdict(float)
        sender = self._devices[source]
        once = stores and self._link.multicasts and not sender.partition
        for target, amount in amounts:
            if self.route and target != source:
                for port in self._link.ports(sender, self._devices[target]):
                    usage[port] = amount if once else usage[port] + amount
        return usage

    def booked(self, port: Port) -> bool:
        return port in self._traffic

    def pending_us(self, port: Port, from_us: Quantity) -> Quantity:
        """For how long what is booked so far fills the port from then on."""
        if not (booked := self._traffic.get(port)):
            return 0.0
        still_to_go = (booked.end_us - from_us) / larger(booked.end_us - booked.start_us, TINY)
        return booked.full_us * smaller(larger(still_to_go, 0.0), 1.0)

    def drained_us(self, usage: Usage) -> Quantity:
        """The earliest that these ports can have carried all that is booked."""
        return latest(self._traffic[port].start_us + self._traffic[port].full_us for port in usage)

    def carry(self, usage: Usage, unit_us: Quantity, start_us: Quantity, end_us: Quantity) -> Quantity:
        """Books all that an operation sends, and returns its end: `end_us`, or later if a port is full."""
        booked = {}
        for port, amount in usage.items():
            own_us, pending_us = amount * unit_us, self.pending_us(port, start_us)
            others = self._traffic[port].senders if port in self._traffic else 0
            # Ports are shared evenly, so each other sender delays it by at most its own time.
            end_us = larger(end_us, start_us + own_us + smaller(pending_us, others * own_us))
            booked[port] = own_us + pending_us, others + 1
        for port, (full_us, senders) in booked.items():
            self._traffic[port] = _Traffic(start_us, larger(end_us, start_us + full_us), full_us, senders)
        return end_us


def fullest(own: Usage, senders: Iterable[Usage]) -> float:
    """What the fullest of a sender's ports carries until it is done. `senders` includes it.

    Ports are shared evenly, so by then no other sender has sent more than it has.
    """
    if not own:
        return 0.0
    carried = dict.fromkeys(own, 0.0)
    for sender in senders:
        for port in own.keys() & sender.keys():
            carried[port] += min(sender[port], own[port])
    return max(carried.values())
