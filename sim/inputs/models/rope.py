"""Works out the frequencies of rotary embedding (RoPE) under each scaling, as transformers does."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctaflow.sim.arrays import Floats
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.decoder_spec import Rope
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.family_spec import Family
from ctaflow.sim.inputs.models.settings import ModelSettings, positive

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class _Scaling:
    """The settings from which one kind of layer gets its frequencies."""

    table: Mapping[str, Any]
    theta: float
    pairs: int
    """How many pairs of a head's values are rotated."""
    context: float
    """The most tokens that the model takes."""
    original_context: float
    """The most tokens that the model was trained on before its context was extended."""

    @property
    def frequencies(self) -> Floats:
        return np.asarray(self.theta ** -(np.arange(self.pairs) / self.pairs))

    def number(self, key: str, default: float | None = None) -> float:
        if not self.table.get(key) and default is not None:
            return default
        return positive(f"the rotary embedding's {key}", self.table.get(key))


def read_rope(settings: ModelSettings, family: Family, head_dim: int, layer_type: str) -> Rope:
    """Reads `rope_theta` and `rope_scaling`, or the `rope_parameters` of transformers 5."""
    is_local = family.has_local_rope and layer_type == "sliding_attention"
    key, table, kind = _scaling_table(settings, family, layer_type)
    theta = table.get("rope_theta") or settings.number("rope_local_base_freq" if is_local else "rope_theta")
    share = table.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1
    if "rotary_dim" in family.defaults and share == 1:
        share = (settings.count_or_zero("rotary_dim") or head_dim) / head_dim
    context, original = math.inf, None
    if kind not in ("default", "proportional"):
        context = settings.number("max_position_embeddings")
        original = settings.get(_ORIGINAL) or table.get(_ORIGINAL)
    with settings.file.at(key):
        if kind not in _SCALINGS:
            raise InputError(f"the rotary embedding's scaling {kind[:40]!r} is not modelled")
        share, theta = positive("partial_rotary_factor", share), positive("rope_theta", theta)
        rotated = head_dim if kind == "proportional" else int(head_dim * share)
        if rotated % 2 or not 0 < rotated <= head_dim or (share != 1 and not family.has_partial_rope):
            raise InputError(f"this family can't rotate {rotated} of a head's {head_dim} values")
        if theta <= 1:
            raise InputError(f"rope_theta must be more than 1, not {theta:g}")
        original_context = values.count(_ORIGINAL, original) if original else context
        return _SCALINGS[kind](_Scaling(table, theta, rotated // 2, context, original_context))


def longest_prompt(settings: ModelSettings, family: Family) -> int | None:
    """Returns the most tokens that the config allows, or None if it doesn't say.

    Some configs count their RoPE scaling in `max_position_embeddings`, and others leave it to be multiplied
    in, as vLLM does. Llama 3's scaling, LongRoPE and Gemma 3's linear scaling are always counted already.
    """
    file, key = settings.file, "max_position_embeddings"
    stated = file.settings.get(key, family.defaults.get(key) if file.nested_in else None)
    if not stated:
        return None
    table_key, table, kind = _scaling_table(settings, family, "full_attention")
    with file.at(key):
        limit = values.count(key, stated)
    if kind not in ("linear", "dynamic", "yarn") or family.has_local_rope:
        return limit
    with file.at(table_key):
        original = values.count(_ORIGINAL, table.get(_ORIGINAL) or limit)
        return max(limit, int(original * positive("RoPE's factor", table.get("factor") or 1)))


def _scaling_table(
    settings: ModelSettings, family: Family, layer_type: str
) -> tuple[str, Mapping[str, Any], str]:
    """Returns the key that holds this type of layer's RoPE settings, those settings, and their scaling."""
    is_local = family.has_local_rope and layer_type == "sliding_attention"
    key = "rope_scaling" if settings.file.settings.get("rope_scaling") and not is_local else "rope_parameters"
    table = settings.get(key) or {}
    if isinstance(table, dict) and table.keys() & {"full_attention", "sliding_attention"}:
        table = table.get(layer_type) or {}
    elif is_local:
        table = {}
    if not isinstance(table, dict):
        with settings.file.at(key):
            raise InputError(f"{key} must be a table, not {values.shown(table)}")
    kind = values.tidy(table.get("rope_type") or table.get("type") or "default")
    return key, table, family.rope_names.get(kind, kind)


def _rope(frequencies: Floats, magnitude: float = 1.0, longest: float | None = None) -> Rope:
    return Rope(
        frequencies=tuple(frequencies.tolist()), magnitude=magnitude, longest=int(longest or 0) or None
    )


def _blended(scaling: _Scaling, factor: float, slowed: Floats) -> Floats:
    """Blends each frequency with itself divided by `factor`. `slowed` is the weight of the latter."""
    share = np.clip(slowed, 0, 1)
    return np.asarray(scaling.frequencies * (1 - share + share / factor))


def _llama3(scaling: _Scaling) -> Rope:
    """Llama 3 keeps the frequencies with many cycles in the original context, and slows those with few."""
    turns = scaling.original_context * scaling.frequencies / math.tau
    seldom, often = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    slowed = (often - turns) / (often - seldom) if often > seldom else np.where(turns < seldom, 1.0, 0.0)
    return _rope(_blended(scaling, scaling.number("factor"), slowed))


def _yarn(scaling: _Scaling) -> Rope:
    """YaRN blends as Llama 3 does, but linearly in the pair's index, and also scales the scores."""
    factor = scaling.number("factor", scaling.context / scaling.original_context)
    first, last = (
        scaling.pairs * math.log(scaling.original_context / (turns * math.tau), scaling.theta)
        for turns in (scaling.number("beta_fast", 32), scaling.number("beta_slow", 1))
    )
    if values.flag("truncate", scaling.table.get("truncate", True)):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * scaling.pairs - 1)
    slowed = (np.arange(scaling.pairs) - first) / (last - first or 0.001)
    growth = 0.1 * math.log(max(factor, 1))
    own, of_all = scaling.number("mscale", 0), scaling.number("mscale_all_dim", 0)
    magnitude = (1 + growth * own) / (1 + growth * of_all) if own and of_all else 1 + growth
    return _rope(_blended(scaling, factor, slowed), scaling.number("attention_factor", magnitude))


def _longrope(scaling: _Scaling) -> Rope:
    """LongRoPE has two sets of factors. This takes the set for prompts that fit the original context."""
    written = scaling.table.get("short_factor")
    if not isinstance(written, list) or len(written) != scaling.pairs:
        raise InputError(f"the rotary embedding's short_factor must list {scaling.pairs} numbers")
    factors = np.array([positive("short_factor", factor) for factor in written])
    stretch = max(scaling.number("factor", scaling.context / scaling.original_context), 1)
    magnitude = math.sqrt(1 + math.log(stretch, max(scaling.original_context, 2)))
    return _rope(
        scaling.frequencies / factors, scaling.number("attention_factor", magnitude), scaling.original_context
    )


def _proportional(scaling: _Scaling) -> Rope:
    """Gemma 4 spaces its frequencies for the whole head, and then sets all but the fastest to zero."""
    is_rotated = np.arange(scaling.pairs) < int(scaling.number("partial_rotary_factor", 1) * scaling.pairs)
    return _rope(scaling.frequencies * is_rotated / scaling.number("factor", 1))


_SCALINGS: Mapping[str, Callable[[_Scaling], Rope]] = {
    "default": lambda scaling: _rope(scaling.frequencies),
    "linear": lambda scaling: _rope(scaling.frequencies / scaling.number("factor")),
    "dynamic": lambda scaling: _rope(scaling.frequencies, longest=scaling.context),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
