"""What a strategy is, and the values that the planner tries for its settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import GATED
from ctaflow.sim.graph.tensors import FP8_BLOCK
from ctaflow.sim.hardware.kernels import block_tiles, shipped_tiles
from ctaflow.sim.strategies.block import Place

Options = Mapping[str, Sequence[Any]]
"""For each setting that a strategy uses, the values worth trying, with a good guess first."""

_BANDS = (4, 1, 2, 3, 6, 8, 12, 16)
_MOST_CHUNKS = 256
_CHUNK_STEP = 128


@dataclass(frozen=True)
class Strategy:
    """One way to lay a workload over devices."""

    name: str
    place: Place
    options: Callable[[Case], Options] = lambda case: {}
    redundant: Callable[[Case], str | None] = lambda case: None
    """Why a comparison would learn nothing from it on this case, if that is so."""
    period: Callable[[Case], int] = lambda case: 1
    """After how many of a decoder's layers its placement repeats."""
    takes_user_kernels: bool = False
    replicates_weights: bool = False


def split_options(case: Case) -> Options:
    """`balanced` is tried only where whole layers would load the devices unevenly."""
    layers = [node.flop(Span(0, 1)) for node in case.workload.graph.blocks[0] if node.contracts]
    even = len(set(layers)) == 1 and not case.workload.kernels
    divides = case.devices % len(layers) == 0 or len(layers) % case.devices == 0
    same = case.devices == 1 or (even and divides)
    return {"split": ("layers",) if same else ("balanced", "layers")}


def tiling_options(case: Case) -> Options:
    """The shipped tiles, and bands of no more tile rows than there are."""
    kernel = case.settings.kernel or "tuned"
    shipped = shipped_tiles(case.system.gpu.architecture, kernel, case.workload.graph.operand_type.itemsize)
    # Heights between the multiples of 64 fill a lone GEMM's last wave. In chains they measured up to 11%
    # slower than the models say, likely as shared memory holds only three of their k-blocks.
    searched = [tile for tile in shipped if case.devices == 1 or tile.m % 64 == 0]
    tiles = [case.settings.tile] if case.settings.tile else searched
    rows = ceil_div(case.workload.tokens, min(tile.m for tile in tiles))
    bands = tuple(dict.fromkeys(min(band, rows) for band in _BANDS))
    return {
        "kernel": (kernel,),
        **_first_tile_options(case),
        "tile": tiles,
        "band": bands,
        "release": ("band", "row"),
    }


def _first_tile_options(case: Case) -> Options:
    """A layer of half tiles makes the left half of its rows a wave sooner, and the next can start on that."""
    settings, (wide, half) = case.settings, block_tiles(case.workload.graph.operand_type.itemsize)
    if settings.first_tile or needs_wide_gate(case):
        return {"first_tile": (settings.first_tile or wide,)}
    side_by_side = case.workload.depth > 1 and case.devices > 1
    searched = side_by_side and not settings.tile and settings.kernel in (None, "tuned")
    return {"first_tile": (None, half)} if searched else {}


def needs_wide_gate(case: Case) -> bool:
    """A gated tile makes half its columns, and its epilogue can only quantise a whole block of 128."""
    return case.workload.activation in GATED and case.workload.graph.operand_type == FP8_BLOCK


def chunk_options(case: Case) -> Options:
    """Powers of two and the sizes half way between them, and all rows as one chunk."""
    tokens = case.workload.tokens
    sizes = [size for power in range(24) for size in (2 << power, 3 << power)]
    chunks = [size for size in sizes if tokens / _MOST_CHUNKS <= size < tokens and size % _CHUNK_STEP == 0]
    return {"chunk_rows": sorted([*chunks, tokens], key=lambda size: abs(size - tokens // 8))}


def needs_devices(case: Case) -> str | None:
    """The `redundant` of a strategy that does nothing but divide the work among devices."""
    return "on one device it is the same as single" if case.devices == 1 else None
