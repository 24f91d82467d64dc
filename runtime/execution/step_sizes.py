"""Decides the sizes of step for which a model is prepared, and the settings with which each size runs.

A call's rows are padded up to the next size, so that no call has anything to prepare.
"""

import multiprocessing
from bisect import insort
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from ctaflow.runtime.execution.job import Job, StepLimits
from ctaflow.runtime.execution.loading import Loading, needed_bytes
from ctaflow.runtime.launchers.packing import whole_blocks
from ctaflow.runtime.launchers.stages.split import partials_bytes
from ctaflow.sim.arrays import Floats, ceil_div
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.ops.attention import BLOCK
from ctaflow.sim.ops.gemm_grid import GemmGrid
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.planner import latency_us, predict_array, resolve
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.processes import processes
from ctaflow.sim.strategies import candidates, layout_of, make_plan

MOST_REQUESTS = BLOCK
"""The most requests in one step. Each has a row of logits, which uses one of the step's last rows."""
_VENDOR_ROW_STEP = 16
"""The rows between two sizes under the vendor's kernels."""
_HALF_BLOCK = BLOCK // 2
"""A size that ends halfway through a block needs no further kernels, and saves the work on the other half."""
_HEIGHT_STEP = 8
"""The rows between two heights of a fitted tile, and so between two sizes that such tiles may fill."""
_LEAST_FITTED_GAIN, _LEAST_FITTED_GAIN_US = 0.02, 100.0
"""Fitted tiles must save this share of a step and this time, as each height has kernels to compile."""
_PADDING = 1 / 64
"""The most padding in a large step, as a share of its rows."""
_SLACK = 1.005
"""Settings get a plan of their own only where they beat all the others by this factor."""
_COPIES_FOR_SPLITS = 4
"""A split needs its own copy of the weights. Three may be chosen, if free memory could hold a fourth."""
_MOST_SIMULATED_ROWS = 6144
"""In larger steps the settings matter less, and the analytical model ranks them well enough."""
_USABLE_MEMORY = 0.9


def for_any_step(loading: Loading, given: Settings, rows: int, past_rows: int) -> Loading:
    """Returns the loading with plans for steps of up to `rows` rows, and room for `past_rows` if it fits.

    Only the settings that `given` leaves open change with a step's size. The strategy never does.
    """
    case, rows, layout = loading.case, whole_blocks(rows), layout_of(loading.case)
    given = replace(given, strategy=case.settings.strategy)
    if layout.between != "requests":  # Only groups that take whole requests need to know of any.
        case = replace(case, workload=replace(case.workload, requests=1))
    sizes = _sizes(rows, BLOCK if layout.kernels else _VENDOR_ROW_STEP)
    if layout.between == "requests" or given == case.settings:
        # Only steps of one launch get sizes that end halfway through a block. A longer step would have to
        # pack all its launches again.
        most = min(rows, layout.chunk_rows or rows, int(BLOCK / _PADDING)) if layout.kernels else 0
        chosen, between = {case.settings: sorted({*sizes, *range(BLOCK + _HALF_BLOCK, most, BLOCK)})}, []
    else:
        with _workers() as workers:
            times = _predicted_us(workers, loading._replace(case=case), given, sizes)
            chosen = _choose(times, sizes)
            between = _between_blocks(workers, case, given, chosen, _best(times)) if layout.kernels else []
    groups = _by_plan(case, chosen, between)
    plans = [make_plan(_of_rows(case, each, own[-1]), slots=MOST_REQUESTS) for each, own in groups]
    room = min(whole_blocks(past_rows), _room(loading, plans))
    limits = StepLimits(MOST_REQUESTS, room, [own for _, own in groups])
    return loading._replace(job=Job(tuple(plans), loading.job.options, limits))


def _sizes(rows: int, step: int) -> list[int]:
    sizes = [BLOCK]
    while sizes[-1] < rows:
        sizes.append(min(sizes[-1] + max(int(sizes[-1] * _PADDING) // step, 1) * step, rows))
    return sizes


def _of_rows(case: Case, settings: Settings, rows: int) -> Case:
    """Returns the case for a cold step of this size."""
    workload = replace(case.workload, tokens=int(ceil_div(rows, case.workload.requests)), cached=0)
    return replace(case, workload=workload, settings=settings)


def _workers() -> AbstractContextManager[Executor]:
    """Returns a pool of processes, or one thread in a daemonic process, which may not start any."""
    return ThreadPoolExecutor(1) if multiprocessing.current_process().daemon else processes(None)


def _predicted_us(
    workers: Executor, loading: Loading, given: Settings, sizes: Sequence[int]
) -> dict[Settings, Floats]:
    """Returns each size's time under the settings that are best at some rungs of a ladder of sizes.

    Settings only compete up to the next rung on either side, and get an infinite time past those.
    """
    case, (plan,) = loading.case, loading.job.plans
    has_room = _COPIES_FOR_SPLITS * max(needed_bytes(plan).values()) < _free_bytes(loading)
    given = replace(
        given, groups=case.settings.groups, split=given.split if has_room else case.settings.split
    )
    ladder = {tiles * BLOCK << power for tiles in (1, 3) for power in range(sizes[-1].bit_length())}
    rungs = sorted({min(each, sizes[-1]) for each in ladder})
    asked = [_of_rows(case, given if rung < sizes[-1] else case.settings, rung) for rung in rungs]
    around = [rungs[max(index - 1, 0) : index + 2] for index in range(len(rungs))]
    times: dict[Settings, Floats] = {}
    for settings, own in workers.map(partial(_best_at, sizes), asked[::-1], around[::-1]):
        times[settings] = np.minimum(own, times.get(settings, np.inf))
    return times


def _best_at(sizes: Sequence[int], case: Case, around: Sequence[int]) -> tuple[Settings, Floats]:
    """Returns the case's best settings, and their time at each size within the rungs `around` it.

    The analytical model gives the curve, on the plan that would run each size, and the simulator gives its
    level at the smaller rungs.
    """
    settings = resolve(case, "des" if case.workload.rows <= _MOST_SIMULATED_ROWS else "analytic").settings
    parts = layout_of(_of_rows(case, settings, sizes[-1])).sizes_by_plan(sizes)
    curve = np.concatenate(
        [predict_array(_of_rows(case, settings, min(part[-1], around[-1])), tokens=part) for part in parts]
    )
    simulated = [rung for rung in around if rung <= _MOST_SIMULATED_ROWS]
    levels = [
        latency_us(_of_rows(case, settings, rung)) / np.interp(rung, sizes, curve) for rung in simulated
    ]
    curve *= np.interp(sizes, simulated, levels) if levels else 1
    return settings, np.where(np.clip(sizes, around[0], around[-1]) == sizes, curve, np.inf)


def _choose(times: dict[Settings, Floats], sizes: Sequence[int]) -> dict[Settings, list[int]]:
    """Deals the sizes out to as few settings as keep each size close to its best time.

    The settings of the largest size come first.
    """
    allowed = _SLACK * _best(times)
    for settings in list(times)[:0:-1]:
        others = {other: own for other, own in times.items() if other != settings}
        if (_best(others) <= allowed).all():
            times = others
    winners = [list(times)[index] for index in np.argmin(list(times.values()), axis=0)]
    by_winner = list(zip(sizes, winners, strict=True))
    return {each: [size for size, winner in by_winner if winner == each] for each in reversed(winners)}


def _best(times: Mapping[Settings, Floats]) -> Floats:
    best: Floats = np.min(list(times.values()), axis=0)
    return best


def _between_blocks(
    workers: Executor, case: Case, given: Settings, chosen: Mapping[Settings, list[int]], best_us: Floats
) -> list[Case]:
    """Returns the steps whose sizes lie between whole blocks, and are worth preparing too.

    `best_us` has the time of each chosen size, in rising order.
    """
    blocks = sorted((size, settings) for settings, own in chosen.items() for size in own)
    steps = [
        _of_rows(case, settings, size)
        for (size, settings), time_us in zip(blocks[1:], best_us[1:], strict=True)
        if _pays(time_us * BLOCK / size, time_us)
    ]
    return list(chain(*workers.map(partial(_smaller_steps, given), steps)))


def _smaller_steps(given: Settings, step: Case) -> list[Case]:
    """Returns the steps that end within this step's last block, and are each faster than the next larger one.

    Each ends at half of the block, or fills fitted tiles exactly. All keep the step's `split`, so their plans
    share its weights.
    """
    given = replace(given, groups=step.settings.groups, split=step.settings.split)
    found, rows, larger_us = dict[int, Case](), step.workload.rows, latency_us(step, "analytic")
    for size in range(rows - _HEIGHT_STEP, rows - BLOCK, -_HEIGHT_STEP):
        if size == rows - _HALF_BLOCK:  # This size has no kernels to compile, so any gain will do.
            half = _of_rows(step, step.settings, size)
            if (time_us := latency_us(half, "analytic")) <= larger_us:
                found[size], larger_us = half, time_us
        if any(map(_fills_fitted_tiles, candidates(free := _of_rows(step, given, size)))):
            best = resolve(free, "analytic")
            time_us = latency_us(best, "analytic")
            if layout_of(best).has_fitted_tiles and _pays(larger_us - time_us, larger_us):
                found[size], larger_us = best, time_us
    return list(found.values())


def _by_plan(
    case: Case, chosen: Mapping[Settings, list[int]], between: Sequence[Case]
) -> list[tuple[Settings, list[int]]]:
    """Returns the settings and the sizes of each plan, starting with the plan of the largest size.

    Steps with fitted tiles share a plan if their own plans would have the same kernels.
    """
    plain = {settings: list(sizes) for settings, sizes in chosen.items()}
    fitted: dict[Hashable, dict[int, Settings]] = defaultdict(dict)
    for step in between:
        if layout_of(step).has_fitted_tiles:
            gemms = (op for op in Trial(step).plans[0].tiled.values() if isinstance(op, GemmGrid))
            kernels = tuple((op.tile, op.cluster) for op in gemms)
            fitted[replace(step.settings, band=None), kernels][step.workload.rows] = step.settings
        else:
            insort(plain[step.settings], step.workload.rows)
    return [
        (settings, part)
        for settings, sizes in plain.items()
        for part in reversed(layout_of(_of_rows(case, settings, sizes[-1])).sizes_by_plan(sizes))
    ] + [(own[max(own)], sorted(own)) for own in fitted.values()]


def _fills_fitted_tiles(case: Case) -> bool:
    """Whether the case has a fitted tile, and its rows are a whole number of those."""
    tiles = filter(None, (case.settings.tile, case.settings.first_tile))
    return any(tile != tile.as_block and case.workload.rows % tile.m == 0 for tile in tiles)


def _pays(saved_us: float, time_us: float) -> bool:
    return saved_us > max(_LEAST_FITTED_GAIN * time_us, _LEAST_FITTED_GAIN_US)


def _free_bytes(loading: Loading) -> int:
    """Returns the first GPU's free memory. Asking the others would open a context on each."""
    loading.driver.reclaim()
    return loading.driver.free_bytes(0)


def _room(loading: Loading, plans: Sequence[Plan]) -> int:
    """Returns for how many cached tokens there is memory, beside the plans and a call's results."""
    workload, devices = plans[0].workload, plans[0].devices
    cached = {tensor.name: tensor.width * tensor.dtype.itemsize for tensor in workload.graph.cache}
    buffers = {buffer for plan in plans for buffer in plan.buffers if buffer.tensor in cached}
    rows = []
    for gpu, needed in needed_bytes(plans[0]).items():
        row_bytes = sum(each.region().row_bytes for each in buffers if devices[each.device].gpu == gpu)
        returned = workload.rows * sum(cached.values()) * (gpu == devices[0].gpu)
        spare = _USABLE_MEMORY * _free_bytes(loading) - needed - returned - partials_bytes(plans, gpu)
        rows.append(int(spare / max(row_bytes, 1)))
    return max(min(rows), 0) // BLOCK * BLOCK
