"""The `wgmma` kernel of `hopper.cu`, as a stage."""

from ctaflow.runtime.cuda.build import Defines, Source
from ctaflow.runtime.launchers.stages.gemm import SHARED_BYTES, GemmLayout
from ctaflow.runtime.launchers.stages.kernel import StageKernel
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.kernels import is_ping_pong, shipped_tiles
from ctaflow.sim.ops.gemm import TiledGemm

THREADS = 384


def hopper_kernel(op: TiledGemm) -> StageKernel:
    if op.tile not in (tiles := shipped_tiles("hopper", op.kernel)):
        raise InputError(
            f"the {op.kernel} kernel is not built for the tile {op.tile}, so that can be predicted but not "
            f"run. It has: {', '.join(map(str, tiles))}"
        )
    pingpong = is_ping_pong(op.tile)
    swap_ab = not pingpong and op.tile.m % 128 != 0
    layout = GemmLayout(op, cluster=op.cluster, pingpong=pingpong, swap_ab=swap_ab)
    wgmma = _wgmma_defines(op.tile.m if swap_ab else op.tile.n)
    return StageKernel(
        name=f"wgmma {op.kernel} {op.tile}",
        source=Source(
            "hopper.cu",
            "sm_90a",
            (*layout.defines(), ("GEMM_DEFERRED_SUBTILES", _deferred_subtiles(layout)), *wgmma),
        ),
        entry="hopper_gemm",
        threads=THREADS,
        shared_bytes=SHARED_BYTES,
        cluster=layout.cluster,
        load=layout.load,
    )


def _deferred_subtiles(layout: GemmLayout) -> int:
    """Cooperative warpgroups hide half the epilogue in the next main loop, if they have the registers."""
    op = layout.op
    return 2 if op.kernel == "tuned" and op.tile.m == 128 and op.tile.n > 192 else 0


def _wgmma_defines(columns: int) -> Defines:
    size = columns // 2
    registers = ", ".join(f"%{index}" for index in range(size))
    return (
        ("WGMMA_SHAPE", f'"m64n{columns}k16"'),
        ("WGMMA_OPERANDS", f'"{{{registers}}}, %{size}, %{size + 1}"'),
        ("WGMMA_SCALE_D", f'"%{size + 2}"'),
        ("WGMMA_ACCUM(accum)", ", ".join(f'"+f"(accum[{index}])' for index in range(size))),
    )
