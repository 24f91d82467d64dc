"""The configs that Meta, Mistral, DeepSeek and OpenAI ship for their own code, in transformers' words."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models import families
from ctaflow.sim.inputs.models.config import ConfigFile

_NAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "inter_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "nope_layer_interval": "no_rope_layer_interval",
    "expert_hidden_dim": "moe_intermediate_size",
    "moe_inter_dim": "moe_intermediate_size",
    "n_dense_layers": "first_k_dense_replace",
    "route_every_n": "moe_layer_freq",
    "num_shared_experts": "n_shared_experts",
    "n_activated_experts": "num_experts_per_tok",
    "experts_per_token": "num_experts_per_tok",
    "top_k": "num_experts_per_tok",
}
_LLAMA_2_VOCABULARY = 32000
"""Its params.json says -1, and leaves that to the tokenizer."""
_SCALED_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
"""What `use_scaled_rope` stands for in Meta's code."""


def translated(file: ConfigFile) -> tuple[ConfigFile, list[str]]:
    """The file with a `model_type` and the usual keys, and notes. One of another format stays as it is."""
    found = families.find_unnamed(file.settings)
    if found is None or found[1].is_diffusion:
        return file, []
    config = dict(_renamed(file.settings))
    with file.at():
        config["model_type"] = "gpt_oss" if found[0] == "gpt_oss" else _family(file.settings)
        notes = [f"This format names no family, and is taken for {config['model_type']}."]
        if config["model_type"] != "gpt_oss":
            notes += _complete(config, file.settings)
    for group in ("moe", "moe_args"):  # their keys are among the others already
        config.pop(group, None)
    return replace(file, settings=config, lines=_renamed(file.lines)), notes


def _renamed(table: Mapping[str, Any]) -> Mapping[str, Any]:
    return {_NAMES.get(key, key): value for key, value in table.items()}


def _family(params: Mapping[str, Any]) -> str:
    if params.get("kv_lora_rank") or params.get("moe_inter_dim"):
        return "deepseek_v3"
    if params.get("moe_args"):
        return "llama4"
    if params.get("moe"):
        return "mixtral"
    return "mistral" if params.get("hidden_dim") else "llama"


def _complete(config: dict[str, Any], params: Mapping[str, Any]) -> list[str]:
    """Adds what a params.json leaves to its maker's code."""
    notes, hidden = [], values.count("dim", params["dim"])
    config.setdefault("num_key_value_heads", None)
    config.setdefault("rms_norm_eps", 1e-5)
    if config.get("intermediate_size") is None:
        config["intermediate_size"] = families.meta_width(params, hidden)
    if config["model_type"] == "llama4":
        config["intermediate_size_mlp"] = families.meta_width(params, hidden, of_expert=False)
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


def _windows(pattern: list[Any], layers: int) -> dict[str, Any]:
    """Mistral's list of windows repeats through the layers."""
    sizes = {values.count("sliding_window", size) for size in pattern if size}
    if len(sizes) > 1 or not pattern:
        raise InputError(f"sliding_window must have one size, not {values.shown(pattern)}")
    kinds = ["sliding_attention" if size else "full_attention" for size in pattern]
    listed = [kinds[layer % len(kinds)] for layer in range(min(layers, limits.MAX_BLOCKS))]
    return {"sliding_window": min(sizes, default=None), "layer_types": listed}
