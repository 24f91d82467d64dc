"""Adds the periods that a Plan leaves out to its schedule's totals."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import numpy as np

from ctaflow.sim.analytic.schedule import Schedule, Stream, Totals
from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.plan import Period


def repeated_totals(schedule: Schedule, period: Period) -> Totals:
    """Returns the schedule's totals with the left-out periods added."""
    plan, totals = schedule.plan, schedule.totals
    earlier, later = (plan.layer_ends[-1 - period.tail - back] for back in (period.layers, 0))
    busy: dict[Stream, Quantity] = defaultdict(float)
    for op in plan.repeated_operations:
        for launches in schedule.launches[op.name]:
            count, cost = launches.count * period.repeats, launches.cost
            for device in op.devices:
                stream, gpu = (device, op.stream), plan.devices[device].gpu
                totals.energy_uj[gpu] = totals.energy_uj[gpu] + count * cost.energy_uj
                busy[stream] = busy[stream] + launches.count * (launches.time - cost.slack)
                if stream in totals.work:
                    totals.work[stream] = totals.work[stream] + count * cost.work

    starts, ends = _ends_by_device(schedule, earlier), _ends_by_device(schedule, later)
    pace = reduce(np.maximum, ends.values()) - reduce(np.maximum, starts.values())
    fastest = reduce(np.minimum, (ends[device] - starts[device] for device in ends))
    # A stream that falls behind, as that of overlapped sums may, holds up the others only after some periods.
    settled = reduce(np.maximum, busy.values(), fastest)
    waits = _fading_periods(period.repeats, len(ends) - plan.workload.blocks // period.layers + 1)
    added: Floats = period.repeats * settled + waits * np.maximum(pace - settled, 0.0)
    return totals._replace(end=totals.end + added)


def _ends_by_device(schedule: Schedule, operations: Iterable[Operation]) -> dict[int, Floats]:
    """Returns when each device ended the last of these operations. Some may have had no rows to work on."""
    ends: dict[int, Floats] = {}
    for op in operations:
        ends[op.device] = np.maximum(schedule.end_of(op), ends.get(op.device, 0.0))
    return ends


def _fading_periods(repeats: int, devices_to_go: int) -> float:
    """Returns how many periods' worth of the present waits are still to come.

    Where data only flows onward, as keys and values do under context parallelism, the first device never
    waits. In each period one more device gets far enough ahead of the next, so the waits fade out.
    """
    return sum(1 - step / devices_to_go for step in range(1, min(repeats + 1, devices_to_go)))
