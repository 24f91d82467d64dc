"""The work of operations that only stream their data: element-wise kernels and norms."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ctaflow.sim.arrays import Quantity, larger
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.operations import Norm, Operation, Pointwise

if TYPE_CHECKING:
    from ctaflow.sim.hardware.system import System
    from ctaflow.sim.plan.plan import Plan


def streaming_work(
    system: System, plan: Plan, op: Operation, rows: Quantity, *, crowd: Quantity = 1.0
) -> Work:
    """One pass over `rows` rows of every source and of the first target."""
    columns = sum(region.columns.size for region in (*op.sources, op.targets[0]))
    moved_bytes = rows * columns * plan.workload.element_bytes
    work = moving_work(system, moved_bytes, plan.devices[op.device].sms, crowd=crowd)
    math_cycles = _math_passes(plan, op) * moved_bytes / (work.sms * system.gpu.math_bytes_per_cycle)
    return replace(work, cycles=larger(work.cycles, math_cycles))


def _math_passes(plan: Plan, op: Operation) -> float:
    """Of arithmetic that is slower than moving the data. A layer norm also finds each row's mean."""
    if isinstance(op, Norm):
        return 1.5 if plan.workload.norm == "layer" else 1.0
    return float(isinstance(op, Pointwise) and op.activation not in ("none", "relu"))


def moving_work(system: System, moved_bytes: Quantity, sms: int, *, crowd: Quantity = 1.0) -> Work:
    """Reading and writing this many bytes in all."""
    return Work(
        cycles=moved_bytes / (sms * system.gpu.stream_bytes_per_cycle),
        sms=sms,
        l2_bytes=moved_bytes,
        hbm_bytes=moved_bytes * system.gpu.miss_share(crowd * moved_bytes),
        fixed_us=system.launch.small_kernel_us,
    )
