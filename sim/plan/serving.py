"""Counts the launches that a serving engine's host issues for a step.

An engine calls each kernel of a prefill from Python, in a process for each rank. On a short prompt those
calls take longer than the kernels do, and the GPUs wait for their hosts. Every layout is given the same host.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

from ctaflow.sim.arrays import Quantity, ceil_div, larger
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.plan.ring import Ring


def engine_launches(plan: Plan | Ring, rows: Quantity) -> Quantity:
    """Returns how many launches an engine issues one after another for a step, in all of its layers."""
    if isinstance(plan, Ring):
        return _round_the_ring(plan, rows)
    counts = _by_device(plan, plan.operations.values(), rows)
    if plan.period:
        for device, count in _by_device(plan, plan.repeated_operations, rows).items():
            counts[device] = counts[device] + plan.period.repeats * count
    return reduce(larger, counts.values())


def _round_the_ring(ring: Ring, rows: Quantity) -> Quantity:
    """Returns the launches of the busiest group, and of a contiguous pipeline also those of its ramp.

    A contiguous stage's host starts on a chunk only once that chunk has arrived.
    """
    of_kind = []
    for sample in ring.samples:
        of_rank: dict[int, Quantity] = defaultdict(int)
        for device, count in _by_device(sample, sample.operations_between(0, 1), rows).items():
            of_rank[device % ring.size] = of_rank[device % ring.size] + count
        of_kind.append(reduce(larger, of_rank.values()))
    of_group = [sum(of_kind[kind] for kind in ring.kinds_on(group)) for group in range(ring.groups)]
    busiest = reduce(larger, of_group)
    if len(ring.turns) > ring.groups:
        return busiest
    chunks = reduce(larger, (ceil_div(rows, phase.chunk_rows or rows) for phase in ring.samples[0].phases))
    return busiest + (sum(of_group) - busiest) / chunks


def _by_device(plan: Plan, operations: Iterable[Operation], rows: Quantity) -> dict[int, Quantity]:
    """Returns the launches that an engine needs on each device, for these operations in all their chunks."""
    chunk_rows = {op.name: phase.chunk_rows for phase in plan.phases for op in phase.operations}
    counts: dict[int, Quantity] = defaultdict(int)
    for op in operations:
        own, step = op.share.rows(rows), chunk_rows[op.name] or rows
        chunks = (own.size > 0) * (ceil_div(own.stop, step) - own.start // step)
        for device in op.devices:
            counts[device] = counts[device] + chunks * op.engine_launches
    return counts
