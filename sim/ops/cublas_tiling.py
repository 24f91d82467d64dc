"""The tiling that cuBLAS picks for a GEMM.

cuBLAS does not publish its rule. This one takes the cheapest tile of its menu by a rough count of cycles,
with weights inferred from the names of the kernels that cuBLAS 13 launched on an H100 and an H200. It depends
on no parameter that a fit would change, just as cuBLAS knows nothing of them.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.hardware.architectures import TENSOR_CORES, Architecture

K_STEP = 64
PAIR = 2
"""CTAs run in clusters of two, which share one operand. Those of `mma.sync` kernels run alone."""

_WIDE_CLUSTER_SHARE = 120 / 132
"""The share of a GPU's SMs that clusters of four or eight can use. A grid that fits in it gets them."""

# cuBLAS's estimate, in cycles of Hopper's tensor cores.
_RESULTS_A_CYCLE = 32
_SHORT_STEP_CYCLES, _SHORT_STEP_PENALTY = 160, 0.25
_RAGGED_ROWS_FACTOR = 1.09
_EPILOGUE_STEPS = 4.8
_CYCLES_A_LOADED_ROW = {PAIR: 1.34, 1: 0.9}
"""By the CTAs in a cluster. Beside the slower tensor cores of GPUs without clusters, loads weigh less."""
_CYCLES_A_PARTIAL_RESULT = 0.0072
_SPLIT_CYCLES = 1800
"""The second kernel, which sums a split K, costs this much however few its results are."""


class CublasTiling(NamedTuple):
    """The grid of one GEMM: tiles of `m` rows by `n` columns, in clusters of `cluster` CTAs."""

    m: Quantity
    n: Quantity
    splits: Quantity
    """The number of parts into which split-K cuts the sum."""
    tiles: Quantity
    """The number of tiles, counting each split of K, and the empty tiles that only complete a pair."""
    cluster: Quantity
    pairs_share_weights: Quantity
    """Whether a pair of CTAs shares its weights, and not its input.

    Pairs lie along the side that wastes fewer tiles. In a tie they share the larger operand.
    """


def pick_tiling(
    m: Quantity, n: Quantity, k: Quantity, architecture: Architecture, sms: Quantity, *, narrow: bool = False
) -> CublasTiling:
    """Returns cuBLAS's tiling. `sms` are those of the whole GPU, since it picks the same on a partition.

    Its kernels for `narrow` operands (FP8 and FP4) were not observed. Their times fit best with a short menu
    of tiles and no split-K.
    """
    instruction = TENSOR_CORES[architecture].instruction
    if any(isinstance(value, np.ndarray) for value in (m, n, k, sms)):
        return _pick(m, n, k, instruction, sms, narrow)
    return _pick_one(m, n, k, instruction, sms, narrow)


@lru_cache(maxsize=4096)
def _pick_one(m: int, n: int, k: int, instruction: str, sms: int, narrow: bool) -> CublasTiling:
    return CublasTiling(*map(int, _pick(m, n, k, instruction, sms, narrow)))


def _pick(
    m: Quantity, n: Quantity, k: Quantity, instruction: str, sms: Quantity, narrow: bool
) -> CublasTiling:
    menu, pair = _menu(instruction, narrow), 1 if instruction == "mma.sync" else PAIR
    # Single precision doubles the speed, and its error is far below the differences between tiles.
    sizes = (np.asarray(value, np.float32)[..., None] for value in (m, n, k, sms))
    costs = _costs(not narrow, pair, *sizes, *menu)
    best = costs.cycles.argmin(-1)
    tile_m, tile_n = menu[:, best].astype(np.int64)
    splits_by_tile = np.broadcast_to(costs.splits, costs.cycles.shape)
    splits = np.take_along_axis(splits_by_tile, best[..., None], -1)[..., 0]
    rows, columns = np.ceil(m / tile_m), np.ceil(n / tile_n)
    tiles = _paired(rows, columns, pair) * splits
    waste_over_other_side = rows % pair * columns - columns % pair * rows
    share_weights = np.where(waste_over_other_side == 0, tile_n > tile_m, waste_over_other_side < 0)
    cluster = np.where((tiles > sms * _WIDE_CLUSTER_SHARE) | (pair == 1), pair, np.where(m > tile_m, 8, 4))
    return CublasTiling(tile_m, tile_n, splits.astype(np.int64), tiles, cluster, share_weights)


def _paired(rows: Quantity, columns: Quantity, pair: int) -> Quantity:
    """Returns the number of tiles in a grid, once they are paired along whichever side wastes fewer."""
    return pair * np.minimum(np.ceil(rows / pair) * columns, np.ceil(columns / pair) * rows)


class _Costs(NamedTuple):
    cycles: Quantity
    splits: Quantity


def _costs(
    may_split: bool,
    pair: int,
    m: Quantity,
    n: Quantity,
    k: Quantity,
    sms: Quantity,
    tile_m: Quantity,
    tile_n: Quantity,
) -> _Costs:
    """Estimates the cycles with each tile of the menu.

    K is split as far as one wave allows, or not at all.
    """
    waves = _paired(np.ceil(m / tile_m), np.ceil(n / tile_n), pair) / sms
    tensor_cycles = tile_m * tile_n / _RESULTS_A_CYCLE
    step_cycles = np.where(tile_m % 64, tensor_cycles * _RAGGED_ROWS_FACTOR, tensor_cycles)
    step_cycles += _SHORT_STEP_PENALTY * np.maximum(_SHORT_STEP_CYCLES - tensor_cycles, 0)

    def cycles(splits: Quantity) -> Quantity:
        steps = np.ceil(k / (K_STEP * splits))
        loading = waves * (splits * steps * _CYCLES_A_LOADED_ROW[pair] * (tile_m + tile_n))
        return np.ceil(waves) * (steps * step_cycles + _EPILOGUE_STEPS * tensor_cycles) + loading

    whole_cycles = cycles(1)
    if not may_split or waves.min() > 1 / 2:
        return _Costs(whole_cycles, 1)
    splits = np.maximum(np.floor(1 / waves + 1e-4), 1)
    split_cycles = cycles(splits) + _SPLIT_CYCLES + splits * (m * n * _CYCLES_A_PARTIAL_RESULT)
    return _Costs(np.minimum(whole_cycles, split_cycles), np.where(split_cycles < whole_cycles, splits, 1))


@cache
def _menu(instruction: str, narrow: bool) -> NDArray[np.float32]:
    """Returns cuBLAS's tiles as a row of m and a row of n. One side is a multiple of an MMA's 64 rows."""
    if narrow:
        shapes = {(64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 128)}
        if instruction == "tcgen05":
            # This tile suits the fitted rows of the B200, but not those of the H200.
            shapes.add((128, 192))
    elif instruction == "mma.sync":
        # Not observed: the shapes in the names of cuBLAS's kernels for Ampere.
        shapes = {(64, 64), (64, 128), (128, 64), (128, 128), (64, 256), (256, 64), (128, 256), (256, 128)}
    elif instruction == "tcgen05":
        # Not observed: the shapes of one tcgen05 instruction.
        shapes = {(m, n) for n in (64, 128) for m in range(16, 257, 16)}
    else:
        shapes = {(m, n) for n in (128, 192, 256) for m in range(32, 273, 8) if m * n <= 320 * 128}
        shapes |= {(m, 64) for m in range(8, 153, 8)}
        shapes |= {(m, n) for m in (64, 128) for n in (48, 80, 96, 112, 144, 168, 176, 320)}
        shapes |= {(64, n) for n in (16, 24, 32, 40, 56, 72, 88)}
    return np.array(sorted(shapes), np.float32).T
