"""Tells which part of a model keeps its whole layers from being modelled."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models import families
from ctaflow.sim.inputs.models.config import ConfigFile
from ctaflow.sim.inputs.models.family_spec import Family
from ctaflow.sim.inputs.models.settings import USUAL_NAMES

MLP_HINT = "--scope mlp reads one MLP block alone"
_LINEAR = "linear attention of another form than Qwen3-Next's"
_SPARSE = "sparse attention of another form than DeepSeek-V3.2's"
_OWN_HEADS = "heads that differ from layer to layer in another way than Gemma 4's"
_OWN_SHAPES = "layers of different shapes"
_GATE = "a gate on attention's output, in a family other than Qwen's"
_CROSS_ATTENTION = r"^is_encoder_decoder$|cross_att"
_PARTS = {
    "state-space layers": r"mamba|(^|_)ssm(_|$)|^state_size$|^hybrid_override_pattern$",
    _LINEAR: r"^linear_(att|conv|key|value|num)|^full_attention_interval$|lightning|^kda_|rwkv",
    "recurrent or convolutional layers": r"^lru_width$|^conv$|^conv_l_cache$|recurrent",
    _SPARSE: r"^index_(topk|n_heads|head_dim)$|(sparse|indexed)_attention",
    "an encoder or cross-attention": _CROSS_ATTENTION,
    "attention that isn't causal": r"^use_bidirectional_attention$|^prefix_lm$",
    _OWN_HEADS: r"^(num_)?(global|swa)_.*head",
    "norms only after attention and the MLP": r"^(olmo[23]|flex_olmo|exaone4)$",
    "attention and the MLP in parallel": r"^(use_)?parallel_(attn|residual|block)$",
    "ALiBi": r"alibi$",
    _OWN_SHAPES: r"^(per_layer_config|block_configs)$",
    "layers that share their KV cache": r"^num_kv_shared_layers$|^use_cla$",
    "an embedding for each layer": r"^hidden_size_per_layer_input$",
    "experts beside a dense MLP, each with norms of its own": r"^enable_moe_block$",
    "experts that work at a narrower width": r"^moe_latent_size$",
    "experts that compute nothing": r"^zero_expert_num$",
    _GATE: r"attn_output_gate$",
    "dual chunk attention": r"^dual_chunk_attention_config$",
}
"""Each pattern matches a key that is set, a kind of layer or a family's name that shows the part."""
_KEYS_OF_LAYER_KINDS = ("layer_types", "layers_block_type", "block_types")
_WRAPPERS = {"paligemma": "attention that isn't causal"}
_OTHER_USES = re.compile("bidirectional|eagle|draft|masked|diffusion")


def unmodelled_part(file: ConfigFile, family: Family) -> str | None:
    """Names an unmodelled part, if any. Known families are checked too, as a model may borrow their names."""
    config = {key: value for key, value in family.defaults.items() if "per_layer" in key} | dict(
        file.settings
    )
    if "_class_name" in config and not config.get("vocab_size"):
        return f"the layers of a diffusion transformer ({str(config['_class_name'])[:60]})"
    # Qwen3.5 has a `mamba_ssm_dtype` but no state-space layers. Gemma 4 is bidirectional only within images.
    signs = [
        key for key, value in config.items() if _is_set(value) and "dtype" not in key and value != "vision"
    ]
    signs += [values.tidy(kind) for key in _KEYS_OF_LAYER_KINDS for kind in _listed(config.get(key))]
    signs += [values.tidy(config.get("model_type"))]
    for outer in file.enclosing:
        signs += [key for key in outer if re.search(_CROSS_ATTENTION, key) and _is_set(outer[key])]
        if part := _WRAPPERS.get(name := values.tidy(outer.get("model_type"))):
            return f"{part} ({name})"
    modelled = {_LINEAR: family.linear_attention, _SPARSE: family.has_indexer, _GATE: family.output_gate}
    modelled |= dict.fromkeys((_OWN_HEADS, _OWN_SHAPES), family.has_global_heads)
    for part, pattern in _PARTS.items():
        if not modelled.get(part) and (
            sign := next((each for each in signs if re.search(pattern, each)), None)
        ):
            return f"{part} ({sign[:60]})"
    if key := _key_that_shares_picks(config):
        return f"layers that reuse the keys which an earlier layer's indexer picked ({key})"
    for key in filter(USUAL_NAMES.__contains__, config):
        if len(set(map(str, _listed(config[key])))) > 1:
            return f"{_OWN_SHAPES} ({key})"
    if config.get("is_causal") is False:
        return "attention that isn't causal (is_causal)"
    uses = (
        str(name) for name in _listed(config.get("architectures")) if _OTHER_USES.search(values.tidy(name))
    )
    return next((f"the layers of {name[:60]}, which is no plain decoder" for name in uses), None)


def _key_that_shares_picks(config: Mapping[str, Any]) -> str | None:
    """The first of these keys that is given decides, as in transformers."""
    for key, sign in (
        ("indexer_types", "shared"),
        ("index_topk_pattern", "S|shared"),
        ("index_topk_freq", "[2-9]|.."),
    ):
        if config.get(key) is not None:
            return key if re.search(sign, str(config[key])) else None
    return None


def why_unknown(config: Mapping[str, Any]) -> str:
    """Returns a clause on why a family's whole layers aren't modelled, if the table of families tells."""
    with suppress(InputError):
        found = families.find(values.tidy(config.get("model_type")), config)
        if found and found[1].norm == "layer":
            return ": it has layer norms in place of RMS norms"
    return ""


def _is_set(value: object) -> bool:
    return bool(value) and value != -1 and values.tidy(value)[:6] not in ("false", "0")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
