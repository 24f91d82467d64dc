"""Launches each kind of operation. A new kind needs a file here, its kernel, and an entry in `LAUNCHERS`.

Tiled operations have their table in `stages`, as they share the protocol's state.
"""

from collections.abc import Callable
from typing import Any

from ctaflow.runtime.launchers.cublas import load_gemm
from ctaflow.runtime.launchers.cublaslt import load_fp8_gemm
from ctaflow.runtime.launchers.cudnn import load_attention
from ctaflow.runtime.launchers.elementwise import load_embedding, load_pointwise
from ctaflow.runtime.launchers.launcher import Bind, Context
from ctaflow.runtime.launchers.norms import load_fused_all_reduce, load_norm
from ctaflow.runtime.launchers.rotary import load_rotary
from ctaflow.runtime.launchers.stages.lone_attention import can_stand_in, load_lone_attention
from ctaflow.runtime.launchers.transfers import load_collective, load_copy, load_sum
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.ops.attention import CudnnAttention
from ctaflow.sim.ops.collective import Collective, FusedAllReduce
from ctaflow.sim.ops.cublas import CublasGemm
from ctaflow.sim.ops.elementwise import EmbeddingKernel, NormKernel, Pointwise, RotaryKernel, SumKernel
from ctaflow.sim.ops.operation import Copy, Operation
from ctaflow.sim.ops.quantise import QuantiseKernel


def _load_vendor_gemm(context: Context, op: CublasGemm) -> Bind:
    return (load_gemm if op.sources[0].buffer.dtype == BF16 else load_fp8_gemm)(context, op)


def _load_attention(context: Context, op: CudnnAttention) -> Bind:
    is_ours = context.step_table.varies and can_stand_in(context, op)
    return (load_lone_attention if is_ours else load_attention)(context, op)


LAUNCHERS: dict[type[Operation], Callable[[Context, Any], Bind]] = {
    CublasGemm: _load_vendor_gemm,
    QuantiseKernel: load_pointwise,
    Pointwise: load_pointwise,
    NormKernel: load_norm,
    RotaryKernel: load_rotary,
    EmbeddingKernel: load_embedding,
    CudnnAttention: _load_attention,
    SumKernel: load_sum,
    Copy: load_copy,
    Collective: load_collective,
    FusedAllReduce: load_fused_all_reduce,
}
