"""The settings and arguments of `gemm.cuh`, on which every GEMM kernel of ours is built."""

from dataclasses import dataclass

import numpy as np

from ctaflow.runtime.cuda.build import Defines
from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, GpuInfo
from ctaflow.runtime.launchers.stages.kernel import Operands
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.operations import TiledGemm
from ctaflow.sim.ops.eviction import eviction

SHARED_BYTES = 227 * 1024
"""The most that one CTA can have on Hopper and on Blackwell."""
_BARRIER_BYTES = 2048
_SLAB_ROWS = 64
_STORERS = 2
_NEEDED_STEPS, _MOST_STEPS = 5, 8
_FEWEST_SLABS, _MOST_SLABS = 2, 8
"""For each storer."""
_PAIR_HEAD_STEPS = 3
"""A head start can't multicast, so a pair's only lasts until its set-up is over."""
_FIRST_WAVE = 174
"""More than any GPU's SMs, and it rounds the struct `Gemm` up to its alignment."""
_MAP = "128u1"
_TARGET = np.dtype(
    [("map", _MAP), ("last_map", _MAP), ("first_row", "i4"), ("past_row", "i4"), ("padding", "56u1")]
)


@dataclass(frozen=True)
class GemmLayout:
    """How a GEMM's tile divides shared memory."""

    op: TiledGemm
    cluster: int = 1
    teams: int = 1
    transposed: bool = False

    @property
    def slab_columns(self) -> int:
        return 64 if self.op.tile_shape[1] >= 64 else 32

    @property
    def last_columns(self) -> int:
        """The last slab across a tile is as narrow as a swizzle allows."""
        left = (self.op.tile_shape[1] - 1) % self.slab_columns + 1
        return next(width for width in (16, 32, 64) if width >= left)

    @property
    def steps(self) -> int:
        """The first five hide the latency of memory. Past those, room for a tile's slabs is worth more."""
        across = int(ceil_div(self.op.tile_shape[1], self.slab_columns))
        whole_tile = self.op.tile.m // _SLAB_ROWS * across * self.teams // _STORERS
        needed = min(self._steps_beside(_FEWEST_SLABS), _NEEDED_STEPS)
        return min(max(needed, self._steps_beside(max(whole_tile, _FEWEST_SLABS))), _MOST_STEPS)

    @property
    def slabs(self) -> int:
        room = SHARED_BYTES - _BARRIER_BYTES - self.steps * self._step_bytes
        return min(room // self._slab_pair_bytes, _MOST_SLABS)

    def _steps_beside(self, slabs: int) -> int:
        return (SHARED_BYTES - _BARRIER_BYTES - slabs * self._slab_pair_bytes) // self._step_bytes

    @property
    def _slab_pair_bytes(self) -> int:
        return _STORERS * _SLAB_ROWS * self.slab_columns * BF16_BYTES

    @property
    def _step_bytes(self) -> int:
        tile = self.op.tile
        return (tile.m + tile.n) * tile.k * BF16_BYTES

    def defines(self) -> Defines:
        op = self.op
        settings: dict[str, str | int] = {
            "TILE_M": op.tile.m,
            "TILE_N": op.tile.n,
            "CLUSTER": self.cluster,
            "CLUSTER_DIMS": f"__cluster_dims__({self.cluster})" if self.cluster > 1 else "",
            "TEAMS": self.teams,
            "TRANSPOSED": int(self.transposed),
            "STEPS": self.steps,
            "SLABS": self.slabs,
            "SLAB_COLUMNS": self.slab_columns,
            "LAST_COLUMNS": self.last_columns,
            "SHARED_BYTES": SHARED_BYTES,
            "FIRST_WAVE": _FIRST_WAVE,
            "TARGETS": len(op.targets),
            "BIAS": int(op.bias),
            "ACTIVATION": op.activation,
        }
        return tuple((f"GEMM_{name}", value) for name, value in settings.items())

    def arguments(self, driver: Driver, operands: Operands) -> list[Argument]:
        """The struct `Gemm`."""
        op, weights = self.op, operands.weights
        assert weights is not None
        gemm = np.zeros(1, _gemm_struct(len(op.targets)))
        gemm["source"] = driver.tensor_map(operands.sources[0], (op.tile.m // self.cluster, op.tile.k))
        gemm["weights"] = driver.tensor_map(weights.blocks, (op.tile.n // 2, op.tile.k))
        for index, (region, matrix) in enumerate(zip(op.targets, operands.targets, strict=True)):
            rows = region.share.rows(operands.tokens)
            widths = self.slab_columns, self.last_columns
            maps = (driver.tensor_map(matrix, (_SLAB_ROWS, width), width * BF16_BYTES) for width in widths)
            gemm["targets"][0, index] = (*maps, *(rows if rows.size else (0, 0)), 0)
        gemm["bias"] = weights.bias.address if weights.bias else 0
        gemm["columns"], gemm["grid_columns"] = op.columns.size, op.grid_columns
        gemm["k_steps"], gemm["block_rows"] = self._k_steps, weights.blocks.rows // self._k_steps
        gpu = driver.gpus()[weights.blocks.memory.gpu or 0]
        gemm["kept_steps"], gemm["last_readers"] = self._eviction(operands, gpu)
        if op.kernel == "tuned" and op.sms <= _FIRST_WAVE and operands.ready_tiles is not None:
            # A spare CTA mirrors its partner, which has the last tile.
            first_tiles = operands.ready_tiles.take(np.arange(_FIRST_WAVE), mode="clip")
            gemm["first_tiles"] = np.stack(np.divmod(first_tiles, op.grid_columns), axis=1)
            gemm["head_steps"] = self._head_steps
        return [gemm]

    def _eviction(self, operands: Operands, gpu: GpuInfo) -> tuple[int, int]:
        """The step from which weights are evicted first, and the output column from which the source is."""
        op, fed = self.op, operands.ready_tiles is None
        kept_bytes, drops_source = eviction(op, operands.tokens, fed, BF16_BYTES, gpu.l2_bytes / gpu.sms)
        kept_steps = min(kept_bytes / (op.n * op.tile.k * BF16_BYTES), self._k_steps)
        last_wave_columns = op.sms // op.walked_band(fed) if drops_source else 0
        return int(kept_steps), (op.grid_columns - last_wave_columns) * op.tile_shape[1]

    @property
    def _k_steps(self) -> int:
        return int(ceil_div(self.op.k, self.op.tile.k))

    @property
    def _head_steps(self) -> int:
        """The loader asks for the next tile in a step of its own, so one is left to it."""
        return min(self.steps, self._k_steps - 1, _PAIR_HEAD_STEPS if self.cluster > 1 else _MOST_STEPS)


def _gemm_struct(targets: int) -> np.dtype[np.void]:
    maps = [("source", _MAP), ("weights", _MAP), ("targets", _TARGET, (targets,))]
    sizes = "columns", "grid_columns", "k_steps", "block_rows", "kept_steps", "last_readers", "head_steps"
    first_tiles = ("first_tiles", "u1", (_FIRST_WAVE, 2))
    return np.dtype([*maps, ("bias", "u8"), *((name, "i4") for name in sizes), first_tiles])
