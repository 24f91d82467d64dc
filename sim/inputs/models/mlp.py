"""Reads a model's MLPs, dense or with experts. Every scope takes its MLPs from here."""

from collections.abc import Mapping

from ctaflow.sim.graph.decoder_spec import DenseMlp
from ctaflow.sim.graph.elementwise import ActivationKind
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.family_spec import Family
from ctaflow.sim.inputs.models.settings import ModelSettings, names_of, usable_width

_GELUS = (
    *("gelu", "gelu_new", "gelu_fast", "gelu_python"),
    *("gelu_pytorch_tanh", "gelu_accurate", "gelu-approximate"),
)
ACTIVATIONS: Mapping[str, tuple[str, ...]] = {
    "relu": ("relu",),
    "gelu": _GELUS,
    "geglu": (*_GELUS, "geglu"),
    "swiglu": ("silu", "swish", "swiglu"),
}
"""How configs spell each activation of ours. GELU's exact and tanh forms differ by under 0.0005."""


def hidden_width(settings: ModelSettings, family: Family) -> int:
    if family.is_diffusion and settings.get("hidden_size") is None:
        width = settings.count("num_attention_heads") * settings.count("attention_head_dim")
        with settings.file.at():
            return usable_width("num_attention_heads x attention_head_dim", width)
    return settings.width("hidden_size")


def activation_name(settings: ModelSettings, family: Family) -> str:
    """Returns the activation as the config spells it, less the `gated-` that T5 puts ahead of it."""
    key = settings.first_given(family.activation_keys)
    written = settings.get(key) if key else family.activation
    name = written.get("name", "") if isinstance(written, dict) else written
    return values.tidy(name)[:40].removeprefix("gated-")


def activation_kind(settings: ModelSettings, family: Family) -> ActivationKind:
    """Returns our activation with the same shapes as the model's, and notes it if the function differs."""
    name = activation_name(settings, family)
    kind: ActivationKind
    if settings.flag(family.gated):
        kind = "geglu" if "gelu" in name or "geglu" in name else "swiglu"
    else:
        kind = "relu" if "relu" in name else "gelu"
    if name not in ACTIVATIONS[kind]:
        settings.notes.append(f"The activation {name!r} is timed as {kind}, which has the same shapes.")
    return kind


def has_experts(settings: ModelSettings, family: Family) -> bool:
    """Goes by the number of experts or, if no key gives that, by whether the config has a width for them.

    A config that was typed with two widths alone keeps them, and doesn't take its family's default experts.
    """
    is_stated = settings.file.settings.keys() & names_of("num_experts")
    takes_default = settings.file.nested_in or "moe_intermediate_size" not in family.defaults
    if is_stated or (takes_default and settings.get("num_experts")):
        return settings.get("num_experts") not in (None, 0, 1, "0", "1")
    return settings.first_given(names_of("moe_intermediate_size")) is not None


def dense_mlp(settings: ModelSettings, family: Family) -> DenseMlp:
    """Returns the MLP of a layer without experts."""
    if "intermediate_size_mlp" in family.defaults:
        width = settings.width("intermediate_size_mlp")
    else:
        width = family.inner_width(settings, hidden_width(settings, family))
    bias = settings.flag(family.mlp_bias)
    return DenseMlp(width=width, activation=activation_kind(settings, family), bias=bias)


def one_expert(settings: ModelSettings, family: Family) -> DenseMlp:
    """Returns one routed expert. Families such as Mixtral give its width as `intermediate_size`."""
    if "moe_intermediate_size" in family.defaults or settings.get("moe_intermediate_size") is not None:
        width = settings.width("moe_intermediate_size")
    else:
        width = family.inner_width(settings, hidden_width(settings, family))
    bias = settings.flag(family.mlp_bias if family.expert_bias is None else family.expert_bias)
    return DenseMlp(width=width, activation=activation_kind(settings, family), bias=bias)
