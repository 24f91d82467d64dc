"""Rotary position embedding (RoPE) and causal attention. Their tensors are sharded by heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim.arrays import Floats, Ints, Quantity, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.decoder_spec import GroupedHeads, Rope
from ctaflow.sim.graph.elementwise import rms_normed, sigmoid
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.quantise import requantised
from ctaflow.sim.graph.tensors import BF16, ElementType, Tensor, Weight

_SCORES_AT_A_TIME = 2**24
"""The most scores that the reference holds at once, which bounds its memory."""


@dataclass(frozen=True, kw_only=True)
class HeadSquares(Node):
    """The mean square of each row's keys and that of its queries, over all heads.

    Under TP each rank has only some heads, so this small result takes an all-reduce of its own.
    """

    @property
    def is_partial(self) -> bool:
        return self.inputs[0].cut is not None

    @property
    def unread_columns(self) -> int:
        return int(self.inputs[0].part_columns[1].size)

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        qkv = self.inputs[0]
        keys, _, queries = qkv.split(inputs[0])
        # Weighing by the share of the query heads also counts a KV head once where several ranks hold it.
        share = (qkv.cut or qkv.axis.whole).size / qkv.axis.size
        return [np.stack([(x * x).mean(axis=1) * share for x in (keys, queries)], axis=1)]


@dataclass(frozen=True, kw_only=True)
class Rotary(Node):
    """Splits a projection into keys, values and queries, and applies any norms and RoPE.

    It rounds all three to the type of the KV cache, with a scale of 1. Under a norm over all heads, its
    second input is the `HeadSquares`.
    """

    heads: GroupedHeads
    epsilon: float

    @property
    def is_plain(self) -> bool:
        """Whether it needs nothing but head norms and RoPE in BF16, which is what our kernels have."""
        heads = self.heads
        extras = heads.joint_norm, heads.value_norm, heads.keys_are_values, heads.output_gate
        return self.outputs[0].dtype == BF16 and not any(extras)

    @property
    def weights(self) -> tuple[Weight, ...]:
        size, normed = self.heads.head_dim, {"k_norm": self.outputs[0], "q_norm": self.outputs[2]}
        if self.heads.joint_norm:
            shapes = {name: (each.whole_width, each.columns) for name, each in normed.items()}
        else:
            shapes = dict.fromkeys(normed if self.heads.head_norm else (), (size, Span(0, size)))
        return tuple(
            Weight(f"{self.name}.{name}.weight", "scale", (width,), (own,))
            for name, (width, own) in shapes.items()
        )

    @property
    def unread_columns(self) -> int:
        return self.outputs[2].width * self.heads.output_gate

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return self.at_positions(inputs[0], fetch, np.arange(*rows), *inputs[1:])

    def at_positions(
        self, x: Floats, fetch: Fetch, rows: Ints, squares: Floats | None = None
    ) -> list[Floats]:
        """Returns the keys, values and queries of rows whose positions in the prompt are `rows`."""
        heads, parts = self.heads, self.inputs[0].split(x)
        parts = parts[:1] * heads.keys_are_values + parts
        keys, values, queries = (part.reshape(len(x), -1, heads.head_dim) for part in parts[:3])
        pair = [keys, queries]
        for index, weight in enumerate(self.weights):
            own, scale = pair[index], fetch(weight).reshape(-1, heads.head_dim)
            if squares is None:
                pair[index] = rms_normed(own, self.epsilon) * scale
            else:
                pair[index] = own / np.sqrt(squares[:, index, None, None] + self.epsilon) * scale
        keys, queries = (with_rope(each, heads.rope, rows) if heads.rope else each for each in pair)
        values = rms_normed(values, self.epsilon) if heads.value_norm else values
        return [
            requantised(each.reshape(len(x), -1), self.outputs[0].dtype) for each in (keys, values, queries)
        ]


@dataclass(frozen=True, kw_only=True)
class OutputGate(Node):
    """Multiplies attention's output by the sigmoid of the gate, which is the projection's last part."""

    @property
    def unread_columns(self) -> int:
        return self.inputs[1].width - self.outputs[0].width

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return [inputs[0] * sigmoid(self.inputs[1].split(inputs[1])[-1])]


def with_rope(x: Floats, rope: Rope, rows: Ints) -> Floats:
    """Applies RoPE to `x`, whose axes are rows, heads and a head's values. `rows` are the positions."""
    half = len(rope.frequencies)
    angles = np.asarray(rows[:, None, None] * np.array(rope.frequencies), like=x)
    cos, sin = (rope.magnitude * curve(angles).astype(x.dtype) for curve in (np.cos, np.sin))
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


@dataclass(frozen=True, kw_only=True)
class MultiHead(Node):
    """Some kind of attention, whose first input starts with the queries' heads."""

    mixes_tokens = True

    @property
    def head_dim(self) -> int:
        return self.inputs[0].parts[0].width

    @property
    def value_dim(self) -> int:
        return self.outputs[0].parts[0].width

    @property
    def heads(self) -> int:
        return self.outputs[0].width // self.value_dim


@dataclass(frozen=True, kw_only=True)
class Attention(MultiHead):
    """Causal attention. Its inputs are queries, keys and values, and a query sees no later key."""

    scale: float
    window: int | None = None
    """How many tokens a query sees, itself included."""
    chunked: bool = False
    """Whether windows are fixed chunks of the prompt, and don't slide."""

    def looks_back(self, tensor: Tensor) -> bool:
        return tensor.cached

    def cached_tokens_read(self, cached: int) -> Quantity:
        return cached - self.first_key(cached)

    @property
    def dtype(self) -> ElementType:
        """The type of attention's operands, which is that of the KV cache."""
        return self.inputs[1].dtype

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
                return row // self.window * triangle(self.window) + triangle(row % self.window)
            unbounded = smaller(row, self.window) if self.window else row
            return triangle(unbounded) + (row - unbounded) * (self.window or 0)

        return up_to(rows.stop) - up_to(rows.start)

    def flop(self, rows: Span) -> Quantity:
        return 2 * self.scores(rows) * self.heads * (self.head_dim + self.value_dim)

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        return [self.at_positions(inputs, np.arange(*rows))]

    def at_positions(
        self, inputs: Sequence[Floats], rows: Ints, picked: NDArray[np.bool_] | None = None
    ) -> Floats:
        """Returns the result for queries at the rising positions `rows`. Keys and values start at 0.

        `picked` is a further mask, with a row for each query and a column for each key.
        """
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
            if picked is not None:
                mask &= picked[top : top + step, seen]
            heads = []
            for head, own in enumerate(queries[:, top : top + step]):
                shared = head * self.kv_heads // self.heads
                scores = np.where(mask, own @ keys[shared, seen].T * self.scale, -np.inf)
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                heads.append(weights @ values[shared, seen] / weights.sum(axis=1, keepdims=True))
            results.append(np.concatenate(heads, axis=1))
        return np.concatenate(results)


def triangle(count: Quantity) -> Quantity:
    """Returns the pairs of a query and a key in a causal prompt of `count` tokens."""
    return count * (count + 1) // 2
