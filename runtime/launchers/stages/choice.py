"""Chooses the kernel for a tiled operation, by the operation's kind and the GPU's generation."""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ctaflow.runtime.cuda.build import architecture, build_all
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.launchers.launcher import Context
from ctaflow.runtime.launchers.stages.attention import attention_kernel
from ctaflow.runtime.launchers.stages.blackwell import blackwell_kernel, portable_kernel
from ctaflow.runtime.launchers.stages.fusion import is_fused
from ctaflow.runtime.launchers.stages.hopper import hopper_kernel
from ctaflow.runtime.launchers.stages.kernel import LoadedStage, StageKernel
from ctaflow.runtime.launchers.stages.selfcheck import GEMM_VARIABLE, explain_failure, find_failure
from ctaflow.runtime.launchers.stages.user import user_stage_kernel
from ctaflow.sim.errors import HardwareError, InputError, check_choice
from ctaflow.sim.ops.attention import TiledAttention
from ctaflow.sim.ops.gemm import TiledGemm
from ctaflow.sim.ops.operation import Operation, for_kind
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.ops.user import UserStage
from ctaflow.sim.plan.plan import Plan

_FALLBACK = "mma.sync"
_NATIVE = {9: "wgmma", 10: "tcgen05"}
"""The tensor-core instruction of each generation, by its major compute capability."""


def load_stage(context: Context, op: Tiled) -> LoadedStage:
    kernel = kernel_in(context.plan, op, context.driver.gpus()[context.gpu])
    return LoadedStage(kernel, kernel.load(context))


def kernel_in(plan: Plan, op: Tiled, gpu: GpuInfo) -> StageKernel:
    """Returns an operation's kernel, adapted to whether it has producers and shares its device."""
    kernel = choose_kernel(op, gpu)
    if isinstance(op, UserStage) and op.sms < plan.devices[op.device].sms:
        # A lone CTA would take one SM of a pair, and a GEMM's cluster would then wait for this stage to end.
        beside = (other for other in plan.tiled.values() if other.device == op.device)
        kernel = replace(kernel, cluster=max((choose_kernel(o, gpu).cluster for o in beside), default=1))
    if plan.producers[op.name]:
        return kernel
    defines = (*kernel.source.defines, ("GEMM_NO_UPSTREAM", 1))
    return replace(kernel, source=replace(kernel.source, defines=defines))


def build_ahead(plans: Iterable[Plan], gpu: GpuInfo) -> None:
    """Compiles the kernels of all these plans in parallel, which is faster than loading the plans in turn."""
    build_all(kernel_in(plan, op, gpu).source for plan in plans for op in plan.tiled.values())


def choose_kernel(op: Tiled, gpu: GpuInfo) -> StageKernel:
    if gpu.capability[0] not in _NATIVE:
        raise HardwareError(
            f"stage {op.name!r} needs a Hopper or data-centre Blackwell GPU (compute capability 9 or 10), "
            f"and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
        )
    return for_kind(STAGE_KERNELS, op)(op, gpu)


def _gemm_kernel(op: TiledGemm, gpu: GpuInfo) -> StageKernel:
    instruction = _choose_instruction(gpu)
    if instruction == "wgmma":
        return hopper_kernel(op)
    if is_fused(op):
        raise InputError(
            f"this plan is for Hopper, whose fused epilogues the {instruction} kernel lacks. Plan for "
            "Blackwell, such as with --system hgx-b200"
        )
    kernel = portable_kernel if instruction == _FALLBACK else blackwell_kernel
    return kernel(op, architecture(gpu.capability))


STAGE_KERNELS: dict[type[Operation], Callable[[Any, GpuInfo], StageKernel]] = {
    TiledGemm: _gemm_kernel,
    TiledAttention: attention_kernel,
    UserStage: user_stage_kernel,
}


def _choose_instruction(gpu: GpuInfo) -> str:
    native = _NATIVE[gpu.capability[0]]
    if forced := os.environ.get(GEMM_VARIABLE):
        check_choice(f"{GEMM_VARIABLE} for {gpu.name}", forced, (native, _FALLBACK))
        return forced
    if native == "tcgen05" and (failure := find_failure(gpu, native)):
        warnings.warn(
            f"{explain_failure(gpu, native, failure)}. The portable {_FALLBACK} kernel stands in. Its "
            "results are right, but it is far slower, so its timings say nothing about CTA-pipelining and "
            "stay out of verdicts and fits",
            RuntimeWarning,
            stacklevel=1,
        )
        return _FALLBACK
    return native
