"""Reads a whole decoder from a config, or refuses it by the name of what isn't modelled."""

import re
from collections import Counter
from functools import cache, partial

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.graph.decoder_spec import (
    Decoder,
    DecoderLayer,
    DenseMlp,
    ExpertMlp,
    GroupedHeads,
    LatentHeads,
)
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.inputs.models import families, mlp, own_formats
from ctaflow.sim.inputs.models.config import ConfigFile, read_config
from ctaflow.sim.inputs.models.expert_keys import check_unread_keys
from ctaflow.sim.inputs.models.family_spec import Family
from ctaflow.sim.inputs.models.operand_types import with_operand_type
from ctaflow.sim.inputs.models.rope import longest_prompt, read_rope
from ctaflow.sim.inputs.models.settings import USUAL_NAMES, ModelSettings, names_of
from ctaflow.sim.inputs.models.unmodelled import unmodelled_part, why_unknown

_HINT = "--scope mlp reads one MLP block alone"
_DECODERS = {values.fold(name): name for name, family in families.FAMILIES.items() if family.is_decoder}
_LARGEST_HEAD = 4096
_PART_OF_EXPERTS = re.compile(r"^num_experts$|^moe_intermediate_size$|shared?_(expert|inter)")


def read_decoder(path_or_name: PathLike, *, or_nearest: bool = False) -> tuple[Decoder, tuple[str, ...]]:
    """Returns the architecture of a model, named as for `load_model`, and the notes on its reading.

    A quantisation that isn't modelled is refused, unless `or_nearest` says that the caller chooses the type.
    """
    file = own_formats.translated(read_config(path_or_name))
    with file.at():
        name = _family_name(file)
    reader = _Reader(file, families.FAMILIES[name])
    decoder = with_operand_type(reader.decoder(name), file, reader.notes, or_nearest=or_nearest)
    return decoder, (_summary(file, decoder), *reader.settings.all_notes())


def _family_name(file: ConfigFile) -> str:
    """Returns the name of the config's family, and refuses the config unless whole layers are modelled."""
    if part := unmodelled_part(file):
        raise InputError(f"this model has {part}, which ctaflow doesn't model. {_HINT}")
    written, *classes = families.named_in(file.settings)
    written = written or next(iter(classes), "")
    if not written:
        raise InputError(f"this names no model_type, so nothing says how its layers are built. {_HINT}")
    if (name := _decoder_named(written)) is None:
        raise InputError(
            f"whole layers of the family {written!r} aren't modelled{why_unknown(file.settings)}. {_HINT}. "
            f"Whole layers are modelled for: {', '.join(sorted(_DECODERS.values()))}"
        )
    # A class from the model's own code may be anything, whichever family's config it borrows.
    code = file.settings.get("auto_map")
    if isinstance(code, dict) and (entry := code.get("auto_model_for_causal_lm")):
        classes.append(str(entry).rpartition(".")[2].partition("For")[0])
    for own in classes if code else ():
        if families.FAMILIES.get(_decoder_named(own) or "") is not families.FAMILIES[name]:
            raise InputError(
                f"this {name} model has code of its own, {own[:60]}, which isn't modelled. {_HINT}"
            )
    return name


def _decoder_named(written: str) -> str | None:
    return _DECODERS.get(values.fold(written).removesuffix("text"))


class _Reader:
    """Builds a Decoder layer by layer, from one config and the entry of its family."""

    def __init__(self, file: ConfigFile, family: Family) -> None:
        self.file, self.family = file, family
        self.settings = ModelSettings(file, family.defaults)
        self.notes = self.settings.notes
        self._rope = cache(partial(read_rope, self.settings, family))

    def decoder(self, name: str) -> Decoder:
        settings = self.settings
        count = settings.count("num_hidden_layers", limits.MAX_BLOCKS)
        decoder = Decoder(
            family=name,
            hidden=settings.width("hidden_size"),
            vocabulary=settings.count("vocab_size"),
            tied=self._is_tied(),
            layers=tuple(DecoderLayer(self._attention(layer), self._mlp(layer)) for layer in range(count)),
            epsilon=settings.number("rms_norm_eps"),
            max_tokens=longest_prompt(settings, self.family),
            post_norms=self.family.post_norms,
            predicted_only=self._predicted_only(),
        )
        self._check_experts(decoder)
        self._note_what_is_left_out()
        return decoder

    def _is_tied(self) -> bool:
        """Reads `tie_word_embeddings`, which a multimodal config may hold outside its language model."""
        for table in (self.file.settings, *self.file.enclosing):
            if (tied := table.get("tie_word_embeddings")) is not None:
                with self.file.at("tie_word_embeddings"):
                    return values.flag("tie_word_embeddings", tied)
        return self.settings.flag("tie_word_embeddings")

    def _attention(self, layer: int) -> GroupedHeads | LatentHeads:
        settings, family = self.settings, self.family
        heads, (layer_type, window) = settings.count("num_attention_heads"), self._window(layer)
        if family.latent_attention:
            rope_dim = settings.count("qk_rope_head_dim", _LARGEST_HEAD)
            return LatentHeads(
                heads=heads,
                query_rank=settings.width("q_lora_rank") if settings.count_or_zero("q_lora_rank") else None,
                kv_rank=settings.width("kv_lora_rank"),
                plain_dim=settings.count("qk_nope_head_dim", _LARGEST_HEAD),
                rope_dim=rope_dim,
                value_dim=settings.count("v_head_dim", _LARGEST_HEAD),
                rope=self._rope(rope_dim, layer_type),
            )
        kv_heads = settings.count_or_zero("num_key_value_heads") or heads
        head_dim = settings.count_or_zero("head_dim") or settings.width("hidden_size") // heads
        with self.file.at("num_attention_heads"):
            if heads % kv_heads:
                raise InputError(
                    f"{heads} attention heads can't share num_key_value_heads = {kv_heads} evenly"
                )
            check_count("a head's size", head_dim, _LARGEST_HEAD)
        has_rope = family.has_rope(settings, layer)
        return GroupedHeads(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rope=self._rope(head_dim, layer_type) if has_rope else None,
            scale=family.scale(settings) if family.scale else head_dim**-0.5,
            qkv_bias=settings.flag(family.qkv_bias),
            output_bias=settings.flag(family.output_bias),
            head_norm=has_rope and settings.flag(family.head_norm),
            window=window,
            chunked=bool(window and family.windows and family.windows.chunked),
        )

    def _window(self, layer: int) -> tuple[str, int | None]:
        """Returns the layer's type, in the words of `layer_types`, and the size of its window if any."""
        settings, windows = self.settings, self.family.windows
        windowed, size, kind = "sliding_attention", 0, "full_attention"
        if windows and windows.chunked:
            windowed, size = "chunked_attention", settings.count_or_zero("attention_chunk_size")
        elif windows and settings.flag(windows.switch):
            size = settings.count_or_zero("sliding_window")
        written = settings.of_layer("layer_types", layer)
        if written is not None and windows and windows.follow_layer_types:
            kind = windowed if values.tidy(written) == windowed else kind
        elif windows and size and windows.layers(settings, layer):
            kind = windowed
        if written is not None and values.tidy(written) != kind:
            with self.file.at("layer_types"):
                raise InputError(
                    f"layer {layer} is {values.shown(written)}, which isn't modelled in this family. {_HINT}"
                )
        return kind, size if size and kind == windowed else None

    def _mlp(self, layer: int) -> DenseMlp | ExpertMlp:
        settings, family = self.settings, self.family
        count = settings.count_or_zero("num_experts") if family.has_experts else 0
        if not (count and family.has_experts and family.has_experts(settings, layer)):
            return mlp.dense_mlp(settings, family)
        expert = mlp.one_expert(settings, family)
        shared = family.shared_experts or settings.count_or_zero("n_shared_experts")
        return ExpertMlp(
            experts=count,
            top_k=settings.count("num_experts_per_tok", count),
            width=expert.width,
            activation=expert.activation,
            bias=expert.bias,
            shared_width=settings.count_or_zero("shared_expert_intermediate_size") or shared * expert.width,
        )

    def _predicted_only(self) -> tuple[str, ...]:
        settings, family, parts = self.settings, self.family, []
        for part, key in family.predicted_only.items():
            value = key if isinstance(key, bool) else settings.get(key)
            if value is True or value not in (None, 0, 1):
                parts.append(part)
        name = mlp.activation_name(settings, family)
        if name not in mlp.ACTIVATIONS[mlp.activation_kind(settings, family)]:
            parts.append(f"the activation {name}")
        return tuple(parts)

    def _check_experts(self, decoder: Decoder) -> None:
        """Refuses experts that the family doesn't have, since the model's own code may still build them."""
        mlps = [layer.mlp for layer in decoder.layers if isinstance(layer.mlp, ExpertMlp)]
        if self.family.has_experts and not mlps:
            return
        for key, value in self.file.settings.items():
            usual = USUAL_NAMES.get(key, key)
            is_set = value and _PART_OF_EXPERTS.search(usual)
            if is_set and (usual not in self.family.defaults or value != self.settings.get(usual)):
                with self.file.at(key):
                    raise InputError(f"{key} is set, but a {decoder.family} model has no such part. {_HINT}")
        known = [name for key in self.family.defaults for name in names_of(key)]
        check_unread_keys(self.settings, known, (mlps[0] if mlps else decoder.layers[0].mlp).width)

    def _note_what_is_left_out(self) -> None:
        config = self.file.settings
        if config.get("sliding_window") and not self.family.windows:
            self.notes.append("sliding_window is left out, since this family's attention has no window.")
        if config.get("num_nextn_predict_layers"):
            self.notes.append("The layers that draft further tokens are left out.")
        if re.search(r"For(?!CausalLM|ConditionalGeneration)[A-Z]", str(config.get("architectures"))):
            self.notes.append("It is read as a language model, with logits in place of its own head.")
        if self.file.nested_in or config.get("vision_config") or config.get("vision_encoder"):
            self.notes.append("Only the language model is read, and the prompt is taken to be text.")


def _summary(file: ConfigFile, decoder: Decoder) -> str:
    attention = decoder.layers[0].attention
    if isinstance(attention, LatentHeads):
        cached = attention.kv_rank + attention.rope_dim
        parts = [f"{attention.heads} heads of latent attention that cache {cached} values"]
    else:
        parts = [f"{attention.heads} heads of {attention.head_dim} on {attention.kv_heads} KV heads"]
    heads = [layer.attention for layer in decoder.layers if isinstance(layer.attention, GroupedHeads)]
    if windowed := [each for each in heads if each.window]:
        kind = "chunks" if windowed[0].chunked else "a window"
        parts.append(f"{kind} of {windowed[0].window} in {len(windowed)} of them")
    for each, layers in Counter(layer.mlp for layer in decoder.layers).items():
        text = f"an MLP of {each.width}"
        if isinstance(each, ExpertMlp):
            text = f"{each.top_k} of {each.experts} experts of {each.width}"
            text += f" and a shared {each.shared_width}" if each.shared_width else ""
        parts.append(text if layers == len(decoder.layers) else f"{text} in {layers} of them")
    return (
        f"Read {file.described(decoder.family)} as {len(decoder.layers)} layers of width {decoder.hidden}, "
        f"with {', '.join(parts)}, and a vocabulary of {decoder.vocabulary}."
    )
