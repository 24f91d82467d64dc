"""Estimates how many rows a router gives the experts of one shard.

All shards wait for the busiest at the sum that follows, and that is another shard in each layer. So every
shard is costed as the busiest.
"""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ctaflow.sim.arrays import Quantity, ceil_div, larger, smaller
from ctaflow.sim.graph.experts import Experts

_TILE_HEIGHTS = (16, 128)
"""The smallest and largest tile. Kernels take the power of two that holds an expert's mean rows."""
_EXPONENT = 1.2
"""Under skewed routing, the likelihood that an expert gets x rows falls as x to this power."""
_CAPPING_ROUNDS = 4


class Routed(NamedTuple):
    rows: Quantity
    """The rows of all the shard's experts. A token counts once for each expert that it goes to."""
    active: Quantity
    """The number of the shard's experts that get any rows."""
    tile_m: Quantity
    tile_rows: Quantity
    """The number of rows of tiles. Each expert starts a new one."""


def routed(node: Experts, tokens: Quantity) -> Routed:
    experts, top_k, own = node.mlp.experts, node.mlp.top_k, node.own_experts.size
    if node.routing == "skewed":
        skewed = _skewed if isinstance(tokens, np.ndarray) else _cached_skewed
        return skewed(experts, top_k, own, tokens)
    each = tokens * top_k / experts
    active = larger(own * smaller(each, 1.0), 1.0)
    tile_m = _tile_height(each)
    return Routed(own * each, active, tile_m, active * ceil_div(each, tile_m))


def reach(node: Experts, tokens: Quantity) -> Quantity:
    """Returns the share of all tokens that go to at least one expert of the shard."""
    top_k = node.mlp.top_k
    return 1 - larger(1 - routed(node, tokens).rows / (tokens * top_k), 0.0) ** top_k


def _tile_height(mean_rows: Quantity) -> Quantity:
    return 2 ** np.ceil(np.log2(np.clip(mean_rows, *_TILE_HEIGHTS)))


def _skewed(experts: int, top_k: int, own: int, tokens: Quantity) -> Routed:
    most, power = np.asarray(tokens, float)[..., None], 1 - _EXPONENT
    rows = (1 + (np.arange(experts) + 0.5) / experts * (most**power - 1)) ** (1 / power)
    # No token goes to an expert twice, so what is cut off goes to the others.
    for _ in range(_CAPPING_ROUNDS):
        rows = np.minimum(rows * most * top_k / rows.sum(-1, keepdims=True), most)

    # Experts are dealt to shards at random. The busiest has the largest of so many draws, or the top expert.
    mean, shards = tokens * top_k / experts, experts / own
    deviations = NormalDist().inv_cdf((shards - 0.375) / (shards + 0.25))
    excess = np.maximum(deviations * rows.std(-1) * own**0.5, (rows.max(-1) - mean) * (1 - 1 / shards))
    excess = np.minimum(excess, tokens * min(own, top_k) - own * mean)
    tile_m = _tile_height(mean)
    tiles_each = np.where(rows < 1, rows, np.ceil(rows / np.asarray(tile_m)[..., None]))
    tile_rows = tiles_each.mean(-1) * own + excess / tile_m
    active = np.minimum(rows, 1).mean(-1) * own
    return Routed(own * mean + excess, np.maximum(active, 1), tile_m, np.maximum(tile_rows, 1))


_cached_skewed = lru_cache(maxsize=4096)(_skewed)
