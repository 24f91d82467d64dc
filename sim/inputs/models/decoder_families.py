"""The families whose whole layers are modelled, and how each differs from Llama.

The facts and the defaults come from the configuration and model classes of Hugging Face's transformers, and
the tests hold every family to them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.settings import ModelSettings

LayerRule: TypeAlias = Callable[[ModelSettings, int], bool]
Switch: TypeAlias = bool | str
"""The answer for the whole family, or the key that gives it."""


def _always(settings: ModelSettings, layer: int) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Windows:
    layers: LayerRule = _always
    """Which have one, if the config has no `layer_types`."""
    switch: Switch = True
    chunked: bool = False
    follow_layer_types: bool = True


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: str
    top_k: str = "num_experts_per_tok"
    width: str = "moe_intermediate_size"
    bias: bool = False
    shared_count: int | str = 0
    shared_width: str | None = None
    """For a family that gives their width together, and not their count."""
    layers: LayerRule = _always
    dense_width: str = "intermediate_size"


@dataclass(frozen=True, kw_only=True)
class DecoderFamily:
    defaults: Mapping[str, Any]
    qkv_bias: Switch = "attention_bias"
    output_bias: Switch = "attention_bias"
    mlp_bias: Switch = False
    head_norm: Switch = False
    post_norms: bool = False
    gated: bool = True
    activation_key: str = "hidden_act"
    scale: Callable[[ModelSettings], float] | None = None
    """Of the scores, where it isn't one over the root of a head's size."""
    latent_attention: bool = False
    windows: Windows | None = None
    experts: Experts | None = None
    has_rope: LayerRule = _always
    has_local_rope: bool = False
    """Whether layers with a window have frequencies of their own."""
    turns_partly: bool = False
    rope_names: Mapping[str, str] = field(default_factory=dict)
    """The family's own names for scalings."""
    predicted_only: Mapping[str, Switch] = field(default_factory=dict)
    """Each part, with the key that is neither empty nor 1 if the model has it."""


_SIZE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
)


def _like(family: DecoderFamily, sizes: str, defaults: Mapping[str, Any], **changes: Any) -> DecoderFamily:
    """`sizes` are the defaults of `_SIZE_KEYS`, with a dash for a null."""
    numbers = (None if size == "-" else int(size) for size in sizes.split())
    own = dict(zip(_SIZE_KEYS, numbers, strict=True))
    return replace(family, defaults={**family.defaults, **own, **defaults}, **changes)


def _even(settings: ModelSettings, layer: int) -> bool:
    return layer % 2 == 0


def _has_rope(settings: ModelSettings, layer: int) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for a layer with rotary embedding."""
    if (listed := settings.of_layer("no_rope_layers", layer)) is not None:
        return values.flag("no_rope_layers", listed)
    return not _ends_a_period(settings, layer, "no_rope_layer_interval")


def _ends_a_period(settings: ModelSettings, layer: int, key: str) -> bool:
    return (layer + 1) % settings.count(key) == 0


def _past_max_window_layers(settings: ModelSettings, layer: int) -> bool:
    return layer >= settings.count_or_zero("max_window_layers")


def _qwen_is_sparse(settings: ModelSettings, layer: int) -> bool:
    return _ends_a_period(settings, layer, "decoder_sparse_step") and not settings.lists(
        "mlp_only_layers", layer
    )


def _deepseek_is_sparse(settings: ModelSettings, layer: int) -> bool:
    """DeepSeek's own code reads `moe_layer_freq`, which transformers takes to be 1."""
    period = settings.count_or_zero("moe_layer_freq") or 1
    return layer >= settings.count_or_zero("first_k_dense_replace") and layer % period == 0


def _glm_lite_is_sparse(settings: ModelSettings, layer: int) -> bool:
    listed = settings.of_layer("mlp_layer_types", layer)
    return layer > 0 if listed is None else values.choice("MLP", listed, ("dense", "sparse")) == "sparse"


def _llama4_is_sparse(settings: ModelSettings, layer: int) -> bool:
    if settings.get("moe_layers") is not None:
        return settings.lists("moe_layers", layer)
    return _ends_a_period(settings, layer, "interleave_moe_layer_step")


def _ernie_is_sparse(settings: ModelSettings, layer: int) -> bool:
    is_past_the_end = settings.get("moe_layer_end_index") != -1 and layer > settings.count_or_zero(
        "moe_layer_end_index"
    )
    has_started = layer >= settings.count_or_zero("moe_layer_start_index")
    return has_started and not is_past_the_end and _ends_a_period(settings, layer, "moe_layer_interval")


def _yarn(factor: int, original: int) -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


_PLAIN = DecoderFamily(defaults={"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4})
_UNBIASED = replace(_PLAIN, qkv_bias=False, output_bias=False)
_ALL_LAYERS_ALIKE = Windows(follow_layer_types=False)
_INTERLEAVED: Mapping[str, Switch] = {"rotary embedding of neighbouring values": True}
_EPS_5 = {"rms_norm_eps": 1e-5}
_TIED = {"tie_word_embeddings": True}

_LLAMA = _like(_PLAIN, "32000 4096 11008 32 32 - - 2048", {}, mlp_bias="mlp_bias")
_MISTRAL = _like(_UNBIASED, "32000 4096 14336 32 32 8 - 131072", {"sliding_window": 4096}, windows=Windows())

_QWEN_WINDOWS = Windows(layers=_past_max_window_layers, switch="use_sliding_window")
_QWEN_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = _like(
    _UNBIASED, "151936 4096 22016 32 32 32 - 32768", _QWEN_DEFAULTS, qkv_bias=True, windows=_QWEN_WINDOWS
)
_QWEN3 = _like(
    _PLAIN, "151936 4096 22016 32 32 32 128 32768", _QWEN_DEFAULTS, head_norm=True, windows=_QWEN_WINDOWS
)
_QWEN_EXPERTS = Experts(count="num_experts", layers=_qwen_is_sparse)
_SIXTY_EXPERTS = {
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "decoder_sparse_step": 1,
}
_TEXT_ALONE = {"mrope": "default"}
"""Without images, the three axes of the positions are the same."""
_QWEN2_VL = _like(
    _QWEN2,
    "152064 8192 29568 80 64 8 - 32768",
    _EPS_5 | {"rope_theta": 1e6, "max_window_layers": 80},
    rope_names=_TEXT_ALONE,
)
_QWEN3_VL = _like(_QWEN3, "151936 4096 22016 32 32 32 128 128000", {"rope_theta": 5e5}, windows=None)

_GEMMA_PARTS: Mapping[str, Switch] = {"a scaled embedding": True, "norms that add 1 to their weights": True}
_GEMMA = _like(
    _PLAIN,
    "256000 3072 24576 28 16 16 256 8192",
    _TIED | {"hidden_act": "gelu_pytorch_tanh"},
    predicted_only=_GEMMA_PARTS,
)
_GEMMA2 = _like(
    _GEMMA,
    "256000 2304 9216 26 8 4 256 8192",
    {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096}
    | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    activation_key="hidden_activation",
    post_norms=True,
    scale=lambda settings: settings.number("query_pre_attn_scalar") ** -0.5,
    windows=Windows(layers=_even),
    predicted_only={
        **_GEMMA_PARTS,
        "soft-capping of the scores": "attn_logit_softcapping",
        "logit soft-capping": "final_logit_softcapping",
    },
)

_DEEPSEEK_EXPERTS = Experts(
    count="n_routed_experts", shared_count="n_shared_experts", layers=_deepseek_is_sparse
)
_DEEPSEEK_V3 = _like(
    _PLAIN,
    "129280 7168 18432 61 128 - - 4096",
    {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"v_head_dim": 128, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1}
    | {"moe_intermediate_size": 2048, "first_k_dense_replace": 3},
    latent_attention=True,
    experts=_DEEPSEEK_EXPERTS,
    predicted_only={"biases in latent attention": "attention_bias"},
)

_GLM = _like(
    _PLAIN,
    "151552 4096 13696 40 32 2 128 131072",
    {"rms_norm_eps": 1.5625e-7, "attention_bias": True, "partial_rotary_factor": 0.5},
    output_bias=False,
    turns_partly=True,
    predicted_only=_INTERLEAVED,
)
_GLM4_MOE = _like(
    _GLM,
    "151552 4096 10944 46 96 8 - 131072",
    _EPS_5
    | {"attention_bias": False, "n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1}
    | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    head_norm="use_qk_norm",
    experts=_DEEPSEEK_EXPERTS,
    predicted_only={},
)

_GRANITE = replace(
    _LLAMA,
    defaults={**_LLAMA.defaults, "attention_multiplier": 1},
    scale=lambda settings: settings.number("attention_multiplier"),
    predicted_only={
        "a scaled embedding": "embedding_multiplier",
        "scaled residuals": "residual_multiplier",
        "scaled logits": "logits_scaling",
    },
)
_MIXTRAL_EXPERTS = Experts(count="num_local_experts", width="intermediate_size")
_TWO_OF_EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 2}
_ERNIE = _like(
    _PLAIN,
    "103424 1024 3072 18 16 2 128 131072",
    _EPS_5 | _TIED | {"rope_theta": 5e5},
    qkv_bias="use_bias",
    output_bias="use_bias",
    mlp_bias="use_bias",
    predicted_only=_INTERLEAVED,
)

DECODER_FAMILIES: Mapping[str, DecoderFamily] = {
    "arcee": _like(_LLAMA, "32000 2560 18432 32 32 - - 4096", _EPS_5 | {"hidden_act": "relu2"}, gated=False),
    "deepseek_v2": _like(
        _DEEPSEEK_V3,
        "102400 4096 11008 32 32 - - 2048",
        {"n_routed_experts": 64, "num_experts_per_tok": None, "n_shared_experts": 2}
        | {"moe_intermediate_size": None, "first_k_dense_replace": 0},
        mlp_bias="mlp_bias",
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "dots1": _like(
        _QWEN3,
        "152064 4608 10944 62 32 32 - 2048",
        {"moe_intermediate_size": 1408, "max_window_layers": 62},
        windows=Windows(layers=_past_max_window_layers),
        experts=_DEEPSEEK_EXPERTS,
    ),
    "ernie4_5": _ERNIE,
    "ernie4_5_moe": _like(
        _ERNIE,
        "103424 2560 12288 28 20 4 - 131072",
        {"moe_num_experts": 64, "moe_k": 6, "moe_num_shared_experts": 2, "moe_intermediate_size": 1536}
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1},
        experts=Experts(
            count="moe_num_experts",
            top_k="moe_k",
            shared_count="moe_num_shared_experts",
            layers=_ernie_is_sparse,
        ),
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _like(
        _GEMMA2,
        "262208 2304 9216 26 8 4 256 131072",
        {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        head_norm=True,
        has_local_rope=True,
        windows=Windows(
            layers=lambda settings, layer: not _ends_a_period(settings, layer, "sliding_window_pattern")
        ),
    ),
    "glm": _GLM,
    "glm4": replace(_GLM, post_norms=True),
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": _like(
        _DEEPSEEK_V3,
        "154880 2048 10240 47 20 - - 202752",
        _EPS_5
        | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
        experts=replace(_DEEPSEEK_EXPERTS, layers=_glm_lite_is_sparse),
    ),
    "gpt_oss": _like(
        _PLAIN,
        "201088 2880 2880 36 64 8 64 131072",
        _EPS_5
        | {"attention_bias": True, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4}
        | {"rope_theta": 1.5e5, "rope_parameters": _yarn(32, 4096) | {"truncate": False}},
        windows=Windows(layers=_even),
        experts=replace(_MIXTRAL_EXPERTS, bias=True),
        predicted_only={"attention sinks": True, "a clamped SwiGLU": True},
    ),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE, defaults={**_GRANITE.defaults, **_TWO_OF_EIGHT}, experts=_MIXTRAL_EXPERTS
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "llama": _LLAMA,
    "llama4": _like(
        _PLAIN,
        "202048 5120 8192 48 40 8 128 131072",
        _EPS_5
        | {"rope_theta": 5e5, "no_rope_layer_interval": 4, "attention_chunk_size": 8192}
        | {"use_qk_norm": True, "attn_temperature_tuning": True, "intermediate_size_mlp": 16384}
        | {"num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1},
        head_norm="use_qk_norm",
        has_rope=_has_rope,
        windows=Windows(layers=_has_rope, chunked=True),
        experts=replace(
            _MIXTRAL_EXPERTS, shared_count=1, layers=_llama4_is_sparse, dense_width="intermediate_size_mlp"
        ),
        predicted_only={
            **_INTERLEAVED,
            "head norms without weights": "use_qk_norm",
            "queries scaled by their position": "attn_temperature_tuning",
        },
    ),
    "ministral": _MISTRAL,
    "ministral3": _like(
        _MISTRAL,
        "131072 4096 14336 34 32 8 128 262144",
        _EPS_5
        | {"sliding_window": None}
        | {"rope_parameters": _yarn(16, 16384) | {"rope_theta": 1e6, "mscale": 1, "mscale_all_dim": 1}},
        windows=_ALL_LAYERS_ALIKE,
        predicted_only={"queries scaled by their position": True},
    ),
    "mistral": _MISTRAL,
    "mixtral": replace(
        _MISTRAL,
        defaults={**_MISTRAL.defaults, **_EPS_5, **_TWO_OF_EIGHT, "rope_theta": 1e6, "sliding_window": None},
        windows=_ALL_LAYERS_ALIKE,
        experts=_MIXTRAL_EXPERTS,
    ),
    "phi3": _like(
        _UNBIASED,
        "32064 3072 8192 32 32 - - 4096",
        _EPS_5 | {"original_max_position_embeddings": 4096},
        windows=_ALL_LAYERS_ALIKE,
        turns_partly=True,
        rope_names={"su": "longrope", "yarn": "longrope"},
    ),
    "qwen2": _QWEN2,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": _like(
        _QWEN2,
        "151936 2048 5632 24 16 16 - 32768",
        _SIXTY_EXPERTS | {"shared_expert_intermediate_size": 5632, "qkv_bias": True},
        qkv_bias="qkv_bias",
        windows=replace(
            _QWEN_WINDOWS,
            layers=lambda settings, layer: (
                _even(settings, layer) and not _past_max_window_layers(settings, layer)
            ),
        ),
        experts=replace(_QWEN_EXPERTS, shared_width="shared_expert_intermediate_size"),
        predicted_only={"a gate on the shared expert": True},
    ),
    "qwen2_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_moe": _like(
        _QWEN3,
        "151936 2048 6144 24 32 4 - 32768",
        {
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "decoder_sparse_step": 1,
        },
        windows=replace(_ALL_LAYERS_ALIKE, switch="use_sliding_window"),
        experts=_QWEN_EXPERTS,
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _like(
        _QWEN3_VL, "151936 2048 5632 24 16 16 - 128000", _SIXTY_EXPERTS, experts=_QWEN_EXPERTS
    ),
    "seed_oss": _like(
        _LLAMA,
        "155136 4096 27648 64 80 8 128 524288",
        {"attention_bias": True},
        output_bias="attention_out_bias",
    ),
    "smollm3": _like(
        _LLAMA,
        "128256 2048 11008 36 16 4 - 32768",
        _TIED | {"rope_theta": 2e6, "no_rope_layer_interval": 4},
        has_rope=_has_rope,
        windows=replace(_QWEN_WINDOWS, layers=lambda settings, layer: not _has_rope(settings, layer)),
    ),
    "solar_open": _like(
        _GLM4_MOE,
        "196608 4096 - 48 64 8 128 131072",
        {"rope_theta": 1e6, "partial_rotary_factor": None, "moe_intermediate_size": 1280},
        head_norm=False,
        experts=replace(_DEEPSEEK_EXPERTS, layers=_always),
    ),
}
"""By `model_type`, less the `_text` of a multimodal model's language part."""
