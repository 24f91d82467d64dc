"""Latent attention, as in DeepSeek-V3. All heads' keys and values are expanded from one cached vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention, with_rope
from ctaflow.sim.graph.decoder_spec import LatentHeads
from ctaflow.sim.graph.elementwise import rms_normed
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.precision import LinearType
from ctaflow.sim.graph.quantise import fetch_widened, requantised, with_scales
from ctaflow.sim.graph.tensors import Axis, Weight


@dataclass(frozen=True, kw_only=True)
class Latents(Node):
    """Splits a projection into the KV latent, the RoPE part of the key, and any query latent.

    It norms the latents and applies RoPE to the key.
    """

    shape: LatentHeads
    epsilon: float

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        sizes = {"kv_a_layernorm": self.shape.kv_rank, "q_a_layernorm": self.shape.query_rank}
        return tuple(
            Weight(f"{self.name}.{name}.weight", "scale", (size,), (Span(0, size),))
            for name, size in sizes.items()
            if size
        )

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        cached, *others = self.inputs[0].split(inputs[0])
        latent, key = np.split(cached, [self.shape.kv_rank], axis=1)
        pairs = zip(self.weights, (latent, *others), strict=False)
        latent, *queries = (rms_normed(x, self.epsilon) * fetch(weight) for weight, x in pairs)
        key = with_rope(key[:, None], self.shape.rope, np.arange(*rows))[:, 0]
        return [*(requantised(each, self.outputs[0].dtype) for each in (latent, key)), *queries]


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Applies RoPE to the queries, expands the cached latents into keys and values, and attends.

    The expansion isn't kept, so each chunk expands the rows of all earlier chunks again.
    """

    shape: LatentHeads
    expansion_type: LinearType

    @property
    def operand_bytes(self) -> float:
        return min(self.dtype.itemsize, self.expansion_type.operand.itemsize)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.inputs[0].axis,)

    @property
    def kv_heads(self) -> int:
        return self.heads

    @cached_property
    def expansion(self) -> Weight:
        queries, rank = self.inputs[0], self.shape.kv_rank
        head = queries.parts[0]._replace(width=self.shape.plain_dim + self.shape.value_dim)
        spans = head.columns(queries.cut or queries.axis.whole), Span(0, rank)
        shape = self.shape.heads * head.width, rank
        return Weight(f"{self.name}.kv_b_proj.weight", "matrix", shape, spans, self.expansion_type.stored)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return with_scales([self.expansion])

    def flop(self, rows: Span) -> Quantity:
        return super().flop(rows) + 2 * rows.size * self.expansion.size

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return super().compute(self.expanded(inputs, fetch, rows), fetch, rows)

    def expanded(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> list[Floats]:
        """Returns every head's queries, keys and values."""
        flat_queries, latent, shared_key = inputs
        expanded = requantised(latent, self.expansion_type.operand) @ fetch_widened(self.expansion, fetch).T
        (queries, rope_part), (keys, values) = (
            np.split(x.reshape(len(x), self.heads, -1), [self.shape.plain_dim], axis=2)
            for x in (flat_queries, expanded)
        )
        queries = np.dstack([queries, with_rope(rope_part, self.shape.rope, np.arange(*rows))])
        keys = np.dstack([keys, np.repeat(shared_key[:, None], self.heads, axis=1)])
        return [queries, keys, values]
