"""A Layout: the few independent choices by which engines describe a deployment."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.case import ExpertSplit, Handoff, Split
from ctaflow.sim.geometry import ALL_ROWS, Share
from ctaflow.sim.hardware.kernels import KernelKind, Release, Tile
from ctaflow.sim.ops.attention import BLOCK

RING_SPLITS = ("interleaved", "contiguous")
"""The values of `split` that deal out whole layers. The others cut a layer into stages."""
_LONGEST_SIZED = 16_384
"""A Plan's tiles, bands and SMs hardly change any more as its launches grow past half of these rows."""


class OwnKernels(NamedTuple):
    """The settings of our kernels."""

    kind: KernelKind
    tile: Tile
    first_tile: Tile
    """The tile of the first linear layer in each pair."""
    band: int
    release: Release = "band"
    feeds_links: bool = False
    """Whether tiles start their readers on other devices, which is CTA-pipelining."""


class RowShare(NamedTuple):
    """The rows that a group computes, and the rows whose keys and values those attend to."""

    own: Share = ALL_ROWS
    history: Share = ALL_ROWS


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The first `groups * size` of the devices form equal groups. Any others only hold input or output."""

    devices: int
    groups: int = 1
    size: int = 1
    within: Literal["tensor", "stages"] = "tensor"
    """How a group shares a layer: by tensor parallelism (TP), or with a stage of the layer on each device."""
    between: Literal["layers", "rows", "requests", "width"] = "rows"
    """What the groups divide: a model's layers, a request's rows, whole requests, or an MLP's inner width."""
    split: Split = "interleaved"
    rows: tuple[RowShare, ...] = (RowShare(),)
    """The share of each group that has any rows, if the groups divide rows or requests."""
    sums: Literal["blocking", "overlapped", "async", "tiles"] = "blocking"
    """How TP sums: between kernels, beside another chunk's kernels, by copies, or tile by tile."""
    experts: ExpertSplit = "width"
    exchanges_tokens: bool = False
    """Whether tokens travel to experts that are sharded over all devices. If not, each group has them all."""
    chunk_rows: int | None = None
    """The number of rows in one launch, or None for all rows."""
    handoff: Handoff = "copy"
    """How the result of a whole launch gets to the next device."""
    kernels: OwnKernels | None = None
    """The settings of our kernels, or None for the vendor's libraries."""
    has_equal_heads: bool = True
    """Whether all ranks of a TP group have equally many of attention's heads, and of its KV heads."""

    @property
    def is_ring(self) -> bool:
        """Whether several groups take a decoder's layers in turn."""
        return self.between == "layers" and self.groups > 1

    @property
    def is_contiguous(self) -> bool:
        """Whether a ring gives each group one run of layers, so that a step visits each group once."""
        return self.is_ring and self.split == "contiguous"

    @property
    def is_interleaved(self) -> bool:
        """Whether a ring deals out its layers one by one, so that a step visits each group many times."""
        return self.is_ring and self.split != "contiguous"

    @property
    def stages(self) -> int:
        """The number of stages in a ring, each of which can work on a band of its own."""
        return self.groups * (self.size if self.within == "stages" else 1)

    @property
    def pipelines_tiles(self) -> bool:
        return self.kernels is not None and self.kernels.feeds_links

    @property
    def has_fitted_tiles(self) -> bool:
        """Whether a tile's height is not attention's, and so suits only some sizes of a decoder's step."""
        own = self.kernels
        return own is not None and any(tile != tile.as_block for tile in (own.tile, own.first_tile))

    @property
    def has_bands(self) -> bool:
        """Whether a decoder's chunks are its bands, as they are where tiles pass from layer to layer."""
        return self.pipelines_tiles and self.between == "layers"

    @property
    def is_deployed(self) -> bool:
        """Whether a serving engine offers this layout for a decoder.

        No engine interleaves layers, cuts a layer into stages, shards heads unequally or has our kernels.
        """
        has_stages = self.within == "stages" and self.size > 1
        return self.kernels is None and self.has_equal_heads and not (has_stages or self.is_interleaved)

    def __str__(self) -> str:
        """Returns the degrees of parallelism as engineers write them, such as "TP4 × PP2" or "DP8 + EP8"."""
        within = "TP" if self.within == "tensor" else "PP"
        between = {"layers": "PP", "rows": "CP", "requests": "DP", "width": "TP"}[self.between]
        degrees = dict.fromkeys(("TP", "PP", "CP", "DP"), 1)
        degrees[within] *= self.size
        degrees[between] *= self.groups
        name = " × ".join(f"{kind}{degree}" for kind, degree in degrees.items() if degree > 1)
        sharers = self.groups * self.size if self.exchanges_tokens else self.size
        if self.experts == "expert" and sharers > 1:
            name += f" + EP{sharers}"
        if self.between == "layers" and self.within == "stages" and self.size > 1:
            return f"{name} by stages"
        if self.is_interleaved:
            return f"{name} interleaved"
        return name or "one device"

    @property
    def is_sized_by_step(self) -> bool:
        """Whether our kernels' tiles, bands or SMs suit only launches of about the rows of their Plan."""
        return self.sums == "tiles" or (self.kernels is not None and self.is_contiguous)

    def sizes_by_plan(self, sizes: Iterable[int]) -> list[list[int]]:
        """Groups rising sizes of step so that one Plan, made for a group's last size, suits all of the group.

        The layout is that of the last size of all. Only a Plan for steps of one launch may split K, so those
        are kept apart. If the layout `is_sized_by_step`, each doubling of a launch's rows starts a group too.
        """
        launch_rows = (self.kernels and self.chunk_rows) or 0

        def kind(rows: int) -> tuple[bool, int]:
            doublings = (min(max(rows, BLOCK), launch_rows, _LONGEST_SIZED) - 1).bit_length()
            return rows > launch_rows, doublings * self.is_sized_by_step

        return [list(group) for _, group in groupby(sizes, kind)]

    def homes(self, layers: int) -> list[tuple[int, int]]:
        """Returns each layer's lap of the ring and its group. Without a ring, each layer is a lap."""
        groups = self.groups if self.between == "layers" else 1
        if self.split != "contiguous":
            return [divmod(index, groups) for index in range(layers)]
        # The first groups get the layers that are left over, as the last one also has the logits.
        return [(0, group) for group in range(groups) for _ in range(ceil_div(layers - group, groups))]
