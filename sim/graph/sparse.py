"""Sparse attention with an indexer, as in DeepSeek-V3.2 and GLM-5.

A cheap indexer scores every earlier token for each query, and latent attention then sees only the `top_k`
best. All heads see the same tokens, so under TP every rank runs the whole indexer. Engines keep the indexer's
queries and keys in FP8. The sizes and costs here count that, but the reference doesn't round them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctaflow.sim.arrays import Floats, Quantity, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention, triangle, with_rope
from ctaflow.sim.graph.decoder_spec import Rope
from ctaflow.sim.graph.elementwise import Norm
from ctaflow.sim.graph.latent import LatentAttention
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.tensors import FP8, Tensor, Weight

_NORM_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class IndexKeys(Node):
    """Takes the indexer's key from the merged projection, and applies its layer norm and RoPE."""

    rope: Rope

    @property
    def _norm(self) -> Norm:
        key = self.outputs
        return Norm(name=self.name, inputs=key, outputs=key, kind="layer", epsilon=_NORM_EPSILON)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self._norm.weights

    @property
    def unread_columns(self) -> int:
        return self.inputs[0].width - self.outputs[0].width

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        *_, key, _ = self.inputs[0].split(inputs[0])
        (normed,) = self._norm.compute([key], fetch, rows)
        return [with_rope(normed[:, None], self.rope, np.arange(*rows))[:, 0]]


@dataclass(frozen=True, kw_only=True)
class KeyPicks(Node):
    """The positions of each query's best keys, padded with -1 where it has fewer than `top_k`.

    Its inputs are the indexer's queries, its cached keys, and the merged projection, whose last part weighs
    the indexer's heads. A key's score is the weighted sum, over those heads, of ReLU of the dot product.
    """

    rope: Rope

    mixes_tokens = True

    @property
    def top_k(self) -> int:
        return self.outputs[0].width

    @property
    def operand_bytes(self) -> float:
        return FP8.itemsize

    def looks_back(self, tensor: Tensor) -> bool:
        return tensor.cached

    def flop(self, rows: Span) -> Quantity:
        """A query with no more than `top_k` keys takes them all, and needs no scores."""
        start, stop = (triangle(larger(edge, self.top_k)) for edge in rows)
        return 2 * (stop - start) * self.inputs[0].width

    def cached_tokens_read(self, cached: int) -> Quantity:
        return cached * (cached >= self.top_k)

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        flat, keys, merged = inputs
        queries = with_rope(flat.reshape(len(flat), -1, keys.shape[1]), self.rope, np.arange(*rows))
        head_weights, picks = self.inputs[2].split(merged)[-1], np.full((len(flat), self.top_k), -1.0)
        for row, position in enumerate(range(*rows)):
            scores = head_weights[row] @ np.maximum(queries[row] @ keys[: position + 1].T, 0)
            best = np.argsort(-scores, kind="stable")[: self.top_k]
            picks[row, : len(best)] = best
        return [picks]


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    """Latent attention on only the keys at the positions that its last input names."""

    @property
    def top_k(self) -> int:
        return self.inputs[-1].width

    def scores(self, rows: Span) -> Quantity:
        """Each query sees as many keys as it would through a sliding window of `top_k`."""
        return Attention.scores(replace(self, window=self.top_k), rows)

    def cached_tokens_read(self, cached: int) -> Quantity:
        return smaller(cached, self.top_k - 1)

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        *dense, picks = inputs
        picked = np.zeros((len(picks), rows.stop + 1), bool)  # The padding of -1 marks the spare last column.
        np.put_along_axis(picked, picks.astype(int), values=True, axis=1)
        return [self.at_positions(self.expanded(dense, fetch, rows), np.arange(*rows), picked)]
