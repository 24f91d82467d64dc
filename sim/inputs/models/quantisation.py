"""Reads how a checkpoint is quantised, wherever its config, or a file beside it, says so."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from ctaflow.sim import limits
from ctaflow.sim.graph.tensors import Dtype
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import exists, read_text
from ctaflow.sim.inputs.json_text import parse_json
from ctaflow.sim.inputs.models.config import CONFIG_NAMES, ConfigFile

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
_METHOD_KEYS = ("quant_method", "quant_algo", "qformat_weight", "format", "quant_type", "expert_dtype")
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "exclude")
_WIDENED = "quantised weights that are widened before they are multiplied"
_MIXED = "linear layers that are quantised to different types"


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    method: str
    """The method as the files name it, such as `awq` or `modelopt NVFP4`."""
    dtype: Dtype
    """The type of the quantised layers' operands. It is `bf16` if none of our types describes them."""
    unmodelled: str
    """Why none of our types does, as a phrase such as "integer operands". It is empty if one does."""
    targets: tuple[str, ...]
    """The names and patterns of the modules that are quantised. If empty, all linear layers are."""
    excluded: tuple[str, ...]
    """The names and patterns of the modules that are left unquantised all the same."""


def read_quantisation(file: ConfigFile) -> Quantisation | None:
    """Returns None if nothing says that the weights are quantised."""
    statements = [(key, value) for key, value in _statements(file) if "kv_cache" not in key]
    fields = [pair for key, value in statements for pair in _fields(key, value) if "kv_cache" not in pair[0]]
    if not statements or ("quant_algo", None) in fields:  # ModelOpt's null means the KV cache alone.
        return None
    names = [value for key, value in fields if key in _METHOD_KEYS and isinstance(value, str)]
    names = names or [value for _, value in statements if isinstance(value, str)]
    method = " ".join(dict.fromkeys(names))[:60] or "unnamed"
    schemes = [value for _, value in fields if isinstance(value, dict) and "weights" in value]
    types = set(map(_type_of_scheme, schemes)) or {_type_of_method(method.lower(), dict(fields))}
    found = types.pop() if len(types) == 1 else _MIXED
    dtype = next((each for each in get_args(Dtype) if each == found), None)
    targets = _listed(fields, ("targets", "quantized_layers"))
    return Quantisation(
        method=method,
        dtype=dtype or "bf16",
        unmodelled="" if dtype else f"{found} ({method})",
        targets=() if "Linear" in targets else targets,
        excluded=_listed(fields, _EXCLUSION_KEYS),
    )


def has_quantised_cache(file: ConfigFile) -> bool:
    """Returns whether the files declare a KV cache in a type narrower than 16 bits."""
    fields = (pair for key, value in _statements(file) for pair in _fields(key, value))
    return any(re.search("kv_cache_(quant|scheme|dtype)", key) and _is_on(value) for key, value in fields)


def _statements(file: ConfigFile) -> Iterator[tuple[str, Any]]:
    """Yields each top-level key that speaks of quantisation, with its value, and each such file."""
    for table in (file.settings, *file.enclosing):
        for key, value in table.items():
            is_narrow = key.endswith("dtype") and _NARROW_TYPE.search(str(value))
            if _is_on(value) and (is_narrow or _STATEMENT.fullmatch(key)):
                yield key, value
    for name in _FILES_BESIDE if file.path.name in CONFIG_NAMES else ():
        if exists(path := file.path.with_name(name)):
            yield name, parse_json(read_text(path, max_bytes=limits.MAX_CONFIG_BYTES), str(path))


def _is_on(value: object) -> bool:
    return bool(value) and not (isinstance(value, str) and values.tidy(value) in _SWITCHED_OFF)


def _fields(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields this key and every key inside its value, except those inside a scheme for the KV cache."""
    yield key, value
    for inner, item in value.items() if isinstance(value, dict) and "kv_cache" not in key else ():
        yield from _fields(inner, item)


def _listed(fields: list[tuple[str, Any]], keys: tuple[str, ...]) -> tuple[str, ...]:
    lists = (value for key, value in fields if key in keys and isinstance(value, list | dict))
    return tuple(str(name) for names in lists for name in names)


def _type_of_method(method: str, fields: Mapping[str, Any]) -> str:
    """Returns our name for the operands' type or, if we have none, a phrase that describes it."""
    is_fp4, is_fp8 = re.search("fp4|float4", method), re.search("fp8|float8", method)
    if re.search("awq|gptq|bitsandbytes|w4a(8|fp8)|a16|weight_?only", method):
        return _WIDENED
    if "mixed" in method or (is_fp4 and is_fp8):
        return _MIXED
    if not is_fp8:
        return "fp4" if is_fp4 else "a quantisation other than FP8 or FP4"
    # DeepSeek's own format says no more than `"dtype": "fp8"`, and has scales for blocks.
    has_blocks = fields.get("weight_block_size") or re.search("mxfp8|fp8_pb", method)
    return "fp8_block" if has_blocks or fields.get("dtype") == "fp8" else "fp8"


def _type_of_scheme(scheme: Mapping[str, Any]) -> str:
    """Does as `_type_of_method` for one group of layers, as compressed-tensors and ModelOpt describe it."""
    weights, inputs = scheme["weights"], scheme.get("input_activations")
    if not (isinstance(weights, dict) and isinstance(inputs, dict)):
        return _WIDENED
    if weights.get("num_bits") != inputs.get("num_bits"):
        return _WIDENED
    if not weights.get("type") == inputs.get("type") == "float":
        return "integer operands"
    if weights.get("num_bits") == 8:
        return "fp8_block" if weights.get("strategy") in ("block", "group") else "fp8"
    return "fp4" if weights.get("num_bits") == 4 else "a quantisation other than FP8 or FP4"
