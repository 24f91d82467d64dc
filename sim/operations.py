"""The operations that a Plan is made of. Engines know these, and never a strategy's name."""

from dataclasses import dataclass
from typing import Literal

from ctaflow.sim.arrays import Quantity, ceil_div
from ctaflow.sim.geometry import Region, Span
from ctaflow.sim.graph.workload import GATED, Activation, UserKernel
from ctaflow.sim.hardware.kernels import KernelKind, Tile

Release = Literal["row", "band"]
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"]


@dataclass(frozen=True, kw_only=True)
class Operation:
    """Work that is launched on a stream, once or once for each chunk of rows."""

    name: str
    device: int
    sources: tuple[Region, ...]
    """What it reads. It works on the rows in the first source's share."""
    targets: tuple[Region, ...]
    """Where its result lands: the same values in each, on its own device or across a link."""
    stream: str = "main"
    """Launches on one stream of one device run in order."""
    for_io: bool = False
    """Whether its transfers are only there to honour the case's `io`."""

    @property
    def devices(self) -> tuple[int, ...]:
        """The devices on whose `stream` it runs."""
        return (self.device,)


@dataclass(frozen=True, kw_only=True)
class Tiled(Operation):
    """A kernel whose CTAs take their tiles from a work queue and signal them when they are stored.

    Tile ids count along rows: `row * grid_columns + column`. A tile is stored whole to every target whose
    share it touches. A tiled operation is never launched in chunks.
    """

    kernel: KernelKind
    sms: int
    """The SMs that it holds. Operations that share a device at one time have a stream and some SMs each."""
    band: int
    """Tile rows that are walked together, column by column."""
    release: Release
    """Whether its own tiles become ready a row or a band at a time."""
    starts_by_ranges: bool = False
    """Whether a tile of a GEMM starts on the first columns of its input, before its whole row exists."""

    @property
    def tile_shape(self) -> tuple[int, int]:
        """Rows and columns of the output that one CTA writes."""
        raise NotImplementedError

    @property
    def grid_columns(self) -> int:
        return int(ceil_div(self.targets[0].columns.size, self.tile_shape[1]))

    def grid_rows(self, tokens: Quantity) -> Quantity:
        return ceil_div(tokens, self.tile_shape[0])

    def walked_band(self, fed: bool) -> int:
        """Tiles that producers release row by row are taken row by row, whatever the band."""
        return self.band if self.release == "band" or not fed else 1


@dataclass(frozen=True, kw_only=True)
class Gemm(Operation):
    """The source times a slice of a layer's weights: the source's columns by `columns`."""

    layer: int
    """An index into `Workload.layers`."""
    columns: Span
    gated: bool

    @property
    def k(self) -> int:
        return self.sources[0].columns.size

    @property
    def n(self) -> int:
        return self.columns.size * (2 if self.gated else 1)


@dataclass(frozen=True, kw_only=True)
class CublasGemm(Gemm):
    """A bare product with one target. If gated, the target holds the gate's columns and then the up's."""


@dataclass(frozen=True, kw_only=True)
class TiledGemm(Gemm, Tiled):
    """One of our kernels, with bias and activation in its epilogue."""

    tile: Tile
    cluster: int
    bias: bool
    activation: Activation

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.tile.m, self.tile.n // (2 if self.gated else 1)


@dataclass(frozen=True, kw_only=True)
class UserStage(Tiled):
    """A user's kernel as a stage of a pipeline."""

    user: UserKernel

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.user.tile_rows, self.user.tile_columns or self.targets[0].columns.size


@dataclass(frozen=True, kw_only=True)
class Pointwise(Operation):
    """`activation(source + bias)`, plus the second source if there is one. It has one target.

    The bias is that of `layer` at the target's columns. The target may be the source.
    """

    layer: int
    bias: bool = False
    activation: Activation = "none"

    @property
    def gated(self) -> bool:
        return self.activation in GATED


@dataclass(frozen=True, kw_only=True)
class Norm(Operation):
    """The workload's norm of each whole row, with the parameters of one block. It has one target."""

    block: int


@dataclass(frozen=True, kw_only=True)
class Copy(Operation):
    """A copy engine's transfer to each target in turn, of the rows that its share has in the source's."""


@dataclass(frozen=True, kw_only=True)
class Collective(Operation):
    """An in-place collective over whole buffers of one width: NCCL's, or a kernel between partitions."""

    kind: CollectiveKind
    ranks: tuple[Region, ...]
    """Each rank's buffer. Rank 0 is the root, and rank i scatters or gathers share i of the rows."""

    @property
    def devices(self) -> tuple[int, ...]:
        return tuple(rank.device for rank in self.ranks)
