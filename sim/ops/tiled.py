"""Kernels that follow the protocol: their CTAs take tiles from a work queue, and signal each once stored."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ctaflow.sim.arrays import Floats, Ints, Quantity, ceil_div, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Node
from ctaflow.sim.hardware.kernels import Architecture, GemmKernel, KernelKind, Release, Tile
from ctaflow.sim.hardware.protocol import Handover
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.operation import Operation, Site
from ctaflow.sim.ops.regions import Region


class Tiling(NamedTuple):
    """What a strategy decides for the kernels that it pipelines."""

    architecture: Architecture
    kernel: KernelKind
    tile: Tile
    band: int
    release: Release
    k_ranges: bool
    """Whether a GEMM may start a tile on the first columns of its input."""
    rows: int
    """In one launch, at the most."""
    fuses_layers: bool = False
    """Whether attention is our own kernel's, and GEMMs' epilogues take rotations, residuals and norms."""
    may_halve: bool = False
    """Whether a GEMM takes tiles of half the width where those still fit in one wave."""
    feeds_links: bool = True
    """Whether tiles start their readers on other devices. If not, those wait for the whole launch."""


@dataclass(frozen=True, kw_only=True)
class Tiled(Operation):
    """Tile ids count along rows, from the first row of its share: `row * grid_columns + column`.

    A tile is stored whole to every target whose share it touches. A *box* is a row of four integers: the
    first row, the row past the last, the first column and the column past the last.
    """

    kernel: KernelKind
    sms: int
    """The SMs that it holds. Operations that share a device at one time have a stream and some SMs each."""
    band: int
    """Tile rows that are walked together, column by column."""
    release: Release
    """Whether its own tiles become ready a row or a band at a time."""
    starts_by_ranges: bool = False
    """Whether it takes its tiles in their planned order, ready or not, and watches flags for their input."""

    feeds_links: bool = True
    """Whether its tiles start their readers on other devices, or only those on its own."""

    reads_whole_rows: ClassVar[bool] = True
    """Whether `reads` is left as it is here, so that a row of tiles becomes ready all at once."""

    @classmethod
    def fusable(cls, nodes: tuple[Node, ...], tiling: Tiling | None) -> int:
        return super().fusable(nodes, tiling) if tiling else 0

    @classmethod
    def configured(cls, tiling: Tiling, sms: int, shares_device: bool, **fields: Any) -> Self:
        """With the fields of `Operation`, and what it takes from the strategy's choices."""
        fields |= {name: getattr(tiling, name) for name in ("kernel", "band", "release", "feeds_links")}
        return cls(sms=sms, **fields)

    @property
    @abstractmethod
    def tile_shape(self) -> tuple[int, int]:
        """Rows and columns of the output that one CTA writes."""

    @abstractmethod
    def tile_work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        """A mean tile of a launch, on one SM. `contention` is the GPU's busy SMs over its own."""

    def tile_shares(self, site: Site, rows: Span) -> Floats:
        """For each row of tiles in a launch, the work of one tile over the mean."""
        return np.ones(self.grid_rows(rows))

    @property
    def watched(self) -> tuple[Region, ...]:
        """The sources whose tiles it waits for. Any other must be upstream of these."""
        return self.sources[:1]

    def reads(self, boxes: Ints) -> Ints:
        """For each watched source, the box that each tile reads, given the one that it writes."""
        return np.column_stack([boxes[:, :2], np.full((len(boxes), 2), self.sources[0].columns)])[None]

    def rows_ahead(self, tokens: int) -> int:
        """How far past its own rows a tile may read."""
        if self.reads_whole_rows:
            return 0
        boxes = self.boxes(tokens)
        return int(np.max(self.reads(boxes)[..., 1] - boxes[:, 1], initial=0))

    @cached_property
    def columns(self) -> Span:
        """Of its output."""
        return self.targets[0].columns

    def column_offset(self, tensor: str) -> int:
        """From a column of one of its results to that of its output, in which they lie side by side."""
        return 0

    @cached_property
    def grid_columns(self) -> int:
        return int(ceil_div(self.columns.size, self.tile_shape[1]))

    def grid_rows(self, rows: Span) -> Quantity:
        return ceil_div(rows.size, self.tile_shape[0])

    def tile_count(self, tokens: Quantity) -> Quantity:
        return self.grid_rows(self.share.rows(tokens)) * self.grid_columns

    def boxes(self, tokens: int) -> Ints:
        """What each tile writes."""
        (height, width), rows = self.tile_shape, self.share.rows(tokens)
        row, column = np.divmod(np.arange(self.tile_count(tokens)), self.grid_columns)
        top, left = rows.start + row * height, self.columns.start + column * width
        bottom, right = np.minimum(top + height, rows.stop), np.minimum(left + width, self.columns.stop)
        return np.stack([top, bottom, left, right], axis=1)

    def order(self, rows: int, band: int) -> Ints:
        """The ids of so many rows of tiles: band by band, and within a band column by column."""
        row, column = np.divmod(np.arange(rows * self.grid_columns), self.grid_columns)
        return np.lexsort((row, column, row // band)).astype(np.int64)

    def walked_band(self, fed: bool) -> int:
        """Tiles that producers release by rows, or one by one, are taken row by row, whatever the band."""
        return self.band if (self.release == "band" and self.reads_whole_rows) or not fed else 1

    def tile_bytes(self, rows: Span) -> Quantity:
        """The output of a mean tile."""
        return rows.size / larger(self.grid_rows(rows), 1) * self._result_row_bytes / self.grid_columns

    @cached_property
    def _result_row_bytes(self) -> int:
        return sum({target.buffer.tensor: target.row_bytes for target in self.targets}.values())

    def parameters(self, system: System) -> GemmKernel:
        return system.tuned if self.kernel == "tuned" else system.plain

    def epilogue_cycles(self, system: System) -> Quantity:
        """The part of a tile's cycles that follows its main loop."""
        return 0.0

    def hidden_epilogue_us(self, system: System) -> Quantity:
        """An epilogue that costs no throughput, but that the tile's signal still waits for."""
        return 0.0

    def store_buffer_bytes(self, system: System) -> Quantity:
        """Output that an SM can leave behind as it starts its next tile."""
        return self.parameters(system).store_buffer_kb * 1e3

    @abstractmethod
    def loading_us(self, system: System) -> Quantity:
        """About how long one tile keeps loads in flight."""

    def handover(
        self, system: System, consumer: "Tiled", latency_us: Quantity, busy: bool = False
    ) -> Handover:
        """`busy` says that its SM goes on to another tile, whose loads the fence must wait behind."""
        backlog_us = smaller(self.parameters(system).busy_fence_us, self.loading_us(system)) if busy else 0.0
        queues = not consumer.starts_by_ranges
        counts = queues or consumer.tile_shape[0] > self.tile_shape[0]
        costs = system.protocol.handover(latency_us, backlog_us, counts=counts, queues=queues)
        return costs._replace(store_us=costs.store_us + self.hidden_epilogue_us(system))
