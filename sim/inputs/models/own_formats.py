"""Translates the configs that Meta, Mistral, DeepSeek and OpenAI ship for their own code to transformers'."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.config import ConfigFile
from ctaflow.sim.inputs.models.rules import ratio, two_thirds
from ctaflow.sim.inputs.models.settings import names_of

_NAMES = {
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "nope_layer_interval": "no_rope_layer_interval",
    "n_dense_layers": "first_k_dense_replace",
    "route_every_n": "moe_layer_freq",
    "n_activated_experts": "num_experts_per_tok",
    "experts_per_token": "num_experts_per_tok",
    "top_k": "num_experts_per_tok",
}
_LLAMA_2_VOCABULARY = 32000
"""Llama 2's params.json gives -1, and leaves the size to the tokenizer."""
_SCALED_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
"""What `use_scaled_rope` stands for in Meta's code."""


def translated(file: ConfigFile) -> ConfigFile:
    """Returns the file with a `model_type` and the usual keys. A file of any other format is unchanged."""
    if (family := _family(file.settings)) is None:
        return file
    config = dict(_renamed(file.settings))
    config["model_type"] = family
    notes = [f"This format names no family, and is taken for {family}."]
    if family != "gpt_oss":
        with file.at():
            notes += _complete(config, file.settings)
    for group in ("moe", "moe_args"):  # The keys of these tables are already among the settings.
        config.pop(group, None)
    return replace(file, settings=config, lines=_renamed(file.lines), notes=tuple(notes))


def _renamed(table: Mapping[str, Any]) -> Mapping[str, Any]:
    return {_NAMES.get(key, key): value for key, value in table.items()}


def _family(params: Mapping[str, Any]) -> str | None:
    """Tells the family by its keys, as these formats name none. Returns None for any other format."""
    if values.tidy(params.get("model_type") or "") or "_class_name" in params:
        return None
    if {"experts_per_token", "swiglu_limit"} <= params.keys():
        return "gpt_oss"
    if not {"dim", "n_layers", "n_heads"} <= params.keys():
        return None
    if params.get("kv_lora_rank") or params.get("moe_inter_dim"):
        return "deepseek_v3"
    if params.get("moe_args"):
        return "llama4"
    if params.get("moe"):
        return "mixtral"
    return "mistral" if params.get("hidden_dim") else "llama"


def _complete(config: dict[str, Any], params: Mapping[str, Any]) -> list[str]:
    """Adds to `config` what a params.json leaves to its maker's code, and returns notes on any guess."""
    notes = []
    config.setdefault("num_key_value_heads", None)
    config.setdefault("rms_norm_eps", 1e-5)
    if all(config.get(name) is None for name in names_of("intermediate_size")):
        for key in filter(re.compile(r"(inter|ff|mlp)\w*_(size|dim|width)$|^hid").search, params):
            if params[key] and key not in names_of("moe_intermediate_size"):
                raise InputError(f"unknown key {key!r}. If it is the inner width, call it 'hidden_dim'")
        config["intermediate_size"] = _meta_width(params, is_expert=bool(params.get("moe_args")))
        notes.append(
            f"The config gives no inner width, so Meta's rule makes it {config['intermediate_size']}."
        )
    if config["model_type"] == "llama4":
        config["intermediate_size_mlp"] = _meta_width(params, is_expert=False)
        config.setdefault("use_qk_norm", False)
        config.pop("auto_scale_f", None)
    if config["model_type"] in ("mistral", "mixtral"):
        config.setdefault("sliding_window", None)
    if isinstance(pattern := config.get("sliding_window"), list):
        config |= _windows(pattern, values.count("n_layers", params["n_layers"]))
    if config.get("vocab_size") == -1:
        config["vocab_size"] = _LLAMA_2_VOCABULARY
        notes.append(f"The vocabulary isn't stated, so it is Llama 2's, {_LLAMA_2_VOCABULARY}.")
    if params.get("use_scaled_rope"):
        config["rope_scaling"] = _SCALED_ROPE
        notes.append("use_scaled_rope is taken as Llama 3.1's scaling; a config.json would state it.")
    if isinstance(yarn := params.get("yarn"), dict):
        config["rope_scaling"] = yarn | {"rope_type": "yarn", "beta_fast": yarn.get("beta")}
        config["rope_scaling"]["beta_slow"] = yarn.get("alpha")
        config["rope_scaling"]["attention_factor"] = None if yarn.get("apply_scale", True) else 1
    if params.get("llama_4_scaling") and config["model_type"] == "mistral":
        config["model_type"] = "ministral3"
    return notes


def _meta_width(params: Mapping[str, Any], *, is_expert: bool) -> int:
    """Returns an MLP's inner width. Llama 4 divides it between a token's experts and the shared one."""
    multiplier = ratio(params, "ffn_dim_multiplier")
    if is_expert and params.get("auto_scale_f", True):
        multiplier /= ratio(params, "capacity_factor") + 1
    plain = int(ratio(params, "ffn_exp", 4) * values.count("dim", params["dim"]))
    return two_thirds(plain, multiplier, params.get("multiple_of", 256))


def _windows(pattern: list[Any], layers: int) -> dict[str, Any]:
    """Turns Mistral's list of windows, which repeats through the layers, into `layer_types`."""
    sizes = {values.count("sliding_window", size) for size in pattern if size}
    if len(sizes) > 1 or not pattern:
        raise InputError(f"sliding_window must have one size, not {values.shown(pattern)}")
    kinds = ["sliding_attention" if size else "full_attention" for size in pattern]
    listed = [kinds[layer % len(kinds)] for layer in range(min(layers, limits.MAX_BLOCKS))]
    return {"sliding_window": min(sizes, default=None), "layer_types": listed}
