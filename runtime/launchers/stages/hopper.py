"""Builds the `wgmma` kernel of `hopper.cu` as a stage."""

from ctaflow.runtime.cuda.build import Defines, Source
from ctaflow.runtime.launchers.stages.gemm import SHARED_BYTES, GemmLayout
from ctaflow.runtime.launchers.stages.kernel import StageKernel
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.attention import Rotary
from ctaflow.sim.graph.elementwise import GATED, Add
from ctaflow.sim.graph.linear import Bias
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import BF16, ElementType
from ctaflow.sim.hardware.kernels import built_tiles, holds_gate, shipped_tiles, swaps_operands
from ctaflow.sim.ops.gemm import TiledGemm

THREADS = 384


def hopper_kernel(op: TiledGemm) -> StageKernel:
    if op.tile not in built_tiles("hopper", op.kernel, op.itemsize):
        tiles = shipped_tiles("hopper", op.kernel, op.itemsize)
        raise InputError(
            f"the {op.kernel} kernel is not built for the tile {op.tile}, so that can be predicted but not "
            f"run. It has: {', '.join(map(str, tiles))}"
        )
    pingpong = op.takes_turns
    swap_ab = swaps_operands(op.tile, pingpong)
    if op.activation in GATED and not holds_gate(op.tile, pingpong):
        raise InputError(
            f"a gated layer can't run in tiles of {op.tile}: at that height they must be 256 wide"
        )
    layout = GemmLayout(
        op,
        cluster=op.cluster,
        pingpong=pingpong,
        swap_ab=swap_ab,
        splits=op.splitter is not None,
        has_short_tiles=op.has_short_tiles,
    )
    wgmma = _wgmma_defines(op.dtype.block or (op.tile.m if swap_ab else op.tile.n), op.dtype)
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
        splits=layout.splits,
        load=layout.load,
    )


def _deferred_subtiles(layout: GemmLayout) -> int:
    """Returns how many subtiles wait in registers until the next tile's main loop, to hide their stores."""
    op = layout.op
    scales_take_them = op.dtype.block or (op.dtype != BF16 and op.node(Add))
    epilogue_takes_them = op.node(Quantise) or (op.node(Rotary) and op.node(Bias))
    is_low = op.tile.m == 128 or (op.tile.m < 128 and layout.swap_ab and not op.fuses_layers)
    has_registers = is_low and op.tile.n > 192 and not (scales_take_them or epilogue_takes_them)
    return 2 if op.kernel == "tuned" and has_registers else 0


def _wgmma_defines(columns: int, dtype: ElementType) -> Defines:
    # The flags say that neither operand is negated or transposed. Only BF16 has flags for the latter.
    types, flags = ("k16.f32.bf16.bf16", "1, 1, 0, 0") if dtype == BF16 else ("k32.f32.e4m3.e4m3", "1, 1")
    size = columns // 2
    registers = ", ".join(f"%{index}" for index in range(size))
    return (
        ("WGMMA_SHAPE", f'"m64n{columns}{types}"'),
        ("WGMMA_FLAGS", f'"{flags}"'),
        ("WGMMA_OPERANDS", f'"{{{registers}}}, %{size}, %{size + 1}"'),
        ("WGMMA_SCALE_D", f'"%{size + 2}"'),
        ("WGMMA_ACCUM(accum)", ", ".join(f'"+f"(accum[{index}])' for index in range(size))),
    )
