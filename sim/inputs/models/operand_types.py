"""Gives each projection of a Decoder the type that its checkpoint states, and the KV cache its type too."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from statistics import mode

from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.decoder import decoder_graph
from ctaflow.sim.graph.decoder_spec import Decoder, DecoderLayer
from ctaflow.sim.graph.precision import LayerTypes, LinearType, Precision
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.config import ConfigFile
from ctaflow.sim.inputs.models.module_names import matcher
from ctaflow.sim.inputs.models.quantisation import (
    Quantisation,
    quantises_logits,
    read_cache_bits,
    read_quantisation,
)

_NEVER_QUANTISED = "self_attn.indexer.weights_proj"


def with_types(decoder: Decoder, file: ConfigFile, notes: list[str], chosen: Collection[str]) -> Decoder:
    """Refuses a scheme that isn't modelled, unless the caller has `chosen` the `dtype` or the `kv_dtype`."""

    def leave_out(part: str, setting: str) -> None:
        if setting not in chosen:
            with file.at():
                raise InputError(
                    f"this checkpoint has {part}, which ctaflow doesn't model. "
                    f"To time the same shapes in a type that it has, give --{setting.replace('_', '-')}"
                )
        notes.append(f"The checkpoint has {part}. That is left out of its time and its size.")

    if (found := read_quantisation(file, has_experts=decoder.has_experts)) is None:
        stored = values.tidy(file.settings.get("dtype") or file.settings.get("torch_dtype"))
        if stored in ("float16", "float32"):
            notes.append(f"Its weights are stored as {stored}, and are timed as BF16.")
    else:
        with file.at():
            typed = _typed(decoder, found)
        if typed is None:
            leave_out(f"a quantisation whose types or modules are unknown ({found.method})", "dtype")
        else:
            decoder, more = typed
            notes += more
            if quantises_logits(file):
                notes.append("It also quantises lm_head, which is sized and timed as BF16 all the same.")
    if (bits := read_cache_bits(file)) == 8:
        notes.append("It states a KV cache of 8 bits, which is read as kv_dtype fp8.")
        return replace(decoder, kv_dtype="fp8")
    if bits < 16:
        leave_out(f"a KV cache of {bits or 'an unknown number of'} bits", "kv_dtype")
    return decoder


@lru_cache(maxsize=16)
def _typed(decoder: Decoder, found: Quantisation) -> tuple[Decoder, tuple[str, ...]] | None:
    """Returns the decoder with its types and the notes on them, or None if the rules can't be followed."""
    tests = [(rule.type, None if rule.modules is None else matcher(rule.modules)) for rule in found.rules]
    layers, sizes = [], Counter[LinearType]()
    for index, layer in enumerate(decoder.layers):
        types = {}
        for name, size in _projections(layer, decoder.hidden).items():
            named = (each for each, names in tests if names is None or names(f"layers.{index}.{name}"))
            if (own := LinearType() if name == _NEVER_QUANTISED else next(named, LinearType())) is None:
                return None
            types[name] = own
            sizes += Counter({own: size * (name != _NEVER_QUANTISED)})
        usual = mode(types.values())
        others = tuple((name, own) for name, own in types.items() if own != usual)
        layers.append(replace(layer, types=LayerTypes(usual, others)))
    if not (quantised := [each for each, _ in sizes.most_common() if each.stored != BF16]):
        return None
    return replace(decoder, layers=tuple(layers), dtype=quantised[0].dtype), _notes(found.method, sizes)


@lru_cache(maxsize=16)
def _projections(layer: DecoderLayer, hidden: int) -> dict[str, int]:
    """Returns the number of weights in each of a layer's projections. The router is never quantised."""
    alone = Decoder(family="", hidden=hidden, vocabulary=1, tied=True, layers=(layer,), epsilon=1)
    graph = decoder_graph(
        alone, range(1), whole=False, precision=Precision("bf16", "bf16", "bf16"), routing="even"
    )
    matrices = (weight for weight in graph.weights.values() if weight.kind in ("matrix", "experts"))
    sizes = {
        each.name.removeprefix("model.layers.0.").removesuffix(".weight"): each.size for each in matrices
    }
    return {name: size for name, size in sizes.items() if name != "mlp.gate"}


def _notes(method: str, sizes: Counter[LinearType]) -> tuple[str, ...]:
    by_name = Counter[str]()
    for each, size in sizes.items():
        by_name[each.dtype] += size
    if len(by_name) == 1:
        notes = [f"Its quantisation ({method}) is read as {next(iter(by_name))}."]
    else:
        shares = ", ".join(f"{size / sizes.total():.2%} in {name}" for name, size in by_name.most_common())
        notes = [
            f"Its quantisation ({method}) is read module by module. Of the projections' weights, {shares}."
        ]
    if any(each.stored.name == "int8" and each.operand != BF16 for each in sizes):
        notes.append("INT8 is timed as FP8, which has the same bytes and on most GPUs the same peak.")
    return tuple(notes)
