"""Names a plan's GEMM kernel and its speed, so that nobody blames the method for a slow kernel."""

from dataclasses import replace
from typing import NamedTuple

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.ops.cublas import CublasGemm
from ctaflow.sim.ops.gemm import TiledGemm, largest_gemm
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.planner.search import latency_us
from ctaflow.sim.planner.trial import Trial

BAD_PICK = 1.15
"""cuBLAS's tiles suit a partition badly if its GEMMs take this multiple of their SM time on a whole GPU."""
_LEVEL_WITH_CUBLAS = 0.97


class KernelSpeed(NamedTuple):
    name: str
    against_cublas: float
    latency_at_cublas_speed_us: float | None = None


def kernel_speed(trial: Trial, engine: Engine) -> KernelSpeed:
    """Returns the kernel of the trial's largest tiled GEMM, and that kernel's speed against cuBLAS.

    If the kernel is slower than cuBLAS on a GPU other than Hopper, the result also has the latency that the
    trial would have at cuBLAS's speed.
    """
    case = trial.case
    if (gemm := largest_gemm(op for plan in trial.plans for op in plan.operations.values())) is None:
        return KernelSpeed("cuBLAS", 1.0)
    name, speed = f"{gemm.kernel} {gemm.tile}", _against_cublas(case, gemm)
    if case.system.gpu.architecture == "hopper" or speed >= _LEVEL_WITH_CUBLAS:
        return KernelSpeed(name, speed)
    key = "tuned.speed" if gemm.kernel == "tuned" else "plain.speed"
    faster = Trial(replace(case, system=case.system.varied({key: case.system[key] / speed})))
    gain = faster.latency_us("analytic") / trial.latency_us("analytic")
    return KernelSpeed(name, speed, trial.latency_us(engine) * gain)


def misfit_note(trial: Trial) -> str | None:
    """Returns a note if a baseline on partitions is slowed by tiles that cuBLAS picks for the whole GPU."""
    plan, system = trial.plans[-1], trial.case.system
    if trial.case.sms is None:
        return None
    on_partition = fair_share = 0.0
    for phase in plan.phases:
        for op in (op for op in phase.operations if isinstance(op, CublasGemm)):
            site, rows = plan.site(op, system), op.share.rows(plan.workload.rows).size
            chunk = Span(0, max(min(rows, phase.chunk_rows or rows), 1))  # A share of the rows may be empty.
            whole = site._replace(device=replace(site.device, sms=system.gpu.sms))
            on_partition += rows * op.work(site, chunk).cycles * site.device.sms / chunk.size
            fair_share += rows * op.work(whole, chunk).cycles * system.gpu.sms / chunk.size
    if on_partition <= BAD_PICK * fair_share:
        return None
    return (
        f"cuBLAS picks its tiles for the whole GPU, which slows the GEMMs of {trial.case.settings.strategy} "
        f"on these partitions by about {on_partition / fair_share - 1:.0%}. That flatters any gain over it."
    )


def _against_cublas(case: Case, gemm: TiledGemm) -> float:
    """Returns our kernel's speed over cuBLAS's, each alone on one device and ours at its best band."""
    dtype = gemm.linear.linear_type.dtype
    workload = Workload(case.workload.rows, (gemm.k, gemm.n), dtype=dtype)
    alone = replace(case, workload=workload, devices=1, as_device=None, io="native")
    ours = Settings("pipeline", kernel=gemm.kernel, tile=gemm.tile, release="band")
    cublas_us, ours_us = (
        latency_us(replace(alone, settings=s), "analytic") for s in (Settings("single"), ours)
    )
    return cublas_us / ours_us
