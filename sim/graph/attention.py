"""Rotary position embedding (RoPE) and causal attention. Their tensors are sharded by heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctaflow.sim.arrays import Floats, Ints, Quantity, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.decoder_spec import GroupedHeads, Rope
from ctaflow.sim.graph.elementwise import rms_normed
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.tensors import Tensor, Weight

_SCORES_AT_A_TIME = 2**24
"""The most scores that the reference holds at once, which bounds its memory."""


@dataclass(frozen=True, kw_only=True)
class Rotary(Node):
    """Splits a projection into keys, values and queries, and applies any head norm and RoPE."""

    heads: GroupedHeads
    epsilon: float

    @property
    def weights(self) -> tuple[Weight, ...]:
        size, names = self.heads.head_dim, ("k_norm", "q_norm") if self.heads.head_norm else ()
        return tuple(
            Weight(f"{self.name}.{name}.weight", "scale", (size,), (Span(0, size),)) for name in names
        )

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return self.at_positions(inputs[0], fetch, np.arange(*rows))

    def at_positions(self, x: Floats, fetch: Fetch, rows: Ints) -> Sequence[Floats]:
        """Returns the keys, values and queries of rows whose positions in the prompt are `rows`."""
        width = self.outputs[0].width
        key_scale, query_scale = [fetch(weight) for weight in self.weights] or (None, None)
        keys, queries = (
            self._normed_with_rope(x[:, :width], key_scale, rows),
            self._normed_with_rope(x[:, 2 * width :], query_scale, rows),
        )
        return [keys, x[:, width : 2 * width], queries]

    def _normed_with_rope(self, flat: Floats, scale: Floats | None, rows: Ints) -> Floats:
        x = flat.reshape(len(flat), -1, self.heads.head_dim)
        if scale is not None:
            x = rms_normed(x, self.epsilon) * scale
        return (with_rope(x, self.heads.rope, rows) if self.heads.rope else x).reshape(flat.shape)


def with_rope(x: Floats, rope: Rope, rows: Ints) -> Floats:
    """Applies RoPE to `x`, whose axes are rows, heads and a head's values. `rows` are the positions."""
    half = len(rope.frequencies)
    angles = np.asarray(rows[:, None, None] * np.array(rope.frequencies), like=x)
    cos, sin = (rope.magnitude * curve(angles).astype(x.dtype) for curve in (np.cos, np.sin))
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


@dataclass(frozen=True, kw_only=True)
class Attention(Node):
    """Causal attention. Its inputs are queries, keys and values, and a query sees no later key."""

    scale: float
    window: int | None = None
    """How many tokens a query sees, itself included."""
    chunked: bool = False
    """Whether windows are fixed chunks of the prompt, and don't slide."""

    def looks_back(self, tensor: Tensor) -> bool:
        return tensor is not self.inputs[0]

    @property
    def head_dim(self) -> int:
        return self.inputs[0].parts[0].width

    @property
    def value_dim(self) -> int:
        return self.outputs[0].parts[0].width

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.inputs[1].width // self.head_dim

    def first_key(self, row: Quantity) -> Quantity:
        """Returns the position of the first key that the query at position `row` sees."""
        if self.window is None:
            return 0 * row
        return row // self.window * self.window if self.chunked else larger(row - self.window + 1, 0)

    def scores(self, rows: Span) -> Quantity:
        """Returns the number of pairs of a query and a key at these positions, in one head."""

        def up_to(row: Quantity) -> Quantity:
            if self.window and self.chunked:
                return row // self.window * _triangle(self.window) + _triangle(row % self.window)
            unbounded = smaller(row, self.window) if self.window else row
            return _triangle(unbounded) + (row - unbounded) * (self.window or 0)

        return up_to(rows.stop) - up_to(rows.start)

    def flop(self, rows: Span) -> Quantity:
        return 2 * self.scores(rows) * self.heads * (self.head_dim + self.value_dim)

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return [self.at_positions(inputs, np.arange(*rows))]

    def at_positions(self, inputs: Sequence[Floats], rows: Ints) -> Floats:
        """Returns the result for queries at the rising positions `rows`. Keys and values start at 0."""
        queries, keys, values = (
            x.reshape(len(x), count, -1).transpose(1, 0, 2)
            for x, count in zip(inputs, (self.heads, self.kv_heads, self.kv_heads), strict=True)
        )
        results, step = [], max(_SCORES_AT_A_TIME // keys.shape[1], 1)
        for top in range(0, len(rows), step):
            row = rows[top : top + step, None]
            seen = slice(int(row[-1, 0]) + 1)
            first, key, last = (
                np.asarray(each, like=queries) for each in (self.first_key(row), np.arange(seen.stop), row)
            )
            mask = (first <= key) & (key <= last)
            heads = []
            for head, own in enumerate(queries[:, top : top + step]):
                shared = head * self.kv_heads // self.heads
                scores = np.where(mask, own @ keys[shared, seen].T * self.scale, -np.inf)
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                heads.append(weights @ values[shared, seen] / weights.sum(axis=1, keepdims=True))
            results.append(np.concatenate(heads, axis=1))
        return np.concatenate(results)


def _triangle(count: Quantity) -> Quantity:
    return count * (count + 1) // 2
