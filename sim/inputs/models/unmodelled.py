"""Tells which part of a model keeps its whole layers from being modelled."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models import families
from ctaflow.sim.inputs.models.config import ConfigFile

_CROSS_ATTENTION = r"^is_encoder_decoder$|cross_att"
_PARTS = {
    "state-space layers": r"mamba|(^|_)ssm(_|$)|^state_size$|^hybrid_override_pattern$",
    "linear attention": r"^linear_(att|conv|key|value|num)|^full_attention_interval$|lightning|^kda_|rwkv",
    "recurrent or convolutional layers": r"^lru_width$|^conv$|^conv_l_cache$|recurrent",
    "a sparse attention indexer": r"^index_(topk|n_heads|head_dim)$|sparse_attention",
    "an encoder or cross-attention": _CROSS_ATTENTION,
    "attention that isn't causal": r"^use_bidirectional_attention$|^prefix_lm$",
    "attention and the MLP in parallel": r"^(use_)?parallel_(attn|residual|block)$",
    "ALiBi": r"alibi$",
    "layers of different shapes": r"^(per_layer_config|block_configs)$",
    "layers that share their KV cache": r"^num_kv_shared_layers$|^use_cla$",
    "experts that work at a narrower width": r"^moe_latent_size$",
    "experts that compute nothing": r"^zero_expert_num$",
    "a gate on attention's output": r"attn_output_gate$",
    "dual chunk attention": r"^dual_chunk_attention_config$",
}
"""With what gives each away: a key that is set, a kind of layer or the family's name."""
_KEYS_OF_LAYER_KINDS = ("layer_types", "layers_block_type", "block_types")
_WRAPPERS = {"paligemma": "attention that isn't causal"}
_OTHER_USES = re.compile("bidirectional|eagle|draft|masked|diffusion")


def unmodelled_part(file: ConfigFile) -> str | None:
    """In any family, since a model may borrow a `model_type` and add to it."""
    config = file.settings
    if "_class_name" in config and not config.get("vocab_size"):
        return f"the layers of a diffusion transformer ({str(config['_class_name'])[:60]})"
    signs = [key for key, value in config.items() if _is_set(value)]
    signs += [values.tidy(kind) for key in _KEYS_OF_LAYER_KINDS for kind in _listed(config.get(key))]
    signs += [values.tidy(config.get("model_type"))]
    for outer in file.enclosing:
        signs += [key for key in outer if re.search(_CROSS_ATTENTION, key) and _is_set(outer[key])]
        if part := _WRAPPERS.get(name := values.tidy(outer.get("model_type"))):
            return f"{part} ({name})"
    for part, pattern in _PARTS.items():
        if sign := next((sign for sign in signs if re.search(pattern, sign)), None):
            return f"{part} ({sign[:60]})"
    if config.get("is_causal") is False:
        return "attention that isn't causal (is_causal)"
    uses = (
        str(name) for name in _listed(config.get("architectures")) if _OTHER_USES.search(values.tidy(name))
    )
    return next((f"the layers of {name[:60]}, which is no plain decoder" for name in uses), None)


def why_unknown(config: Mapping[str, Any]) -> str:
    """For a family whose whole layers aren't modelled: a part that is known to differ, if any."""
    with suppress(InputError):
        found = families.find(values.tidy(config.get("model_type")), config)
        if found and found[1].norm == "layer":
            return ": it has layer norms in place of RMS norms"
    return ""


def _is_set(value: object) -> bool:
    return bool(value) and value != -1 and values.tidy(value)[:6] not in ("false", "0")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
