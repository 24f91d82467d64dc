"""Builds the `tcgen05` kernel of `blackwell.cu`, or the `mma.sync` fallback of `portable.cu`, as a stage."""

from collections.abc import Sequence
from dataclasses import replace

from ctaflow.runtime.cuda.build import Source
from ctaflow.runtime.launchers.stages.gemm import SHARED_BYTES, GemmLayout
from ctaflow.runtime.launchers.stages.kernel import StageKernel
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.kernels import Tile, shipped_tiles
from ctaflow.sim.ops.gemm import TiledGemm


def blackwell_kernel(op: TiledGemm, architecture: str) -> StageKernel:
    _check_tile(op, "tcgen05", shipped_tiles("blackwell", "tuned"))  # The self-check tries only these.
    return _kernel(op, "tcgen05", "blackwell", architecture, threads=416)


def portable_kernel(op: TiledGemm, architecture: str) -> StageKernel:
    _check_tile(op, "mma.sync", [Tile(128, columns, 64) for columns in range(256, 63, -16)])
    return replace(_kernel(op, "mma.sync", "portable", architecture, threads=384), fallback=True)


def _check_tile(op: TiledGemm, instruction: str, tiles: Sequence[Tile]) -> None:
    if op.tile not in tiles:
        raise InputError(
            f"the {instruction} kernel has no tile {op.tile}. Name one with --tile, such as {tiles[0]}, "
            "or plan for a Blackwell system, such as --system hgx-b200"
        )


def _kernel(op: TiledGemm, instruction: str, stem: str, architecture: str, threads: int) -> StageKernel:
    layout = GemmLayout(op)
    return StageKernel(
        name=f"{instruction} {op.kernel} {op.tile}",
        source=Source(f"{stem}.cu", architecture, layout.defines()),
        entry=f"{stem}_gemm",
        threads=threads,
        shared_bytes=SHARED_BYTES,
        load=layout.load,
    )
