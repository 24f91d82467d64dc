"""Streams that send at the same time, such as a pipeline and the copy of its residual, share their ports."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise

from ctaflow.sim.analytic.links import COPY_ENGINE, port_us
from ctaflow.sim.arrays import Quantity, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.hardware.link import Port
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.plan import Phase, Plan


def shared_row_us(plan: Plan, system: System) -> dict[str, Quantity]:
    """Returns the time per row of each operation that shares a port with another stream.

    Streams share a port evenly. So while one sends its load, each other stream sends as much, or all that it
    has if that is less.
    """
    found: dict[str, Quantity] = {}
    for senders in _sending_together(plan):
        if len({op.stream for op, _ in senders}) < 2:
            continue
        alone = [(op, _row_us(op, phase, plan, system)) for op, phase in senders]
        loads: dict[Port, dict[str, Quantity]] = defaultdict(lambda: defaultdict(float))
        for op, ports in alone:
            for port, row_us in ports.items():
                loads[port][op.stream] = loads[port][op.stream] + row_us * op.share.fraction
        for op, ports in alone:
            times = [
                row_us * sum(smaller(load / loads[port][op.stream], 1) for load in loads[port].values())
                for port, row_us in ports.items()
                if len(loads[port]) > 1
            ]
            if times:
                found[op.name] = reduce(larger, times)
    return found


def _sending_together(plan: Plan) -> Iterator[list[tuple[Operation, Phase]]]:
    """Yields each set of operations that send at the same time, with their phases.

    A phase overlaps the one before it if both have the same chunks, or if it only copies a residual ahead.
    """
    senders: list[tuple[Operation, Phase]] = []
    chunk_rows = None
    for phase in plan.phases:
        ahead = all(op.stream == "residual" for op in phase.operations)
        if not ahead and not (chunk_rows and phase.chunk_rows == chunk_rows):
            yield senders
            senders, chunk_rows = [], phase.chunk_rows
        senders += [
            (op, phase)
            for op in phase.operations
            if (ahead or chunk_rows or isinstance(op, Tiled))
            and any(target.device != op.device for target in op.targets)
        ]
    yield senders


def _row_us(op: Operation, phase: Phase, plan: Plan, system: System) -> dict[Port, Quantity]:
    """Returns how long one row of the operation occupies each port, if nothing else is sending.

    A collective between GPUs counts as occupying the ports of its ring until it ends.
    """
    if not isinstance(op, Collective):
        ports, _ = port_us(op, phase, plan, system)
        return {port: row_us for port, row_us in ports.items() if port[0] != COPY_ENGINE}
    ranks, rows = [plan.devices[each] for each in op.members], phase.chunk_rows or plan.workload.rows
    work = op.work(plan.site(op, system), Span(0, rows))
    ring = [(source, end) for source, end in pairwise([*ranks, ranks[0]]) if source.gpu != end.gpu]
    return {port: (work.fixed_us + work.link_us) / rows for hop in ring for port in system.link.ports(*hop)}
