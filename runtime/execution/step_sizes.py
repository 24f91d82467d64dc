"""Decides the sizes of step for which a model is prepared, and the settings with which each size runs.

A call's rows are padded up to the next size, so that no call has anything to prepare.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ctaflow.runtime.execution.job import Job, StepLimits
from ctaflow.runtime.execution.loading import Loading, needed_bytes
from ctaflow.runtime.launchers.packing import whole_blocks
from ctaflow.sim.arrays import Floats, ceil_div
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.ops.attention import BLOCK
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.planner import predict_array, resolve
from ctaflow.sim.strategies import layout_of, make_plan

MOST_REQUESTS = BLOCK
"""The most requests in one step. Each has a row of logits, which uses one of the step's last rows."""
_VENDOR_ROW_STEP = 32
"""The rows between two sizes under the vendor's kernels. Ours work on whole tiles in any case."""
_PADDING = 1 / 64
"""The most padding in a large step, as a share of its rows."""
_SLACK = 1.005
"""Settings get a plan of their own only where they beat all the others by this factor."""
_SPARE_MEMORY = 0.5
"""Further placements of the weights are loaded only while all of them fit in this share of a GPU."""
_USABLE_MEMORY = 0.9


def for_any_step(loading: Loading, given: Settings, rows: int, past_rows: int) -> Loading:
    """Returns the loading with plans for steps of up to `rows` rows, and room for `past_rows` if it fits.

    Only the settings that `given` leaves open change with a step's size. The strategy never does.
    """
    case, rows = loading.case, whole_blocks(rows)
    sizes = _sizes(rows, BLOCK if layout_of(case).kernels else _VENDOR_ROW_STEP)
    chosen = {case.settings: sizes}
    if layout_of(case).between != "requests":
        given = replace(given, strategy=case.settings.strategy)
        chosen = _choose(case, _contenders(loading, given, rows), sizes)
    plans = [make_plan(_of_rows(case, each, own[-1]), slots=MOST_REQUESTS) for each, own in chosen.items()]
    limits = StepLimits(
        MOST_REQUESTS, min(whole_blocks(past_rows), _room(loading, plans)), [*chosen.values()]
    )
    return loading._replace(job=Job(tuple(plans), loading.job.options, limits))


def _sizes(rows: int, step: int) -> list[int]:
    sizes = [BLOCK]
    while sizes[-1] < rows:
        sizes.append(min(sizes[-1] + max(int(sizes[-1] * _PADDING) // step, 1) * step, rows))
    return sizes


def _of_rows(case: Case, settings: Settings, rows: int) -> Case:
    """Returns the case for a cold step of this size. It is one request, unless groups take whole requests."""
    requests = case.workload.requests if layout_of(case).between == "requests" else 1
    workload = replace(case.workload, tokens=int(ceil_div(rows, requests)), cached=0, requests=requests)
    return replace(case, workload=workload, settings=settings)


def _contenders(loading: Loading, given: Settings, rows: int) -> list[Settings]:
    """Returns the case's own settings, and the best at each of some smaller sizes if their weights fit."""
    case, (plan,) = loading.case, loading.job.plans
    if given == case.settings:
        return [given]
    memory_bytes = loading.driver.gpus()[0].memory_bytes
    most_placements = max(int(_SPARE_MEMORY * memory_bytes / max(needed_bytes(plan).values())), 1)
    rungs = sorted({tiles * BLOCK << power for tiles in (1, 3) for power in range(rows.bit_length())})
    found = [own := case.settings]
    for rung in (each for each in rungs if each < rows):
        has_room = len({(each.split, each.groups) for each in found}) < most_placements
        kept = given if has_room else replace(given, split=own.split, groups=own.groups)
        found.append(resolve(_of_rows(case, kept, rung), "analytic").settings)
    return list(dict.fromkeys(found))


def _choose(case: Case, contenders: Sequence[Settings], sizes: Sequence[int]) -> dict[Settings, list[int]]:
    """Deals the sizes out to as few of the contenders as keep each size close to its best time.

    The settings of the largest size come first.
    """
    if len(contenders) == 1:
        return {contenders[0]: list(sizes)}
    times = {each: predict_array(_of_rows(case, each, sizes[-1]), tokens=sizes) for each in contenders}
    allowed = _SLACK * _best(times)
    for settings in contenders[:0:-1]:
        others = {other: own for other, own in times.items() if other != settings}
        if (_best(others) <= allowed).all():
            times = others
    winners = [list(times)[index] for index in np.argmin(list(times.values()), axis=0)]
    by_winner = list(zip(sizes, winners, strict=True))
    return {each: [size for size, winner in by_winner if winner == each] for each in reversed(winners)}


def _best(times: Mapping[Settings, Floats]) -> Floats:
    best: Floats = np.min(list(times.values()), axis=0)
    return best


def _room(loading: Loading, plans: Sequence[Plan]) -> int:
    """Returns for how many cached tokens there is memory, beside the plan and a call's results."""
    workload, devices = plans[0].workload, plans[0].devices
    cached = {tensor.name: tensor.width * tensor.dtype.itemsize for tensor in workload.graph.cache}
    buffers = {buffer for plan in plans for buffer in plan.buffers if buffer.tensor in cached}
    rows = []
    for gpu, needed in needed_bytes(plans[0]).items():
        row_bytes = sum(each.region().row_bytes for each in buffers if devices[each.device].gpu == gpu)
        returned = workload.rows * sum(cached.values()) * (gpu == devices[0].gpu)
        spare = _USABLE_MEMORY * loading.driver.gpus()[gpu].memory_bytes - needed - returned
        rows.append(int(spare / max(row_bytes, 1)))
    return max(min(rows), 0) // BLOCK * BLOCK
