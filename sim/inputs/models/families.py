"""The table of model families, and how to find a config's family in it.

Every entry describes the family's MLP block. Those made by `_decoder` also describe whole layers, by how they
differ from Llama's. The facts and the defaults come from the configuration and model classes of Hugging
Face's transformers and diffusers, and from the code that publishers ship with their models.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models import rules
from ctaflow.sim.inputs.models.family_spec import Family, Windows
from ctaflow.sim.inputs.models.rules import halved, mentions, stated, times, two_thirds, unless_false
from ctaflow.sim.inputs.models.settings import ModelSettings

_SIZE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
)


def _decoder(family: Family, sizes: str, defaults: Mapping[str, Any], **changes: Any) -> Family:
    """Derives a decoder from `family`. `sizes` are the defaults of `_SIZE_KEYS`, with a dash for a null."""
    numbers = (None if size == "-" else int(size) for size in sizes.split())
    own = dict(zip(_SIZE_KEYS, numbers, strict=True))
    return replace(family, is_decoder=True, defaults={**family.defaults, **own, **defaults}, **changes)


def _widths(hidden: int, inner: int) -> dict[str, Any]:
    return {"hidden_size": hidden, "intermediate_size": inner}


def _experts(top_k: int | None, count: int | None, width: int | None) -> dict[str, Any]:
    return {"num_experts_per_tok": top_k, "num_experts": count, "moe_intermediate_size": width}


def _yarn(factor: int, original: int) -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


def _internlm_bias(settings: ModelSettings) -> bool:
    """InternLM3 has biases on all projections or on none, under any of these keys."""
    return any(map(settings.flag, ("bias", "qkv_bias", "attention_bias", "mlp_bias")))


SWIGLU = Family()
BERT = Family(gated=False, activation="gelu", norm="layer", mlp_bias=unless_false("mlp_bias"))
_GEGLU = Family(activation="gelu")
_GPT = replace(BERT, inner_width=stated(otherwise=times()))
_SQUARED_RELU = Family(gated=False, activation="relu2")
_T5 = Family(
    gated=mentions("feed_forward_proj", "gated"),
    activation="relu",
    activation_keys=("feed_forward_proj", "dense_act_fn"),
)
_HF_OLMO = Family(norm="layer", inner_width=halved("mlp_hidden_size"))
_DIT = replace(
    BERT,
    gated=mentions("activation_fn", "glu"),
    activation_keys=("activation_fn",),
    inner_width=stated(otherwise=times("mlp_ratio")),
    is_diffusion=True,
)
_GATED_DIT = replace(_DIT, gated=True, activation="silu", mlp_bias="mlp_bias")

_PLAIN = Family(defaults={"rms_norm_eps": 1e-6, "rope_theta": 1e4}, mlp_bias=False, expert_bias=False)
_UNBIASED = replace(_PLAIN, qkv_bias=False, output_bias=False)
_ALL_LAYERS_ALIKE = Windows(follow_layer_types=False)
_INTERLEAVED: Mapping[str, bool | str] = {"rotary embedding of neighbouring values": True}
_NO_EXPERTS = _experts(None, None, None) | {"n_shared_experts": None}
_EPS_5 = {"rms_norm_eps": 1e-5}
_TIED = {"tie_word_embeddings": True}

_LLAMA = _decoder(_PLAIN, "32000 4096 11008 32 32 - - 2048", {}, mlp_bias="mlp_bias")
_MISTRAL = _decoder(
    _UNBIASED, "32000 4096 14336 32 32 8 - 131072", {"sliding_window": 4096}, windows=Windows()
)

_QWEN_WINDOWS = Windows(layers=rules.past_max_window_layers, switch="use_sliding_window")
_QWEN_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = _decoder(
    _UNBIASED, "151936 4096 22016 32 32 32 - 32768", _QWEN_DEFAULTS, qkv_bias=True, windows=_QWEN_WINDOWS
)
_QWEN3 = _decoder(
    _PLAIN, "151936 4096 22016 32 32 32 128 32768", _QWEN_DEFAULTS, head_norm=True, windows=_QWEN_WINDOWS
)
_SIXTY_EXPERTS = _experts(4, 60, 1408) | {"decoder_sparse_step": 1}
_QWEN2_VL = _decoder(
    _QWEN2,
    "152064 8192 29568 80 64 8 - 32768",
    _EPS_5 | {"rope_theta": 1e6, "max_window_layers": 80},
    rope_names={"mrope": "default"},  # Without images, its three axes of positions are the same.
)
_QWEN3_VL = _decoder(_QWEN3, "151936 4096 22016 32 32 32 128 128000", {"rope_theta": 5e5}, windows=None)
_QWEN3_5 = _decoder(
    _PLAIN,
    "248320 4096 12288 32 16 4 256 32768",
    {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"full_attention_interval": 4, "partial_rotary_factor": 0.25},
    linear_attention=lambda settings, layer: (
        not rules.ends_a_period(settings, layer, "full_attention_interval")
    ),
    head_norm=True,
    output_gate=unless_false("attn_output_gate"),
    has_partial_rope=True,
    predicted_only={"norms that add 1 to their weights": True},
)
_QWEN3_5_MOE = _decoder(
    _QWEN3_5,
    "248320 2048 - 40 16 2 256 32768",
    _experts(8, 256, 512) | {"shared_expert_intermediate_size": 512},
    has_experts=rules.always,
    shared_gate=True,
)

_GEMMA_PARTS: Mapping[str, bool | str] = {
    "a scaled embedding": True,
    "norms that add 1 to their weights": True,
}
_GEMMA = _decoder(
    _PLAIN,
    "256000 3072 24576 28 16 16 256 8192",
    _TIED,
    activation="gelu_pytorch_tanh",
    predicted_only=_GEMMA_PARTS,
)
_GEMMA2 = _decoder(
    _GEMMA,
    "256000 2304 9216 26 8 4 256 8192",
    {"query_pre_attn_scalar": 256, "sliding_window": 4096}
    | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    activation_keys=("hidden_activation",),
    post_norms=True,
    scale=lambda settings: settings.number("query_pre_attn_scalar") ** -0.5,
    windows=Windows(layers=rules.even),
    predicted_only={
        **_GEMMA_PARTS,
        "soft-capping of the scores": "attn_logit_softcapping",
        "logit soft-capping": "final_logit_softcapping",
    },
)
_GEMMA4_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GEMMA4 = _decoder(
    _GEMMA,
    "262144 2304 9216 30 8 4 256 131072",
    {"sliding_window": 512, "global_head_dim": 512, "rope_parameters": _GEMMA4_ROPE}
    | {"hidden_size_per_layer_input": 256},
    activation_keys=("hidden_activation",),
    has_global_heads=True,
    head_norm=True,
    post_norms=True,
    scale=lambda settings: 1.0,
    has_partial_rope=True,
    windows=Windows(layers=lambda settings, layer: (layer + 1) % 6 > 0),
    predicted_only={"a scaled embedding": True, "logit soft-capping": "final_logit_softcapping"},
)

_DEEPSEEK_V3 = _decoder(
    _PLAIN,
    "129280 7168 18432 61 128 - - 4096",
    {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"v_head_dim": 128, "n_shared_experts": 1, "first_k_dense_replace": 3, **_experts(8, 256, 2048)},
    latent_attention=True,
    has_experts=rules.deepseek_experts,
    predicted_only={"biases in latent attention": "attention_bias"},
)

_DEEPSEEK_V32 = _decoder(
    _DEEPSEEK_V3,
    "129280 7168 18432 61 128 - - 163840",
    {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64},
    has_indexer=True,
    has_experts=rules.listed_experts(rules.deepseek_experts),
)

_GLM = _decoder(
    _PLAIN,
    "151552 4096 13696 40 32 2 128 131072",
    {"rms_norm_eps": 1.5625e-7, "attention_bias": True, "partial_rotary_factor": 0.5},
    output_bias=False,
    has_partial_rope=True,
    predicted_only=_INTERLEAVED,
)
_GLM4_MOE = _decoder(
    _GLM,
    "151552 4096 10944 46 96 8 - 131072",
    _EPS_5
    | _experts(8, 128, 1408)
    | {"n_shared_experts": 1, "first_k_dense_replace": 1, "attention_bias": False},
    head_norm="use_qk_norm",
    has_experts=rules.deepseek_experts,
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
_CWM_ROPE = _yarn(16, 8192) | {
    "rope_type": "llama3",
    "rope_theta": 1e6,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
}
_TWO_OF_EIGHT = {"num_experts": 8, "num_experts_per_tok": 2}
_ERNIE = _decoder(
    _PLAIN,
    "103424 1024 3072 18 16 2 128 131072",
    _EPS_5 | _TIED | {"rope_theta": 5e5},
    qkv_bias="use_bias",
    output_bias="use_bias",
    mlp_bias="use_bias",
    predicted_only=_INTERLEAVED,
)

_TABLE: Mapping[str, Family] = {
    "arcee": _decoder(_LLAMA, "32000 2560 18432 32 32 - - 4096", _EPS_5, activation="relu2", gated=False),
    "cwm": _decoder(
        _UNBIASED,
        "128256 6144 21504 64 48 8 128 131072",
        _EPS_5 | {"sliding_window": 8192, "rope_theta": 1e6, "rope_parameters": _CWM_ROPE},
        mlp_bias="mlp_bias",
        windows=Windows(layers=lambda settings, layer: layer % 4 > 0),
    ),
    "deepseek_v2": _decoder(
        _DEEPSEEK_V3,
        "102400 4096 11008 32 32 - - 2048",
        _experts(None, 64, None) | {"n_shared_experts": 2, "first_k_dense_replace": 0},
        mlp_bias="mlp_bias",
    ),
    "deepseek_v3 kimi_k2 kimi_k25": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "dots1": _decoder(
        _QWEN3,
        "152064 4608 10944 62 32 32 - 2048",
        _experts(None, None, 1408) | {"n_shared_experts": None, "max_window_layers": 62},
        windows=Windows(layers=rules.past_max_window_layers),
        has_experts=rules.deepseek_experts,
    ),
    "ernie4_5": _ERNIE,
    "ernie4_5_moe": _decoder(
        _ERNIE,
        "103424 2560 12288 28 20 4 - 131072",
        {"n_shared_experts": 2, **_experts(6, 64, 1536)}
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1},
        has_experts=rules.ernie_experts,
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _decoder(
        _GEMMA2,
        "262208 2304 9216 26 8 4 256 131072",
        {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        head_norm=True,
        has_local_rope=True,
        windows=Windows(
            layers=lambda settings, layer: not rules.ends_a_period(settings, layer, "sliding_window_pattern")
        ),
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _decoder(
        _GEMMA4,
        "262144 2304 9216 30 8 4 256 262144",
        {"sliding_window": 1024, "hidden_size_per_layer_input": 0},
    ),
    "glm": _GLM,
    "glm4": replace(_GLM, post_norms=True),
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": _decoder(
        _DEEPSEEK_V3,
        "154880 2048 10240 47 20 - - 202752",
        _EPS_5 | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256} | _experts(4, 64, 1536),
        has_experts=rules.listed_experts(rules.past_the_first),
    ),
    "glm4v": _decoder(
        _GLM,
        "151552 4096 13696 40 32 2 - 32768",
        _EPS_5 | {"partial_rotary_factor": None},
        qkv_bias=True,
        post_norms=True,
    ),
    "glm4v_moe": _decoder(
        _GLM4_MOE, "151424 4096 10944 46 96 8 - 65536", {"attention_bias": True}, head_norm=False
    ),
    "glm_moe_dsa": _decoder(
        _DEEPSEEK_V32,
        "154880 6144 12288 78 64 - - 202752",
        _EPS_5 | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32},
    ),
    "gpt_oss": _decoder(
        _PLAIN,
        "201088 2880 2880 36 64 8 64 131072",
        _EPS_5
        | {"attention_bias": True, "sliding_window": 128, "num_experts": 128, "num_experts_per_tok": 4}
        | {"rope_theta": 1.5e5, "rope_parameters": _yarn(32, 4096) | {"truncate": False}},
        windows=Windows(layers=rules.even),
        has_experts=rules.always,
        expert_bias=True,
        predicted_only={"attention sinks": True, "a clamped SwiGLU": True},
    ),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE, defaults={**_GRANITE.defaults, **_TWO_OF_EIGHT}, has_experts=rules.always
    ),
    "helium": _decoder(
        _LLAMA,
        "48000 2560 7040 24 20 20 128 4096",
        {"rms_norm_eps": 1e-8, "rope_theta": 1e5},
        output_bias=False,
        predicted_only=_INTERLEAVED,
    ),
    "hy_v3": _decoder(
        _LLAMA,
        "120832 4096 13312 80 64 8 128 131072",
        _EPS_5 | _experts(8, 192, 1536) | {"n_shared_experts": 1, "rope_theta": 11158840},
        head_norm=True,
        has_experts=rules.listed_experts(rules.past_the_first),
    ),
    "internlm3": _decoder(
        _LLAMA,
        "128512 4096 10240 48 32 2 128 32768",
        _EPS_5,
        qkv_bias=_internlm_bias,
        output_bias=_internlm_bias,
        mlp_bias=_internlm_bias,
    ),
    "llama": _LLAMA,
    "llama4": _decoder(
        _PLAIN,
        "202048 5120 8192 48 40 8 128 131072",
        _EPS_5
        | {"rope_theta": 5e5, "no_rope_layer_interval": 4, "attention_chunk_size": 8192}
        | {"use_qk_norm": True, "attn_temperature_tuning": True, "intermediate_size_mlp": 16384}
        | {"num_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1},
        head_norm="use_qk_norm",
        has_rope=rules.has_rope,
        windows=Windows(layers=rules.has_rope, chunked=True),
        has_experts=rules.llama4_experts,
        shared_experts=1,
        predicted_only={
            **_INTERLEAVED,
            "head norms without weights": "use_qk_norm",
            "queries scaled by their position": "attn_temperature_tuning",
        },
    ),
    "minimax_m2": _decoder(
        _UNBIASED,
        "200064 3072 1536 62 48 8 128 196608",
        {"rope_theta": 5e6, "rotary_dim": None, "num_experts": 256, "num_experts_per_tok": 8},
        joint_norm=True,
        has_partial_rope=True,
        has_experts=rules.always,
    ),
    "ministral3": _decoder(
        _MISTRAL,
        "131072 4096 14336 34 32 8 128 262144",
        _EPS_5
        | {"sliding_window": None}
        | {"rope_parameters": _yarn(16, 16384) | {"rope_theta": 1e6, "mscale": 1, "mscale_all_dim": 1}},
        windows=_ALL_LAYERS_ALIKE,
        predicted_only={"queries scaled by their position": True},
    ),
    "mistral ministral": _MISTRAL,
    "mixtral": replace(
        _MISTRAL,
        defaults={**_MISTRAL.defaults, **_EPS_5, **_TWO_OF_EIGHT, "rope_theta": 1e6, "sliding_window": None},
        windows=_ALL_LAYERS_ALIKE,
        has_experts=rules.always,
    ),
    "olmoe": _decoder(
        _PLAIN,
        "50304 2048 2048 16 16 - - 4096",
        _EPS_5 | {"num_experts": 64, "num_experts_per_tok": 8},
        joint_norm=True,
        has_experts=rules.always,
        predicted_only={"clipped queries, keys and values": "clip_qkv"},
    ),
    "phi3": _decoder(
        _UNBIASED,
        "32064 3072 8192 32 32 - - 4096",
        _EPS_5 | {"original_max_position_embeddings": 4096},
        windows=_ALL_LAYERS_ALIKE,
        has_partial_rope=True,
        rope_names={"su": "longrope", "yarn": "longrope"},
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": _decoder(
        _QWEN2,
        "151936 2048 5632 24 16 16 - 32768",
        _SIXTY_EXPERTS | {"shared_expert_intermediate_size": 5632, "qkv_bias": True},
        qkv_bias="qkv_bias",
        windows=replace(
            _QWEN_WINDOWS,
            layers=lambda settings, layer: (
                rules.even(settings, layer) and not rules.past_max_window_layers(settings, layer)
            ),
        ),
        has_experts=rules.qwen_experts,
        shared_gate=True,
    ),
    "qwen2_vl qwen2_5_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_next": _decoder(
        _QWEN3_5_MOE,
        "151936 2048 5632 48 16 2 256 32768",
        _experts(10, 512, 512) | {"decoder_sparse_step": 1},
        has_experts=rules.qwen_experts,
    ),
    "qwen3_moe": _decoder(
        _QWEN3,
        "151936 2048 6144 24 32 4 - 32768",
        _experts(8, 128, 768) | {"decoder_sparse_step": 1},
        windows=replace(_ALL_LAYERS_ALIKE, switch="use_sliding_window"),
        has_experts=rules.qwen_experts,
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _decoder(
        _QWEN3_VL, "151936 2048 5632 24 16 16 - 128000", _SIXTY_EXPERTS, has_experts=rules.qwen_experts
    ),
    "seed_oss": _decoder(
        _LLAMA,
        "155136 4096 27648 64 80 8 128 524288",
        {"attention_bias": True},
        output_bias="attention_out_bias",
    ),
    "smollm3": _decoder(
        _LLAMA,
        "128256 2048 11008 36 16 4 - 32768",
        _TIED | {"rope_theta": 2e6, "no_rope_layer_interval": 4},
        has_rope=rules.has_rope,
        windows=replace(_QWEN_WINDOWS, layers=lambda settings, layer: not rules.has_rope(settings, layer)),
    ),
    "solar_open": _decoder(
        _GLM4_MOE,
        "196608 4096 - 48 64 8 128 131072",
        {"rope_theta": 1e6, "partial_rotary_factor": None, "moe_intermediate_size": 1280},
        head_norm=False,
        has_experts=rules.always,
    ),
    "youtu": _decoder(
        _DEEPSEEK_V3, "128256 2048 6144 32 16 - - 131072", _TIED | _NO_EXPERTS, has_experts=None
    ),
    """afmoe aquila arctic aria baichuan bailing_hybrid bailing_moe bamba cohere2_moe deci deepseek
    deepseek_v4 diffllama doge dream emu3 exaone exaone4 exaone_moe falcon_h1 flex_olmo granite_swa
    granitemoe_swa granitemoehybrid granitemoeshared hunyuan hunyuan_v1_dense hunyuan_v1_moe hy_v4
    hyperclovax internlm internlm2 jamba jetmoe kimi_linear kimi_vl laguna lfm2_moe llava llava_llama
    llava_mistral llava_next llava_qwen2 longcat_flash mellum mimo mimo_v2_flash minicpm minicpm3
    minicpm5_moe minicpmv minimax minimax_m1 minimax_m3_vl minimax_text_01 mistral3 olmo2 olmo3 olmo_hybrid
    phi3_v phi4_multimodal phi4mm plamo plamo2 qwen2_5_omni qwen3_omni_moe qwen4 qwen4_moe skywork solar
    step3 telechat xverse yi""": SWIGLU,
    "mllama": Family(defaults=_widths(4096, 14336)),
    "cohere cohere2 olmo orion phimoe stablelm stablelm_epoch nomic_bert": Family(norm="layer"),
    "qwen molmo moshi": Family(inner_width=halved()),
    "hf_olmo": _HF_OLMO,
    "llada": Family(inner_width=stated("mlp_hidden_size")),
    "bitnet": Family(activation="relu2"),
    "chatglm": Family(mlp_bias="add_bias_linear"),
    "dbrx": Family(norm="layer", activation_keys=("ffn_act_fn",)),
    "lfm2": Family(inner_width=rules.lfm_width),
    "paligemma": replace(_GEGLU, defaults=_widths(3072, 24576)),
    "t5_gemma_module vaultgemma": replace(_GEGLU, defaults=_widths(2304, 9216)),
    "gemma3n grok-1 zamba": _GEGLU,
    "zamba2": replace(_GEGLU, inner_width=stated(otherwise=times())),
    "recurrent_gemma": replace(_GEGLU, mlp_bias=BERT.mlp_bias, inner_width=halved()),
    "modernbert modernbert-decoder": replace(_GEGLU, norm="layer"),
    "phi3small": replace(BERT, gated=True, inner_width=stated("ff_intermediate_size", otherwise=times())),
    "bloom codegen gpt-sw3 gpt2 gpt_bigcode gpt_neo gptj mixformer-sequential openai-gpt phi-msft": _GPT,
    "btlm jais": replace(_GPT, gated=mentions("activation_function", "glu")),
    "gpt_neox_japanese": replace(
        BERT, mlp_bias=False, inner_width=stated(otherwise=times("intermediate_multiple_size"))
    ),
    "falcon refinedweb refinedwebmodel": replace(_GPT, mlp_bias="bias"),
    "mpt": replace(
        BERT,
        gated=mentions("ffn_type", "glu"),
        activation_keys=("ffn_act_fn",),
        mlp_bias=lambda settings: not settings.flag(unless_false("no_bias")),
        inner_width=stated(otherwise=times("expansion_ratio")),
    ),
    """albert bart beit bert bert-generation big_bird bigbird_pegasus biogpt blenderbot
    blenderbot-small camembert clip data2vec deberta deberta-v2 deit electra ernie esm git gpt_neox
    hubert layoutlm longformer marian mbart megatron-bert mpnet mvp phi plbart rembert roberta
    roberta-prelayernorm roformer siglip siglip2 trocr vit vit_mae wav2vec2 wavlm whisper xglm
    xlm-roberta xlm-roberta-xl xmod""": BERT,
    "m2m_100 nllb-moe pegasus": replace(BERT, activation="relu"),
    "opt": replace(
        BERT, activation="relu", mlp_bias=unless_false("enable_bias"), defaults=_widths(768, 3072)
    ),
    "starcoder2": replace(BERT, mlp_bias=unless_false("use_bias")),
    "distilbert": replace(BERT, inner_width=stated("hidden_dim")),
    "xlnet": replace(BERT, inner_width=stated("d_inner"), activation_keys=("ff_activation",)),
    "ctrl": replace(BERT, activation="relu", inner_width=stated("dff")),
    "dinov2 dinov2_with_registers": replace(BERT, inner_width=stated(otherwise=times("mlp_ratio"))),
    "nemotron": replace(_SQUARED_RELU, norm="layer"),
    "fuyu jais2 persimmon": replace(BERT, activation="relu2", defaults=_widths(4096, 16384)),
    "nanochat": _SQUARED_RELU,
    "nemotron_h": replace(_SQUARED_RELU, activation_keys=("mlp_hidden_act",)),
    "apertus apertus1p5": Family(gated=False, activation="xielu"),
    "t5 longt5 switch_transformers": _T5,
    "mt5 umt5": replace(_T5, activation="gelu", defaults={"feed_forward_proj": "gated-gelu"}),
    """Allegro Bria BriaFibo Chroma CogVideoX CogView3Plus CogView4 ConsisID DiT Flux GlmImage HunyuanImage
    HunyuanVideo HunyuanVideo15 HunyuanVideoFramepack LongCatImage LTXVideo MotifVideo PixArt QwenImage
    HunyuanDiT SD3""": _DIT,
    "ChronoEdit Helios SkyReelsV2 VaceWan Wan WanAnimate WanVACE": replace(_DIT, inner_width=stated()),
    "LTX2Video": replace(_DIT, mlp_bias=unless_false("ff_bias")),
    "Cosmos": replace(_DIT, mlp_bias=False),
    "Flux2": replace(_GATED_DIT, inner_width=stated(otherwise=times("mlp_ratio", 3))),
    "OvisImage": replace(_GATED_DIT, mlp_bias=True),
    "AuraFlow": replace(_GATED_DIT, inner_width=stated(otherwise=lambda _, n: two_thirds(4 * n, 1, 256))),
    "Mochi ZImage": replace(
        _GATED_DIT, norm="rms", inner_width=stated(otherwise=lambda _, n: two_thirds(4 * n, 1, 1))
    ),
    "Lumina2": replace(_GATED_DIT, norm="rms", inner_width=stated(otherwise=rules.lumina_width)),
}
FAMILIES: Mapping[str, Family] = {name: family for names, family in _TABLE.items() for name in names.split()}
"""A name is a `model_type` without `_text`, or for a diffusion transformer the stem of its `_class_name`."""

_VARIANTS: Mapping[str, tuple[str, Family]] = {
    "chatglm": ("inner_hidden_size", replace(BERT, inner_width=stated("inner_hidden_size"))),
    "olmo": ("mlp_hidden_size", _HF_OLMO),
    "dinov2": (
        "use_swiglu_ffn",
        replace(
            BERT,
            gated=True,
            activation="silu",
            activation_keys=(),
            inner_width=stated(otherwise=rules.dino_width),
        ),
    ),
}
"""Some models share a family's name but not its MLP. Each entry has the key that marks such a model."""
_WITHOUT_MLP = ("mamba", "mamba2", "falconmamba")
_BY_FOLDED_NAME = {(values.fold(name), family.is_diffusion): name for name, family in FAMILIES.items()}
_BY_FOLDED_NAME |= {("decilm", False): "deci", ("nemotronnas", False): "deci"}


def find(written: str, config: Mapping[str, Any], *, is_diffusion: bool = False) -> tuple[str, Family] | None:
    """Returns our name and the entry for a family in any spelling, or for a part such as `gemma3_text`."""
    folded = values.fold(written)
    if folded in _WITHOUT_MLP:
        raise InputError(f"a {written} model has no MLP block. Give a chain's widths with --dims")
    if (name := _BY_FOLDED_NAME.get((re.sub("(text|vision)(model)?$", "", folded), is_diffusion))) is None:
        return None
    key, variant = _VARIANTS.get(name, ("", FAMILIES[name]))
    family = variant if config.get(key) else FAMILIES[name]
    # The defaults are those of the language model, and not of its vision tower.
    return name, replace(family, defaults={}) if "vision" in folded else family


def named_in(config: Mapping[str, Any]) -> list[str]:
    """Returns the config's `model_type`, then its classes' stems, such as `Llama` for `LlamaForCausalLM`."""
    listed = config.get("architectures")
    classes = listed[:8] if isinstance(listed, list) else [listed] if listed else []
    stems = [str(name).partition("For")[0].removesuffix("Model").removesuffix("LMHead") for name in classes]
    return [values.tidy(config.get("model_type") or "")[:80], *stems]
