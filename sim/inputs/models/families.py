"""What each family of models calls its sizes, and what its MLP does.

Gating follows from the family: Gemma names `gelu` and is gated, and GPT-2 names `gelu` and is not. The facts
come from the configuration and model classes of Hugging Face's transformers and diffusers, and from the
code that publishers ship with their models.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.elementwise import NormKind
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models import experts

Config: TypeAlias = Mapping[str, Any]
WidthRule: TypeAlias = Callable[[Config, int], int]

OUTER_KEYS = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
INNER_KEYS = (
    *("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"),
    *("d_ff", "decoder_ffn_dim", "encoder_ffn_dim", "inter_dim"),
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
    is_diffusion: bool = False
    """A diffusion transformer, whose outer width may be given as heads and their size."""


def _ratio(config: Config, key: str, default: float) -> float:
    ratio = default if config.get(key) is None else values.number(key, config[key])
    if not 0 < ratio <= 1024:
        raise InputError(f"{key} must be a positive ratio of at most 1024, not {ratio:g}")
    return ratio


def _times(key: str = "", default: float = 4) -> WidthRule:
    """The outer width times the ratio under `key`."""
    return lambda config, outer: int(outer * _ratio(config, key, default))


def _two_thirds(width: int, multiplier: float, step: object) -> int:
    """Llama's rule, which gives a gated MLP about the weights of a plain one."""
    step = values.count("the multiple of the inner width", step)
    return int(ceil_div(int(multiplier * (2 * width // 3)), step) * step)


def meta_width(config: Config, outer: int, *, of_expert: bool = True) -> int:
    """Llama 4 divides it between the experts that a token gets and the shared one."""
    multiplier = _ratio(config, "ffn_dim_multiplier", 1)
    if of_expert and config.get("moe_args") and config.get("auto_scale_f", True):
        multiplier /= _ratio(config, "capacity_factor", 1) + 1
    return _two_thirds(int(_ratio(config, "ffn_exp", 4) * outer), multiplier, config.get("multiple_of", 256))


def widths_of_blocks(blocks: list[Any], outer: int) -> list[object]:
    """From the `block_configs` of models found by architecture search, in which some blocks have no MLP."""
    mlps = [block.get("ffn") for block in blocks if isinstance(block, dict)]
    return [
        mlp.get("intermediate_size") or _two_thirds(int(_ratio(mlp, "ffn_mult", 4) * outer), 1, 256)
        for mlp in mlps
        if isinstance(mlp, dict)
        and (mlp.get("intermediate_size") or mlp.get("ffn_mult"))
        and not (mlp.get("no_op") or mlp.get("replace_with_linear"))
    ]


def _lumina_width(config: Config, outer: int) -> int:
    step = values.count("multiple_of", config.get("multiple_of", 256))
    return int(ceil_div(int(4 * outer * _ratio(config, "ffn_dim_multiplier", 1)), step) * step)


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
PARAMS_JSON = replace(LLAMA, inner=("hidden_dim",), derive=meta_width)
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

_DIT = replace(
    BERT,
    gated=_names("activation_fn", "glu"),
    activation_keys=("activation_fn",),
    derive=_times("mlp_ratio"),
    is_diffusion=True,
)
_GATED_DIT = replace(_DIT, gated=True, activation="silu", bias=False)
_DIFFUSION_MEMBERS: Mapping[str, Family] = {
    """Allegro Bria BriaFibo Chroma CogVideoX CogView3Plus CogView4 ConsisID DiT Flux GlmImage HunyuanImage
    HunyuanVideo HunyuanVideo15 HunyuanVideoFramepack LongCatImage LTXVideo MotifVideo PixArt QwenImage
    HunyuanDiT SD3""": _DIT,
    "ChronoEdit Helios SkyReelsV2 VaceWan Wan WanAnimate WanVACE": replace(_DIT, derive=None),
    "LTX2Video": replace(_DIT, bias_keys=("ff_bias",)),
    "Cosmos": replace(_DIT, bias=False),
    "Flux2": replace(_GATED_DIT, derive=_times("mlp_ratio", 3)),
    "OvisImage": replace(_GATED_DIT, bias=True),
    "AuraFlow": replace(_GATED_DIT, derive=lambda _, outer: _two_thirds(4 * outer, 1, 256)),
    "Mochi ZImage": replace(_GATED_DIT, norm="rms", derive=lambda _, outer: _two_thirds(4 * outer, 1, 1)),
    "Lumina2": replace(_GATED_DIT, norm="rms", derive=_lumina_width),
}
DIFFUSION_FAMILIES: Mapping[str, Family] = {
    name: family for names, family in _DIFFUSION_MEMBERS.items() for name in names.split()
}
"""By the `_class_name` of diffusers, less its ending."""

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
_BY_FOLDED_NAME = {values.fold(name): name for name in FAMILIES} | {"decilm": "deci", "nemotronnas": "deci"}

ALL_KEYS = frozenset(
    (
        *OUTER_KEYS,
        *INNER_KEYS,
        *experts.WIDTH_KEYS,
        "intermediate_size_mlp",
        "shared_expert_intermediate_size",
    )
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


def find_unnamed(config: Config) -> tuple[str, Family] | None:
    """For the formats that have no `model_type`: diffusers', and those of models' makers."""
    stem = re.sub(r"(Transformer)?(\dD)?Model$", "", str(config.get("_class_name", "")).strip(), flags=re.I)
    for name, family in DIFFUSION_FAMILIES.items():
        if values.fold(name) == values.fold(stem):
            return name, family
    if values.tidy(config.get("model_type") or ""):
        return None
    if {"experts_per_token", "swiglu_limit"} <= config.keys():
        return "gpt_oss", FAMILIES["gpt_oss"]
    return ("a params.json", PARAMS_JSON) if {"dim", "n_layers", "n_heads"} <= config.keys() else None


def named_in(config: Config) -> list[str]:
    """Its `model_type` and then its classes: `LlamaForCausalLM` names the family where that doesn't."""
    listed = config.get("architectures")
    classes = listed[:8] if isinstance(listed, list) else [listed] if listed else []
    stems = [str(name).partition("For")[0].removesuffix("Model").removesuffix("LMHead") for name in classes]
    return [values.tidy(config.get("model_type") or "")[:80], *stems]


def gating_of_relatives(model_type: str) -> bool | None:
    """Whether the known families with the same stem, as `gemma9` has, are gated; None unless all agree."""
    stem = re.split("[^a-z]", model_type)[0]
    gatings = {family.gated for name, family in FAMILIES.items() if re.split("[^a-z]", name)[0] == stem}
    return gatings == {True} if gatings in ({True}, {False}) else None
