"""Reads how a checkpoint is quantised, wherever its config, or a file beside it, says so."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from ctaflow.sim import limits
from ctaflow.sim.graph.precision import LINEAR_TYPES, LinearType
from ctaflow.sim.graph.tensors import Dtype
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import exists, read_text
from ctaflow.sim.inputs.json_text import JsonObject, parse_json
from ctaflow.sim.inputs.models import schemes
from ctaflow.sim.inputs.models.config import CONFIG_NAMES, ConfigFile

Fields: TypeAlias = list[tuple[str, Any]]

_FILES_BESIDE = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
_STATEMENT = re.compile(
    r"(\w+_)?quant(i[sz](e|ation))?(_(config|cfg|bits?|method|type|algo))?|compression_config|load_in_\dbit"
)
_NARROW_TYPE = re.compile(r"(fp|float|int)[48]", re.IGNORECASE)
_SWITCHED_OFF = ("none", "false", "auto", "bf16", "bfloat16", "fp16", "float16")
_METHOD_KEYS = ("quant_method", "quant_algo", "qformat_weight", "format", "quant_type")
_EXCLUSION_KEYS = (
    *("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "exclude"),
    *("llm_int8_skip_modules", "skip_modules"),
)
_TABLES_BY_MODULE = ("quantized_layers", "extra_config", "dynamic", "layer_quant_config")
"""These tables give single modules a scheme of their own: in ModelOpt, AutoRound, GPTQModel and Quark."""
_ROUTED_EXPERTS = ("experts",)


class Rule(NamedTuple):
    """Gives some modules a type, which is None if none of ours describes their scheme."""

    type: LinearType | None
    modules: tuple[str, ...] | None = None
    """Their names and patterns, or None for all linear layers."""


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    method: str
    """The method as the files name it, such as `awq` or `modelopt NVFP4`."""
    rules: tuple[Rule, ...]
    """The first rule that names a module decides its type. A module that none names is BF16."""

    @property
    def dtype(self) -> Dtype:
        """The type of the most general rule, or `bf16` if none of our types describes that."""
        last = self.rules[-1].type
        return last.dtype if last else "bf16"


def read_quantisation(file: ConfigFile, *, has_experts: bool) -> Quantisation | None:
    """Returns None if nothing says that the weights are quantised."""
    statements = [(key, value) for key, value in _statements(file) if "kv_cache" not in key]
    pairs = [pair for key, value in statements for pair in _fields(key, value) if "kv_cache" not in pair[0]]
    if not statements or _is_of_cache_alone(pairs):
        return None
    names = [value for key, value in pairs if key in _METHOD_KEYS and isinstance(value, str)]
    names = names or [value for key, value in statements if isinstance(value, str) and key != "expert_dtype"]
    method = " ".join(dict.fromkeys(names))[:60] or "unnamed"
    excluded = Rule(LinearType(), _listed(pairs, _EXCLUSION_KEYS))
    rules = [*_by_module(method.lower(), pairs), *_general(method.lower(), pairs, has_experts)]
    return Quantisation(
        method=method, rules=(excluded, *sorted(rules, key=lambda rule: rule.modules is None))
    )


def read_cache_bits(file: ConfigFile) -> int:
    """Returns the bits of each value in the KV cache, or 0 if its quantisation doesn't say."""
    for key, value in (pair for statement in _statements(file) for pair in _fields(*statement)):
        # AutoFP8 says only how its FP8 cache is scaled, and Quark only which projections share the scale.
        if (key, value) == ("kv_cache_scheme", "static") or (key == "kv_cache_group" and value):
            return 8
        if re.search("kv_cache_(quant|scheme|dtype)", key) and _is_on(value):
            bits = re.search(r"(?:fp|float|int|num_bits\W+)(\d{1,2})", str(value).lower())
            return int(bits[1]) if bits else 0
    return 16


def quantises_logits(file: ConfigFile) -> bool:
    """Whether the quantisation says outright that it covers `lm_head`, as GPTQ's and ModelOpt's may."""
    pairs = [pair for statement in _statements(file) for pair in _fields(*statement)]
    tables = (value for key, value in pairs if key == "quantized_layers" and isinstance(value, dict))
    named = (*_listed(pairs, ("targets",)), *(name for table in tables for name in table))
    return ("lm_head", True) in pairs or any("lm_head" in name for name in named)


def _is_of_cache_alone(pairs: Fields) -> bool:
    """ModelOpt then has a null algorithm, and compressed-tensors no group with weights."""
    fields = dict(pairs)
    is_dense = fields.get("quant_method") == "compressed-tensors" and fields.get("format") == "dense"
    return ("quant_algo", None) in pairs or (
        is_dense and not any(key == "weights" and value for key, value in pairs)
    )


def _general(method: str, pairs: Fields, has_experts: bool) -> Iterator[Rule]:
    fields = dict(pairs)
    if fields.get("quantized_layers") and isinstance(fields["quantized_layers"], dict):
        return  # ModelOpt lists every module that it quantises.
    if isinstance(fields.get("expert_dtype"), str):
        yield Rule(schemes.of_method(fields["expert_dtype"].lower(), {"group_size": 32}), _ROUTED_EXPERTS)
    if groups := [value for _, value in pairs if isinstance(value, dict) and "weights" in value]:
        for group in groups:
            targets = _listed(list(group.items()), ("targets",))
            yield Rule(schemes.of_group(group), None if "Linear" in targets else targets or None)
    elif isinstance(fields.get("global_quant_config"), dict):
        yield Rule(schemes.of_quark(fields["global_quant_config"]))
    elif method == "mxfp4" and has_experts:  # The config of gpt-oss needn't say that the rest is BF16.
        yield Rule(schemes.of_method(method, fields), _ROUTED_EXPERTS)
    elif method == "w4afp8" and has_experts:  # SGLang's method leaves the rest as DeepSeek publishes it.
        yield from (Rule(schemes.of_method(method, fields), _ROUTED_EXPERTS), Rule(LINEAR_TYPES["fp8_block"]))
    else:
        targets = _listed(pairs, ("modules_in_block_to_quantize", "quantized_layers"))
        yield Rule(schemes.of_method(method, fields), targets or None)


def _by_module(method: str, pairs: Fields) -> Iterator[Rule]:
    """Yields a rule for each type that single modules are given. Their settings override the general ones."""
    general, modules = dict(pairs), defaultdict(list)
    tables = [(key, value) for key, value in pairs if key in _TABLES_BY_MODULE and isinstance(value, dict)]
    tables.append(
        ("", {key: value for key, value in pairs if "." in key and key not in _FILES_BESIDE})
    )  # MLX puts them among the rest.
    for key, table in tables:
        for respelt, own in table.items():
            name = table.written[respelt] if isinstance(table, JsonObject) else respelt
            if own is False or name.startswith("-:"):
                found: LinearType | None = LinearType()
            elif not isinstance(own, dict):
                continue
            elif key == "layer_quant_config":
                found = schemes.of_quark(own)
            elif "quant_algo" in own:
                found = schemes.of_method(str(own["quant_algo"]).lower(), own)
            else:
                found = schemes.of_method(method, general | own)
            is_regex = key == "dynamic" or (key == "extra_config" and ".*" in name)
            modules[found].append(f"re:{re.sub('^[+-]:', '', name)}" if is_regex else name)
    return (Rule(found, tuple(names)) for found, names in modules.items())


def _statements(file: ConfigFile) -> Fields:
    """Returns the statements about quantisation that hold.

    ModelOpt quantises published checkpoints anew, and may leave their own statement in the config.
    """
    found = [(key, value, dict(_fields(key, value))) for key, value in _all_statements(file)]
    is_anew = any(fields.get("quant_algo") for _, _, fields in found)
    return [
        (key, value)
        for key, value, fields in found
        if not is_anew or "quant_algo" in fields or "quant_method" not in fields
    ]


def _all_statements(file: ConfigFile) -> Iterator[tuple[str, Any]]:
    """Yields each top-level key that speaks of quantisation, with its value, and each such file."""
    for table in (file.settings, *file.enclosing):
        for key, value in table.items():
            is_narrow = key.endswith("dtype") and _NARROW_TYPE.search(str(value))
            if _is_on(value) and (is_narrow or _STATEMENT.fullmatch(key)):
                yield key, value
    # Where many models share a folder, each one's files have its name in front, as in `llama_config.json`.
    own = file.path.name
    prefixes = [own.removesuffix(usual) for usual in CONFIG_NAMES if own.endswith(usual)]
    for prefix, name in product(prefixes, _FILES_BESIDE):
        if exists(path := file.path.with_name(prefix + name)):
            yield name, parse_json(read_text(path, max_bytes=limits.MAX_CONFIG_BYTES), str(path))


def _is_on(value: object) -> bool:
    return bool(value) and not (isinstance(value, str) and values.tidy(value) in _SWITCHED_OFF)


def _fields(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields this key and every key inside its value, but none inside the cache's or a module's scheme."""
    yield key, value
    is_closed = "kv_cache" in key or key in _TABLES_BY_MODULE or ("." in key and key not in _FILES_BESIDE)
    for inner, item in value.items() if isinstance(value, dict) and not is_closed else ():
        yield from _fields(inner, item)


def _listed(pairs: Fields, keys: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names in the lists under these keys. GPTQ nests its lists."""
    items = (item for key, value in pairs if key in keys and isinstance(value, list) for item in value)
    return tuple(str(name) for item in items for name in (item if isinstance(item, list) else [item]))
