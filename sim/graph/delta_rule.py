"""Linear attention by the gated delta rule, as in Qwen3-Next and Qwen3.5 (arXiv 2412.06464).

Each head keeps a matrix that maps keys to values, in place of a KV cache. Every token lets the matrix decay,
corrects it towards the token's own key and value, and reads it with its query. So a launch needs no earlier
rows, but only the state that the launch before it left behind.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import MultiHead
from ctaflow.sim.graph.elementwise import rms_normed, sigmoid, silu
from ctaflow.sim.graph.node import Fetch, Node, Recurrent
from ctaflow.sim.graph.tensors import BF16, FP32, Weight

_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Recurrent):
    """A causal convolution of each column of the queries, keys and values, followed by SiLU.

    Its state is the last `taps - 1` rows of its input.
    """

    taps: int

    @property
    def weights(self) -> tuple[Weight, ...]:
        y = self.outputs[0]
        return tuple(
            Weight(f"{self.name}.{name}", "scale", (width, self.taps), (columns, Span(0, self.taps)))
            for name, (_, width, columns) in zip("qkv", y.projections, strict=True)
        )

    @property
    def unread_columns(self) -> int:
        return self.inputs[0].width - self.outputs[0].width

    @property
    def state_bytes(self) -> int:
        return int((self.taps - 1) * self.outputs[0].width * BF16.itemsize)

    def advance(self, inputs: Sequence[Floats], fetch: Fetch, state: Floats | None) -> tuple[Floats, Floats]:
        x, weights = inputs[0][:, : self.outputs[0].width], np.vstack([fetch(each) for each in self.weights])
        seen = np.vstack([np.zeros((self.taps - 1, x.shape[1]), x.dtype) if state is None else state, x])
        windows = np.lib.stride_tricks.sliding_window_view(seen, self.taps, axis=0)
        return silu((windows * weights).sum(axis=2)), seen[len(x) :]


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Recurrent, MultiHead):
    """The recurrence itself. It reads the convolved queries, keys and values, and the projection's rates.

    Its state has a row for each value of a key, and a column for each column of the output. It is FP32.
    """

    @property
    def weights(self) -> tuple[Weight, ...]:
        _, heads, own = self.inputs[1].projections[-1]
        return tuple(Weight(f"{self.name}.{name}", "bias", (heads,), (own,)) for name in ("A_log", "dt_bias"))

    @property
    def state_bytes(self) -> int:
        return int(self.head_dim * self.outputs[0].width * FP32.itemsize)

    def flop(self, rows: Span) -> Quantity:
        """Each token multiplies the state by its key and by its query, and adds an outer product to it."""
        return 6 * rows.size * self.head_dim * self.outputs[0].width

    def advance(self, inputs: Sequence[Floats], fetch: Fetch, state: Floats | None) -> tuple[Floats, Floats]:
        *flat, values = self.inputs[0].split(inputs[0])
        queries, keys = map(self._unit_heads, flat)
        values = values.reshape(len(values), self.heads, -1)
        *_, b, a = self.inputs[1].split(inputs[1])
        log_rate, bias = map(fetch, self.weights)
        decays, strengths = np.exp(-np.exp(log_rate) * np.logaddexp(0, a + bias)), sigmoid(b)

        shape = self.head_dim, self.heads, self.value_dim
        memory, results = np.zeros(shape, values.dtype) if state is None else state.reshape(shape), []
        for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
            memory = memory * decay[:, None]
            error = value - np.einsum("khv,hk->hv", memory, key)
            memory = memory + key.T[:, :, None] * (strength[:, None] * error)
            results.append(np.einsum("khv,hk->hv", memory, query).ravel())
        return np.array(results) / self.head_dim**0.5, memory.reshape(self.head_dim, -1)

    def _unit_heads(self, flat: Floats) -> Floats:
        """Scales each head of queries or keys to length 1, and repeats it for each head that shares it."""
        x = flat.reshape(len(flat), -1, self.head_dim)
        x = x / np.sqrt((x * x).sum(axis=2, keepdims=True) + _LENGTH_EPSILON)
        return np.repeat(x, self.heads // x.shape[1], axis=1)


@dataclass(frozen=True, kw_only=True)
class GatedNorm(Node):
    """An RMS norm of each head of the delta rule's output, times SiLU of the projection's gate."""

    epsilon: float

    @property
    def weights(self) -> tuple[Weight, ...]:
        size = self.outputs[0].parts[0].width
        return (Weight(f"{self.name}.weight", "scale", (size,), (Span(0, size),)),)

    @property
    def unread_columns(self) -> int:
        return self.inputs[1].width - self.outputs[0].width

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        (x, projected), scale = inputs, fetch(self.weights[0])
        *_, gate, _, _ = self.inputs[1].split(projected)
        normed = rms_normed(x.reshape(len(x), -1, len(scale)), self.epsilon) * scale
        return [normed.reshape(x.shape) * silu(gate)]
