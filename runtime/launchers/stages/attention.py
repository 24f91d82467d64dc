"""The attention kernel of `hopper_attention.cu`, as a stage."""

import math
from functools import partial

from ctaflow.runtime.cuda.build import Source
from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.launchers.stages.gemm import SHARED_BYTES
from ctaflow.runtime.launchers.stages.hopper import THREADS
from ctaflow.runtime.launchers.stages.kernel import Operands, StageKernel
from ctaflow.runtime.launchers.stages.structs import TENSOR_MAP, aligned_struct, pack
from ctaflow.sim.errors import InputError
from ctaflow.sim.ops.attention import BLOCK, TiledAttention

_BOX = (BLOCK, 64)
_PARAMS = aligned_struct(
    ("maps", TENSOR_MAP, 4),
    ("waits", "u8"),
    *((name, "i4") for name in ("heads", "kv_heads", "window")),
    ("scale_log2", "f4"),
)
"""`AttentionParams` of attention.cuh."""


def attention_kernel(op: TiledAttention, gpu: GpuInfo) -> StageKernel:
    if gpu.capability[0] != 9:
        raise InputError(
            f"this plan is for Hopper, whose attention kernel {gpu.name} can't run. Plan for this machine, "
            "such as with --system hgx-b200"
        )
    node = op.attention
    window = "none" if node.window is None else "chunked" if node.chunked else "sliding"
    settings = {"HEAD_DIM": node.head_dim, "WINDOW": window, "SHARED_BYTES": SHARED_BYTES}
    defines = tuple((f"ATTENTION_{name}", str(value)) for name, value in settings.items())
    return StageKernel(
        name=f"wgmma attention, heads of {node.head_dim}",
        source=Source("hopper_attention.cu", "sm_90a", defines),
        entry="hopper_attention",
        threads=THREADS,
        shared_bytes=SHARED_BYTES,
        load=lambda context: partial(_arguments, op, context.driver),
    )


def _arguments(op: TiledAttention, driver: Driver, operands: Operands) -> list[Argument]:
    node, (output,) = op.attention, operands.targets
    fields = {
        "maps": [driver.tensor_map(matrix, _BOX) for matrix in (*operands.sources, output)],
        "waits": operands.waits,
        "heads": node.heads,
        "kv_heads": node.kv_heads,
        "window": min(node.window or 0, 2**30),
        "scale_log2": node.scale * math.log2(math.e),
    }
    return [pack(_PARAMS, fields)]
