"""A user's kernel as a stage of a pipeline."""

from dataclasses import dataclass

import numpy as np

from ctaflow.sim.arrays import Ints, Quantity
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.user import UserKernel, UserNode
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.operation import Site
from ctaflow.sim.ops.tiled import Tiled


@dataclass(frozen=True, kw_only=True)
class UserStage(Tiled):
    pattern = (UserNode, Quantise)
    required = (UserNode,)
    reads_whole_rows = False

    @property
    def user(self) -> UserKernel:
        return self.anchor(UserNode).kernel

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.user.tile_rows, self.user.tile_columns or self.columns.size

    def reads(self, boxes: Ints) -> Ints:
        read = np.asarray(self.user.reads(boxes.copy())) if self.user.reads else boxes
        if read.shape != boxes.shape or read.dtype.kind not in "iu":
            raise InputError(
                f"reads of kernel {self.user.name!r} must return one box of four integers for each tile, "
                f"shape {boxes.shape}, not {read.dtype} of shape {read.shape}"
            )
        return read.astype(np.int64)[None]

    def tile_work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        cycles = self.user.cta_us * site.system.power.top_clock_ghz * 1e3
        return Work(cycles=cycles, l2_bytes=2 * self.tile_bytes(rows))

    def loading_us(self, system: System) -> Quantity:
        return self.user.cta_us
