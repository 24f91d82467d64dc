"""Compares a run's output and KV cache with the float64 reference, and says how far they may differ."""

import math

import numpy as np

from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.measurement.reference import Reference, Rows
from ctaflow.runtime.results import TOLERANCE
from ctaflow.sim.arrays import Floats
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.ops.regions import Region

_FP8_ERROR = 0.04
"""The most error that one quantisation adds: BF16 rounding before it tips values to the next FP8 number."""


def why_unchecked(case: Case) -> str | None:
    """Returns the reason why no reference exists for this case, or None if one does."""
    if case.as_device is not None:
        return "one device's share of a plan doesn't compute the workload"
    has_references = all(kernel.reference for kernel in case.workload.kernels)
    return None if has_references else "a user's kernel has no `reference`"


def tolerance(workload: Workload) -> float:
    """Returns the relative error that rounding explains.

    A decoder's layers add independent errors to the residual, so the total grows as their number's root.
    """
    if workload.dtype != "bf16":
        return _FP8_ERROR * math.sqrt(sum(isinstance(node, Quantise) for node in workload.graph.nodes))
    if workload.decoder:
        return 2 * TOLERANCE * math.sqrt(workload.blocks)
    return TOLERANCE * max(workload.depth * workload.blocks / 4, 1)


def worst_error(executor: Executor) -> float:
    """Returns the largest relative error of any shard of the output or the KV cache, at the sampled rows.

    The result is NaN if any value of theirs is not finite, whether its row was sampled or not.
    """
    reference, plan, worst = Reference(executor), executor.plan, 0.0
    with executor.driver.computing_on(reference.gpu):
        for tensor, expected in reference.results():
            executor.world.progress()
            for region in (*plan.outputs, *plan.cache):
                if region.buffer.tensor == tensor.name:
                    error = _error(reference, region, reference.rows_of(tensor), expected)
                    if math.isnan(error):
                        return error
                    worst = max(worst, error)
    return worst


def _error(reference: Reference, region: Region, rows: Rows, expected: Floats) -> float:
    """Returns the relative error of a region, given its tensor's `expected` values at some `rows`."""
    finite, held = True, region.share.rows(reference.step_rows)

    def read(slab: Span) -> Floats:
        nonlocal finite
        values = reference.read([region], slab, region.columns)
        finite &= bool(np.isfinite(values).all())
        return values

    first, stop = map(int, np.searchsorted(rows, held))
    got = reference.pick(rows[first:stop], held, region.columns.size, read)
    if not finite:
        return math.nan
    wanted = expected[first:stop, slice(*region.columns)]
    return math.sqrt(float(((got - wanted) ** 2).sum()) / (float((wanted**2).sum()) or 1.0))
