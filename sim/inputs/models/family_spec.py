"""What the code of a family of models fixes, and its configs therefore don't say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ctaflow.sim.graph.elementwise import NormKind
from ctaflow.sim.inputs.models import rules
from ctaflow.sim.inputs.models.settings import ModelSettings, Switch


@dataclass(frozen=True, kw_only=True)
class Windows:
    """Which of a family's layers attend to a window of the prompt."""

    layers: rules.LayerRule = rules.always
    """The config's `layer_types` overrule this, if `follow_layer_types`."""
    switch: Switch = True
    """Whether the config's `sliding_window` is in use at all."""
    chunked: bool = False
    """Whether the windows are fixed chunks of the prompt, as in Llama 4, and don't slide."""
    follow_layer_types: bool = True


@dataclass(frozen=True, kw_only=True)
class Family:
    """The fields up to `is_decoder` describe the MLP block. Only whole decoders need the rest."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The settings that transformers assumes where a config leaves them out, under their usual names."""
    gated: Switch = True
    """The activation's name doesn't tell: Gemma names `gelu` and is gated, and GPT-2 names it and isn't."""
    activation: str = "silu"
    """The activation, as configs spell it, where a config has none of `activation_keys`."""
    activation_keys: tuple[str, ...] = (
        "hidden_act",
        "hidden_activation",
        "activation_function",
        "activation",
    )
    norm: NormKind = "rms"
    inner_width: rules.WidthRule = field(default_factory=rules.stated)
    mlp_bias: Switch = "mlp_bias"
    expert_bias: "Switch | None" = None
    """None if the experts have biases whenever a dense MLP has."""
    is_diffusion: bool = False
    """Whether it is a diffusion transformer, whose config may give only its heads and their size."""

    is_decoder: bool = False
    """Whether whole layers are modelled. Tests hold each such family to transformers."""
    has_experts: rules.LayerRule | None = None
    shared_experts: int = 0
    """The number of shared experts, if the family's code fixes it."""
    shared_gate: bool = False
    latent_attention: bool = False
    has_indexer: bool = False
    """Whether latent attention is sparse, as in DeepSeek-V3.2."""
    linear_attention: rules.LayerRule | None = None
    """Which layers use the gated delta rule, if the config has no `layer_types` to say."""
    has_global_heads: bool = False
    """Whether attention is Gemma 4's: the layers without a window have their own heads, and values a norm."""
    qkv_bias: Switch = "attention_bias"
    output_bias: Switch = "attention_bias"
    head_norm: Switch = False
    joint_norm: Switch = False
    output_gate: Switch = False
    post_norms: bool = False
    scale: Callable[[ModelSettings], float] | None = None
    """The factor on attention's scores, if it isn't one over the root of a head's size."""
    windows: Windows | None = None
    has_rope: rules.LayerRule = rules.always
    has_local_rope: bool = False
    """Whether the layers with a window have RoPE frequencies of their own."""
    has_partial_rope: bool = False
    """Whether RoPE may rotate only part of each head."""
    rope_names: Mapping[str, str] = field(default_factory=dict)
    """Maps the family's own names for RoPE scalings to the usual ones."""
    predicted_only: Mapping[str, bool | str] = field(default_factory=dict)
    """The parts that the runtime doesn't compute. A part with a key is absent if that is 0, 1 or null."""
