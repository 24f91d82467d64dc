"""Works out how long the links take to carry each row that an operation sends."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import reduce
from itertools import starmap
from typing import NamedTuple

from ctaflow.sim.arrays import Quantity, larger, smaller
from ctaflow.sim.geometry import Share
from ctaflow.sim.hardware.link import Port
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.operation import Copy, Operation
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.plan import Phase, Plan

COPY_ENGINE = -1
"""The source in the Port that stands for a copy engine, which serves one target at a time as a port does."""


class Sending(NamedTuple):
    row_us: Quantity = 0.0
    """The time for which each row of the operation occupies the busiest of its ports."""
    latency_us: Quantity = 0.0


def sending_in(phase: Phase, plan: Plan, system: System) -> dict[str, Sending]:
    """Returns the Sending of each operation in the phase that uses a port, apart from collectives.

    All devices send their first piece of a tensor at the same time, and then their second. So each piece
    shares its ports evenly with the other pieces of its turn, until it or they have been sent.
    """
    turns: Counter[tuple[str, int]] = Counter()
    loads: dict[tuple[str, int, Port], list[Quantity]] = defaultdict(list)
    senders = []
    for op in (op for op in phase.operations if len(op.devices) == 1):
        ports, latency_us = port_us(op, phase, plan, system)
        if ports:
            tensor = op.sources[0].buffer.tensor if isinstance(op, Copy) else op.targets[0].buffer.tensor
            if op.stores_stripes:  # The ranks of one sum send together, though their tensors' names differ.
                tensor = op.nodes[0].name
            turn = turns[tensor, op.device] = turns[tensor, op.device] + 1
            for port, time_us in ports.items():
                loads[tensor, turn, port].append(time_us)
            senders.append(
                (op.name, [(us, loads[tensor, turn, port]) for port, us in ports.items()], latency_us)
            )
    return {
        name: Sending(reduce(larger, starmap(shared_us, ports)), latency_us)
        for name, ports, latency_us in senders
    }


def shared_us(own_us: Quantity, loads_us: Iterable[Quantity]) -> Quantity:
    """Returns how long a load takes on a port that it shares evenly with others. It is one of `loads_us`."""
    return sum(smaller(each, own_us) for each in loads_us)


def port_us(op: Operation, phase: Phase, plan: Plan, system: System) -> tuple[dict[Port, Quantity], Quantity]:
    """Returns how long a mean row of the operation occupies each port, and the latency of its links."""
    link, source, copies = system.link, plan.devices[op.device], isinstance(op, Copy)
    if not (linked := plan.linked_targets(op, system)) and not copies:
        return {}, 0.0
    multicast = link.multicasts and not (copies or source.partition or op.stores_stripes)
    times_us: dict[Port, Quantity] = defaultdict(float)
    latency_us, step_rows = 0.0, plan.workload.rows
    at_once = (
        op.sms / max(op.tile_count(step_rows), 1)
        if isinstance(op, Tiled)
        else (phase.chunk_rows or step_rows) / step_rows
    )
    for target in op.targets:
        end = plan.devices[target.device]
        route = link.route(source, end, system.node.gpus) if target in linked else None
        if route:
            rate = route.copy_bytes_per_us if copies else route.store_bytes_per_us
            ports, latency_us = link.ports(source, end), route.latency_us
        elif copies:  # Within a GPU, the port is its HBM.
            ports, rate = ((source.gpu, source.gpu),), system.gpu.hbm_bytes_per_us / 2
        else:
            continue
        share = _part_within(op.share, target.share)
        in_order = share < 1 and at_once <= share  # The rows in flight go to one target at a time.
        for port in (*ports, *[(COPY_ENGINE, op.device)] * copies):
            if in_order:
                times_us[port] = target.mean_row_bytes / rate * (1 - share)
            else:
                times_us[port] = (0.0 if multicast else times_us[port]) + target.mean_row_bytes / rate * share
    return times_us, latency_us


def _part_within(own: Share, other: Share) -> float:
    """Returns about what part of the rows of the share `own` also lie in the `other`."""
    if own.first < 0 or other.first < 0:  # Such a share counts rows from the end, and has no fixed fraction.
        return min(other.fraction / own.fraction, 1)
    start = max(own.first / own.parts, other.first / other.parts)
    stop = min(own.stop / own.parts, other.stop / other.parts)
    return max(stop - start, 0.0) / own.fraction
