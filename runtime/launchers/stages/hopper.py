"""The `wgmma` kernel of `hopper.cu`, as a stage."""

from ctaflow.runtime.cuda.build import Defines, Source
from ctaflow.runtime.launchers.stages.gemm import SHARED_BYTES, GemmLayout
from ctaflow.runtime.launchers.stages.kernel import StageKernel
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.kernels import shipped_tiles, takes_turns
from ctaflow.sim.operations import TiledGemm

_THREADS = 384


def hopper_kernel(op: TiledGemm) -> StageKernel:
    if op.tile not in (tiles := shipped_tiles("hopper", op.kernel)):
        raise InputError(
            f"the {op.kernel} kernel is not built for the tile {op.tile}, so that can be predicted but not "
            f"run. It has: {', '.join(map(str, tiles))}"
        )
    teams = 2 if takes_turns(op.tile) else 1
    transposed = teams == 1 and op.tile.m % 128 != 0
    layout = GemmLayout(op, cluster=op.cluster, teams=teams, transposed=transposed)
    wgmma = _wgmma_defines(op.tile.m if transposed else op.tile.n)
    return StageKernel(
        name=f"wgmma {op.kernel} {op.tile}",
        source=Source(
            "hopper.cu",
            "sm_90a",
            (*layout.defines(), ("GEMM_HELD", _held_slabs(layout)), *wgmma),
        ),
        entry="hopper_gemm",
        threads=_THREADS,
        shared_bytes=SHARED_BYTES,
        cluster=layout.cluster,
        arguments=layout.arguments,
    )


def _held_slabs(layout: GemmLayout) -> int:
    """A shared tile hides its epilogue by holding its last slabs back, if it has the registers for that."""
    op = layout.op
    return 2 if op.kernel == "tuned" and op.tile.m == 128 and op.tile.n > 192 else 0


def _wgmma_defines(columns: int) -> Defines:
    sums = columns // 2
    registers = ", ".join(f"%{index}" for index in range(sums))
    return (
        ("WGMMA_SHAPE", f'"m64n{columns}k16"'),
        ("WGMMA_OPERANDS", f'"{{{registers}}}, %{sums}, %{sums + 1}"'),
        ("WGMMA_FLAG", f'"%{sums + 2}"'),
        ("WGMMA_SUMS(sums)", ", ".join(f'"+f"(sums[{index}])' for index in range(sums))),
    )
