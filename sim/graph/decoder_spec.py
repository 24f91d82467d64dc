"""A decoder's architecture, as its config states it."""

from collections import Counter
from dataclasses import dataclass

from ctaflow.sim.graph.elementwise import ActivationKind
from ctaflow.sim.graph.tensors import Dtype


@dataclass(frozen=True, kw_only=True)
class Rope:
    """With its scaling worked in. Value i of a head turns with value i + len(frequencies)."""

    frequencies: tuple[float, ...]
    """Radians for each token. Fewer than half a head's values if the rest don't turn."""
    magnitude: float = 1.0
    """The factor on the sines and cosines, as under YaRN."""
    longest: int | None = None
    """Past this many tokens the model takes other frequencies, as under LongRoPE and dynamic NTK."""


@dataclass(frozen=True, kw_only=True)
class GroupedHeads:
    """Causal attention in which `heads / kv_heads` heads of queries share their keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float
    """Of the scores, ahead of the softmax."""
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: bool = False
    """Whether each head of the queries and the keys gets an RMS norm ahead of its rotation."""
    window: int | None = None
    """How many tokens a query sees, itself included."""
    chunked: bool = False
    """Whether windows are fixed chunks of the prompt, as in Llama 4, and don't slide."""


@dataclass(frozen=True, kw_only=True)
class LatentHeads:
    """Causal attention whose keys and values are expanded from one cached vector, as in DeepSeek-V3."""

    heads: int
    query_rank: int | None
    """None if the queries come straight from the input."""
    kv_rank: int
    plain_dim: int
    """Of a head's query and key: the values that don't turn."""
    rope_dim: int
    value_dim: int
    rope: Rope

    @property
    def scale(self) -> float:
        """Of the scores. What YaRN adds to it takes no time, and is left out."""
        return float((self.plain_dim + self.rope_dim) ** -0.5)


@dataclass(frozen=True, kw_only=True)
class DenseMlp:
    width: int
    activation: ActivationKind
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpertMlp:
    """A router sends each token to `top_k` of the experts."""

    experts: int
    top_k: int
    width: int
    activation: ActivationKind
    bias: bool = False
    shared_width: int = 0
    """Of the experts that every token passes through, together."""


@dataclass(frozen=True)
class DecoderLayer:
    attention: GroupedHeads | LatentHeads
    mlp: DenseMlp | ExpertMlp

    @property
    def kind(self) -> str:
        """Names what sets this layer apart from others of its model, as in "full attention and experts"."""
        attention = "latent attention"
        if isinstance(heads := self.attention, GroupedHeads):
            attention = "full attention"
            if heads.window:
                attention = f"{'chunked' if heads.chunked else 'sliding-window'} attention"
            attention += "" if heads.rope else " without RoPE"
        return f"{attention} and {'experts' if isinstance(self.mlp, ExpertMlp) else 'a dense MLP'}"


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """An embedding, pre-norm layers with RMS norms, a last norm and the logits."""

    family: str
    hidden: int
    vocabulary: int
    tied: bool
    """Whether the logits use the embedding's weights."""
    layers: tuple[DecoderLayer, ...]
    epsilon: float
    max_tokens: int | None = None
    """The longest prompt that the config allows, with its RoPE scaling. None if the config doesn't say."""
    post_norms: bool = False
    """Whether attention's and the MLP's outputs get a norm too, ahead of the residual, as in Gemma."""
    dtype: Dtype = "bf16"
    """Of the operands of the layers' linear maps."""
    only_experts_quantised: bool = False
    predicted_only: tuple[str, ...] = ()
    """Parts that take no time to speak of but that a run would have to compute, as "logit soft-capping"."""

    @property
    def commonest_layer(self) -> int:
        """The index of the first layer of the commonest kind. A tie goes to the kind that comes first."""
        return self.layers.index(Counter(self.layers).most_common(1)[0][0])
