"""The GEMM kernels that the runtime ships, as far as plans and models need to know them."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from ctaflow.sim.hardware.architectures import Architecture
from ctaflow.sim.hardware.parameters import parameter

KernelKind = Literal["tuned", "plain", "classical"]
Release = Literal["row", "band"]


class Tile(NamedTuple):
    """A CTA's accumulator, and the depth of one step along K. A gated layer outputs `n / 2` columns."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def as_block(self) -> "Tile":
        """The tile of this width that is as high as a block of attention's queries."""
        return self._replace(m=PLAIN_TILE.m)

    def padded(self, rows: int) -> int:
        """Returns the rows that whole tiles have, if they cover this many."""
        return rows + -rows % self.m


@dataclass(frozen=True, kw_only=True)
class GemmKernel:
    """The costs of one of our GEMM kernels. The classical kernel uses those of the plain one."""

    efficiency: float = parameter(
        "", "The share of the tensor cores' peak in its main loop", 1.0, low=0.01, high=1
    )
    epilogue_cycles: float = parameter(
        "cycles", "Tensor cores idle while 128 x 256 results are written out", 3200.0, better="lower"
    )
    store_buffer_kb: float = parameter(
        "kB", "Output that an SM can leave behind as it starts its next tile", 32.768, better="higher"
    )
    start_us: float = parameter(
        "µs", "From the launch until its first loads have arrived", 1.5, better="lower"
    )
    speed: float = parameter(
        "", "For what-ifs: divides a tile's cycles, traffic and energy", 1.0, low=0.01, high=100, what_if=True
    )


TUNED = GemmKernel(epilogue_cycles=1000.0, store_buffer_kb=65.536)
"""The default costs of the tuned kernel. The defaults of `GemmKernel` are the plain kernel's."""


@dataclass(frozen=True, kw_only=True)
class SharedGemmCosts:
    """The costs that are the same in all our GEMM kernels."""

    activation_cycles: float = parameter("cycles", "What GELU or a gate adds to the epilogue", 1500.0)
    fusion_cycles: float = parameter(
        "cycles", "What a residual, a rotation, quantising or fixed scales add to the epilogue", 2000.0
    )
    drift: float = parameter(
        "", "How many tiles' times the SMs get out of step if HBM is saturated", 0.35, high=16
    )


@dataclass(frozen=True, kw_only=True)
class AttentionKernel:
    """The costs of an attention kernel in which each tile of 128 queries walks blocks of 128 keys."""

    efficiency: float = parameter(
        "", "The share of the tensor cores' peak in its multiplies", 0.98, low=0.01, high=1
    )
    softmax_cycles: float = parameter("cycles", "The softmax of one block, alone", 1750.0, better="lower")
    tile_cycles: float = parameter(
        "cycles", "Starting a tile of a head of 128 values, and writing it out", 5000.0, better="lower"
    )


PLAIN_TILE = Tile(128, 256, 64)
HALF_TILE = Tile(128, 128, 64)

_FEW_ROWS = 11
"""On up to this many rows of tiles, one more row costs CTA pairs all that they gain over lone CTAs."""

# Sides in small steps let a GEMM of a few waves fill its last one. The largest tiles spend the least energy.
_HOPPER_WIDTHS = {
    128: (256, 240, 224, 192, 160, 144, 128, 80),
    256: (192, 160),
    192: (256, 96),
    176: (256,),
    160: (256,),
    144: (256,),
    64: (128,),
}

_HOPPER_TILES = tuple(Tile(m, n, 64) for m, widths in _HOPPER_WIDTHS.items() for n in widths)

_FITTED_HEIGHTS = range(64, 193, 8)
"""With its operands swapped, a tile is as high as a `wgmma` is wide. Registers hold up to 192 x 256."""


def block_tiles(itemsize: float) -> tuple[Tile, Tile]:
    """Returns the 128x256 and 128x128 tiles, which hold whole heads and whole blocks of scales.

    Their step along K is 128 bytes, so it depends on `itemsize`.
    """
    depth = int(128 / itemsize)
    return PLAIN_TILE._replace(k=depth), HALF_TILE._replace(k=depth)


def shipped_tiles(architecture: Architecture, kernel: KernelKind, itemsize: float = 2) -> tuple[Tile, ...]:
    """Returns the tile shapes that are worth trying for a kernel on any number of rows."""
    if kernel != "tuned":
        return block_tiles(itemsize)[:1]
    return _HOPPER_TILES if (architecture, itemsize) == ("hopper", 2) else block_tiles(itemsize)


@cache
def fitted_tiles(architecture: Architecture, kernel: KernelKind, itemsize: float) -> tuple[Tile, ...]:
    """Returns the block tiles in all the heights that a kernel can give them, or none if it has only one."""
    if (architecture, kernel, itemsize) != ("hopper", "tuned", 2):
        return ()
    return tuple(tile._replace(m=height) for tile in block_tiles(itemsize) for height in _FITTED_HEIGHTS)


def built_tiles(architecture: Architecture, kernel: KernelKind, itemsize: float) -> tuple[Tile, ...]:
    """Returns all tile shapes that the runtime builds for a kernel. The models accept any shape."""
    return shipped_tiles(architecture, kernel, itemsize) + fitted_tiles(architecture, kernel, itemsize)


def cluster_size(architecture: Architecture, kernel: KernelKind) -> int:
    """Returns the CTAs in a cluster. They take neighbouring tiles, and load the operand they share once.

    Hopper's multicast that operand. Blackwell's form a CTA pair, in which each holds half of the weights.
    """
    return 2 if architecture in ("hopper", "blackwell") and kernel == "tuned" else 1


def suits_cta_pairs(tile_rows: int, band: int, release: Release) -> bool:
    """Whether Blackwell's GEMM runs in CTA pairs, on a launch with this many rows of tiles.

    One MMA computes both tiles of a pair, so they must lie in one column. If they don't, the pair computes
    them in turn, as if their band had one more row.
    """
    only_last_band_is_odd = band % 2 == 0 or band >= tile_rows
    return release == "band" and only_last_band_is_odd and (tile_rows % 2 == 0 or tile_rows > _FEW_ROWS)


def runs_alone(tile: Tile, waves: float) -> bool:
    """Whether a GEMM with this tile and this many waves is launched without clusters.

    A small tile is limited by the bytes that its own SM takes in, which a partner can only delay. And within
    one wave, neighbouring CTAs are so well in step that L2 serves their common loads once anyway.
    Tiles of a fitted height are 2 to 3% faster in clusters even so.
    """
    return _is_small(tile) and tile.m % 64 == 0 and waves <= 1


def is_ping_pong(tile: Tile) -> bool:
    """Whether Hopper's two math warpgroups compute alternate tiles, which hides each epilogue.

    Ping-pong needs a whole tile's accumulator in one warpgroup's registers, so both warpgroups share a larger
    tile. They also share a small tile that can be halved: its loads go on during the epilogue anyway, and two
    warpgroups write it out sooner.
    """
    return tile.m % 64 == 0 and tile.m * tile.n <= 128 * 192 and not (_is_small(tile) and tile.m % 128 == 0)


def swaps_operands(tile: Tile, takes_turns: bool) -> bool:
    """Whether Hopper multiplies the weights by the rows, as two warpgroups can't halve the tile's height."""
    return not takes_turns and tile.m % 128 != 0


def holds_gate(tile: Tile, takes_turns: bool) -> bool:
    """Whether a gated layer can run in this tile. With swapped operands, it must be 256 columns wide."""
    return not swaps_operands(tile, takes_turns) or tile.n == PLAIN_TILE.n


def _is_small(tile: Tile) -> bool:
    """Whether an SM of Hopper takes longer to load this tile's operands than to multiply them."""
    return tile.m * tile.n < 64 * (tile.m + tile.n)
