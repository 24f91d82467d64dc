"""What each family of models calls its sizes, and what its MLP does.

Gating follows from the family: Gemma names `gelu` and is gated, and GPT-2 names `gelu` and is not. The facts
come from the configuration and model classes of Hugging Face's transformers, and from the code that
publishers ship with their models.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.elementwise import NormKind
from ctaflow.sim.inputs import values

Config: TypeAlias = Mapping[str, Any]
WidthRule: TypeAlias = Callable[[Config, int], int]

OUTER_KEYS = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
INNER_KEYS = (
    *("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"),
    *("d_ff", "decoder_ffn_dim", "encoder_ffn_dim"),
)
EXPERT_KEYS = (
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
    "expert_hidden_dim",
)
EXPERT_COUNT_KEYS = (
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "moe_num_experts",
    "moe_num_expert",
)


@dataclass(frozen=True, kw_only=True)
class Family:
    gated: bool | Callable[[Config], bool]
    activation: str
    """As configs spell it, for one that names none."""
    norm: NormKind = "layer"
    bias: bool = False
    """For a config that has none of `bias_keys`."""
    bias_keys: tuple[str, ...] = ("mlp_bias",)
    activation_keys: tuple[str, ...] = (
        "hidden_activation",
        "hidden_act",
        "activation_function",
        "activation",
    )
    inner: tuple[str, ...] = ()
    """Keys for the inner width, tried before the common ones."""
    stores_both: bool = False
    """Whether that width counts the gate and the up projection together."""
    adjust: WidthRule | None = None
    """From the stored inner width to the real one."""
    derive: WidthRule | None = None
    """From the outer width to the inner, for a config that gives none."""
    nested_defaults: tuple[int | None, int | None] = (None, None)
    """The outer and inner widths that a multimodal config leaves out."""


def _ratio(config: Config, key: str, default: float) -> float:
    ratio = default if config.get(key) is None else values.number(key, config[key])
    if not 0 < ratio <= 1024:
        raise InputError(f"{key} must be a positive ratio of at most 1024, not {ratio:g}")
    return ratio


def _times(key: str = "") -> WidthRule:
    """The outer width times the ratio under `key`, or times four."""
    return lambda config, outer: int(outer * _ratio(config, key, 4))


def _two_thirds(width: int, multiplier: float, step: object) -> int:
    """Llama's rule, which gives a gated MLP about the weights of a plain one."""
    step = values.count("the multiple of the inner width", step)
    return int(ceil_div(int(multiplier * (2 * width // 3)), step) * step)


def _meta_width(config: Config, outer: int) -> int:
    return _two_thirds(4 * outer, _ratio(config, "ffn_dim_multiplier", 1), config.get("multiple_of", 256))


def _lfm_width(config: Config, stored: int) -> int:
    if not config.get("block_auto_adjust_ff_dim", True):
        return stored
    return _two_thirds(
        stored, _ratio(config, "block_ffn_dim_multiplier", 1), config.get("block_multiple_of", 256)
    )


def _dino_width(config: Config, outer: int) -> int:
    width = _times("mlp_ratio")(config, outer)
    return _two_thirds(width, 1, 8)


def _names(key: str, word: str) -> Callable[[Config], bool]:
    return lambda config: word in values.tidy(config.get(key))


LLAMA = Family(gated=True, activation="silu", norm="rms")
BERT = Family(gated=False, activation="gelu", bias=True)
PARAMS_JSON = replace(LLAMA, inner=("hidden_dim",), derive=_meta_width)
"""Meta's and Mistral's own format, which names no family."""
_GEMMA = replace(LLAMA, activation="gelu")
_GPT = replace(BERT, derive=_times())
_SQUARED_RELU = Family(gated=False, activation="relu2")

_MEMBERS: Mapping[str, Family] = {
    """afmoe aquila arctic aria baichuan bailing_hybrid bailing_moe bamba cohere2_moe cwm deci
    deepseek deepseek_v3 deepseek_v32 deepseek_v4 diffllama doge dots1 dream emu3 exaone exaone4
    exaone_moe falcon_h1 flex_olmo glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_moe_dsa
    granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan
    hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax internlm internlm2 internlm3 jamba jetmoe
    kimi_k2 kimi_linear kimi_vl laguna lfm2_moe llama4 llava llava_llama llava_mistral llava_next
    llava_qwen2 longcat_flash mellum mimo mimo_v2_flash minicpm minicpm3 minicpm5_moe minicpmv minimax
    minimax_m1 minimax_m2 minimax_m3_vl minimax_text_01 ministral ministral3 mistral3 mixtral olmo2
    olmo3 olmo_hybrid olmoe phi3 phi3_v phi4_multimodal phi4mm plamo plamo2 qwen2_5_omni qwen2_5_vl qwen2_moe
    qwen2_vl qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe qwen4
    qwen4_moe seed_oss skywork smollm3 solar solar_open step3 telechat xverse yi youtu""": LLAMA,
    "llama granite deepseek_v2": replace(LLAMA, nested_defaults=(4096, 11008)),
    "mistral mllama": replace(LLAMA, nested_defaults=(4096, 14336)),
    "qwen2 qwen3": replace(LLAMA, nested_defaults=(4096, 22016)),
    "ernie4_5 ernie4_5_moe": replace(LLAMA, bias_keys=("use_bias",)),
    "cohere cohere2 olmo orion phimoe stablelm stablelm_epoch nomic_bert": replace(LLAMA, norm="layer"),
    "qwen molmo moshi": replace(LLAMA, stores_both=True),
    "hf_olmo": replace(LLAMA, norm="layer", inner=("mlp_hidden_size",), stores_both=True),
    "llada": replace(LLAMA, inner=("mlp_hidden_size",)),
    "bitnet": replace(LLAMA, activation="relu2"),
    "gpt_oss": replace(LLAMA, bias=True),
    "chatglm": replace(LLAMA, bias_keys=("add_bias_linear",)),
    "dbrx": replace(LLAMA, norm="layer", activation_keys=("ffn_act_fn",)),
    "lfm2": replace(LLAMA, inner=("block_ff_dim",), adjust=_lfm_width),
    "gemma paligemma": replace(_GEMMA, nested_defaults=(3072, 24576)),
    "gemma2 gemma3 gemma4 t5_gemma_module vaultgemma": replace(_GEMMA, nested_defaults=(2304, 9216)),
    "gemma3n gemma4_unified grok-1 zamba": _GEMMA,
    "zamba2": replace(_GEMMA, derive=_times()),
    "recurrent_gemma": replace(_GEMMA, bias=True, stores_both=True),
    "modernbert modernbert-decoder": replace(_GEMMA, norm="layer"),
    "phi3small": replace(_GEMMA, norm="layer", bias=True, inner=("ff_intermediate_size",), derive=_times()),
    "bloom codegen gpt-sw3 gpt2 gpt_bigcode gpt_neo gptj mixformer-sequential openai-gpt phi-msft": _GPT,
    "btlm jais": replace(_GPT, gated=_names("activation_function", "glu"), activation="gelu"),
    "gpt_neox_japanese": replace(_GPT, bias=False, derive=_times("intermediate_multiple_size")),
    "falcon refinedweb refinedwebmodel": replace(_GPT, bias=False, bias_keys=("bias",)),
    "mpt": Family(
        gated=_names("ffn_type", "glu"),
        activation="gelu",
        activation_keys=("ffn_act_fn",),
        bias_keys=("no_bias",),
        derive=_times("expansion_ratio"),
    ),
    """albert bart beit bert bert-generation big_bird bigbird_pegasus biogpt blenderbot
    blenderbot-small camembert clip data2vec deberta deberta-v2 deit electra ernie esm git gpt_neox
    hubert layoutlm longformer marian mbart megatron-bert mpnet mvp phi plbart rembert roberta
    roberta-prelayernorm roformer siglip siglip2 trocr vit vit_mae wav2vec2 wavlm whisper xglm
    xlm-roberta xlm-roberta-xl xmod""": BERT,
    "m2m_100 nllb-moe pegasus": replace(BERT, activation="relu"),
    "opt": replace(BERT, activation="relu", bias_keys=("enable_bias",), nested_defaults=(768, 3072)),
    "starcoder2": replace(BERT, bias_keys=("use_bias",)),
    "distilbert": replace(BERT, inner=("hidden_dim",)),
    "xlnet": replace(BERT, inner=("d_inner",), activation_keys=("ff_activation",)),
    "ctrl": replace(BERT, activation="relu", inner=("dff",)),
    "dinov2 dinov2_with_registers": replace(BERT, derive=_times("mlp_ratio")),
    "nemotron": _SQUARED_RELU,
    "fuyu jais2 persimmon": replace(_SQUARED_RELU, bias=True, nested_defaults=(4096, 16384)),
    "arcee nanochat": replace(_SQUARED_RELU, norm="rms"),
    "nemotron_h": replace(_SQUARED_RELU, norm="rms", activation_keys=("mlp_hidden_act",)),
    "apertus apertus1p5": Family(gated=False, activation="xielu", norm="rms"),
    "t5 longt5 switch_transformers": Family(
        gated=_names("feed_forward_proj", "gated"),
        activation="relu",
        norm="rms",
        activation_keys=("feed_forward_proj", "dense_act_fn"),
    ),
    "mt5 umt5": replace(
        _GEMMA,
        gated=lambda config: "gated" in values.tidy(config.get("feed_forward_proj", "gated")),
        activation_keys=("feed_forward_proj",),
    ),
}
FAMILIES: Mapping[str, Family] = {
    name: family for names, family in _MEMBERS.items() for name in names.split()
}
"""By `model_type`."""

_VARIANTS: Mapping[str, tuple[str, Family]] = {
    "chatglm": ("inner_hidden_size", replace(BERT, inner=("inner_hidden_size",))),
    "olmo": ("mlp_hidden_size", FAMILIES["hf_olmo"]),
    "dinov2": (
        "use_swiglu_ffn",
        replace(BERT, gated=True, activation="silu", activation_keys=(), derive=_dino_width),
    ),
}
"""Models that share a family's name but not its MLP, and the key that gives each away."""
_WITHOUT_MLP = ("mamba", "mamba2", "falconmamba")
_BY_FOLDED_NAME = {values.fold(name): name for name in FAMILIES}

ALL_KEYS = frozenset(
    (*OUTER_KEYS, *INNER_KEYS, *EXPERT_KEYS, "intermediate_size_mlp", "shared_expert_intermediate_size")
).union(*(family.inner for family in FAMILIES.values()))
"""Keys that are no misspelling of another."""


def find(model_type: str, config: Config) -> tuple[str, Family] | None:
    """The family's name and facts, also for the text part of one, such as `gemma3_text`."""
    folded = values.fold(model_type)
    if folded in _WITHOUT_MLP:
        raise InputError(f"a {model_type} model has no MLP block. Give a chain's widths with --dims")
    name = _BY_FOLDED_NAME.get(folded) or _BY_FOLDED_NAME.get(re.sub("(text|vision)(model)?$", "", folded))
    if name is None:
        return None
    key, variant = _VARIANTS.get(name, ("", FAMILIES[name]))
    return name, variant if config.get(key) else FAMILIES[name]


def gating_of_relatives(model_type: str) -> bool | None:
    """Whether the known families with the same stem, as `gemma9` has, are gated; None unless all agree."""
    stem = re.split("[^a-z]", model_type)[0]
    gatings = {family.gated for name, family in FAMILIES.items() if re.split("[^a-z]", name)[0] == stem}
    return gatings == {True} if gatings in ({True}, {False}) else None
