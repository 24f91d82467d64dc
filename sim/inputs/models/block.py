"""Makes the Workload of `--scope mlp`: one of a model's MLPs, with its norm and residual.

This needs far less of a config than a whole decoder does, so it also serves encoders, diffusion transformers
and, with a note on what was guessed, unknown families.
"""

import difflib
import re
from dataclasses import replace

from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.elementwise import GATED, ActivationKind
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models import families, mlp
from ctaflow.sim.inputs.models.config import ConfigFile
from ctaflow.sim.inputs.models.expert_keys import check_unread_keys
from ctaflow.sim.inputs.models.family_spec import Family
from ctaflow.sim.inputs.models.quantisation import read_quantisation
from ctaflow.sim.inputs.models.settings import USUAL_NAMES, ModelSettings, names_of

_BESIDE_ONE_EXPERT = re.compile(r"share|moe_layer|expert_layer|first_k_dense")
"""The keys that describe shared experts and dense layers, neither of which changes a routed expert."""


def read_block(file: ConfigFile, activation: ActivationKind | None) -> Workload:
    """Returns the dense MLP or, if the model has experts, one of those. `activation` replaces its own."""
    with file.at("model_type"):
        name, family, guesses = _family(file, activation)
    settings = ModelSettings(file, family.defaults, guesses)
    outer, is_expert = mlp.hidden_width(settings, family), mlp.has_experts(settings, family)
    block = mlp.one_expert(settings, family) if is_expert else mlp.dense_mlp(settings, family)
    if is_expert:
        settings.notes.append(_one_expert_note(settings, block.width))
        if settings.get("moe_intermediate_size") and settings.get("moe_latent_size"):
            settings.notes.append(f"The projections between {outer} and the experts' width are left out.")
            outer = settings.width("moe_latent_size")
    unused = [key for key in file.settings if is_expert and _BESIDE_ONE_EXPERT.search(key)]
    check_unread_keys(settings, (*names_of("moe_intermediate_size"), *unused), block.width)
    if activation not in (None, block.activation):
        settings.notes.append(
            f"The model's activation is {block.activation}; {activation} is used, as asked."
        )
    if quantisation := read_quantisation(file, has_experts=is_expert):
        unless = "" if quantisation.dtype == "bf16" else f", unless dtype {quantisation.dtype} asks for it"
        settings.notes.append(f"The model's quantisation ({quantisation.method}) is left out{unless}.")
    if family.is_diffusion:
        settings.notes.append("The timestep's shift, scale and gate round the MLP are left out.")
    summary = (
        f"Read {file.described(name)} as {outer}-{block.width}-{outer}, {block.activation}, "
        f"{'with' if block.bias else 'no'} bias, {'RMS' if family.norm == 'rms' else 'layer'} norm "
        "and a residual. Attention is left out."
    )
    return Workload(
        dims=(outer, block.width, outer),
        activation=activation or block.activation,
        bias=block.bias,
        norm=family.norm,
        residual=True,
        config_notes=(summary, *settings.all_notes()),
        one_expert=is_expert,
        published_dtype=quantisation.dtype if quantisation else "bf16",
    )


def _one_expert_note(settings: ModelSettings, width: int) -> str:
    config, count = settings.file.settings, settings.get("num_experts")
    among = f" of {values.shown(count)}" if count else ""
    note = f"This is one expert{among}, given every token: routing and the other experts are left out."
    if shared := [
        config[key] for key in config if re.search(r"shared\w*_intermediate_size$", key) and config[key]
    ]:
        note += f" So is the shared expert, of width {values.shown(shared[0])}."
    dense = settings.first_given((*names_of("intermediate_size_mlp"), *names_of("intermediate_size")))
    if dense and values.tidy(config[dense]) != str(width):
        note += f" Any dense layers, of width {values.shown(config[dense])}, are left out too."
    return note


def _family(file: ConfigFile, activation: ActivationKind | None) -> tuple[str, Family, list[str]]:
    """Returns the family's name, its entry, and a note if the entry had to be guessed."""
    config = file.settings
    name, *classes = families.named_in(config)
    stem = re.sub(r"(Transformer)?(\dD)?Model$", "", str(config.get("_class_name", "")).strip(), flags=re.I)
    for written, is_diffusion in (*((each, False) for each in (name, *classes)), (stem, True)):
        if found := families.find(written, config, is_diffusion=is_diffusion):
            return *found, []
    if not name and not any(USUAL_NAMES.get(key) in ("hidden_size", "intermediate_size") for key in config):
        if stem:
            kind = values.shown(config["_class_name"])
            raise InputError(f"the MLP of the class {kind} is unknown. Give its widths with --dims")
        raise InputError(
            "this names neither a model_type nor a width. Give the config of the model itself, "
            "not that of an adapter or a tokenizer, or give the widths with --dims"
        )
    close = difflib.get_close_matches(name, families.FAMILIES, n=1, cutoff=0.8)
    what = f"The family {name!r} is unknown" if name else "The config has no model_type"
    what += f" (did you mean {close[0]!r}?)" if close else ""
    written = activation or mlp.activation_name(ModelSettings(file, {}), Family(activation=""))
    if not written:
        raise InputError(
            f"{what}, and no activation is named, so nothing says whether its MLP is gated. "
            "Say so with --activation swiglu, geglu, gelu or relu"
        )
    if activation:
        gated, note = activation in GATED, "its gating is taken from the activation that was asked for."
    else:
        gated, ground = _guess_gating(name, written)
        note = (
            f"its MLP is assumed {'' if gated else 'not '}to be gated, {ground}. If not, give --activation."
        )
    guess = replace(families.SWIGLU if gated else families.BERT, activation=written, activation_keys=())
    return name or "it", guess, [f"{what}, so {note}"]


def _guess_gating(model_type: str, activation: str) -> tuple[bool, str]:
    """Goes by the known families of the same stem, as Gemma is for `gemma9`, or else by the activation."""
    stem = re.split("[^a-z]", model_type)[0]
    gatings = {each.gated for name, each in families.FAMILIES.items() if re.split("[^a-z]", name)[0] == stem}
    if gatings in ({True}, {False}):
        return gatings == {True}, "like the families of similar name"
    return bool(re.search("silu|swish|glu", activation)), f"from the activation {activation!r}"
