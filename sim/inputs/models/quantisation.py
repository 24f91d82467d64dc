"""How a model is quantised, wherever its config, or a file beside it, says so."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.graph.tensors import Dtype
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
_METHOD_KEYS = ("quant_method", "quant_algo", "qformat_weight", "format", "quant_type")
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "exclude")
_WHOLE_ATTENTION = re.compile(r"(?:\.(\d+)|\*)\W*(?:self_attn|attention)\W*(?:$|q_proj|q_a_proj|qkv_proj|wq)")


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    method: str
    """As the files name it, such as `awq` or `modelopt NVFP4`."""
    dtype: Dtype
    """Of the operands. It is `bf16` for integers, and where weights are widened before they are used."""
    excluded: tuple[str, ...]
    """Names and patterns of the modules that stay as they were."""

    def spares_attention(self, layers: int) -> bool:
        """Whether that of most layers is excluded, by a pattern or layer by layer."""
        names = (name for name in self.excluded if not re.search("vis(ion|ual)|audio|mtp", name))
        spared = {found[1] for name in names if (found := _WHOLE_ATTENTION.search(name))}
        return None in spared or len(spared) > layers / 2


def read_quantisation(file: ConfigFile) -> Quantisation | None:
    if not (statements := list(_statements(file))):
        return None
    fields = [pair for key, value in statements for pair in _fields(key, value)]
    names = [value for key, value in fields if key in _METHOD_KEYS and isinstance(value, str)]
    names = names or [value for _, value in statements if isinstance(value, str)]
    method = " ".join(dict.fromkeys(names))[:60] or "unnamed"
    excluded = (
        name for key, value in fields if key in _EXCLUSION_KEYS and isinstance(value, list) for name in value
    )
    return Quantisation(
        method=method, dtype=_dtype(method.lower(), fields), excluded=tuple(map(str, excluded))
    )


def _statements(file: ConfigFile) -> Iterator[tuple[str, Any]]:
    for table in (file.settings, *file.enclosing):
        for key, value in table.items():
            is_narrow = key.endswith("dtype") and "cache" not in key and _NARROW_TYPE.search(str(value))
            if value and (is_narrow or _STATEMENT.fullmatch(key)):
                yield key, value
    for name in _FILES_BESIDE if file.path.name in CONFIG_NAMES else ():
        if exists(path := file.path.with_name(name)):
            yield name, parse_json(read_text(path, max_bytes=limits.MAX_CONFIG_BYTES), str(path))


def _fields(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Every key at any depth, but for those of the KV cache."""
    if "kv_cache" not in key:
        yield key, value
        for inner, item in value.items() if isinstance(value, dict) else ():
            yield from _fields(inner, item)


def _dtype(method: str, fields: list[tuple[str, Any]]) -> Dtype:
    given = {key: value for key, value in fields if value}
    schemes = [value for _, value in fields if isinstance(value, dict) and "weights" in value]
    if schemes:
        dtypes = set(map(_scheme_dtype, schemes))
        return dtypes.pop() if len(dtypes) == 1 else "bf16"
    if re.search("awq|gptq|bitsandbytes|mixed|a16|weight_?only", method):
        return "bf16"
    if re.search("fp4|float4", method):
        return "fp4"
    if not re.search("fp8|float8", method):
        return "bf16"
    # DeepSeek's own format says no more than `"dtype": "fp8"`, and has scales for blocks.
    has_blocks = (
        "weight_block_size" in given or re.search("mxfp8|fp8_pb", method) or given.get("dtype") == "fp8"
    )
    return "fp8_block" if has_blocks else "fp8"


def _scheme_dtype(scheme: Mapping[str, Any]) -> Dtype:
    """Of one group of layers, as compressed-tensors and ModelOpt describe it."""
    weights, inputs = scheme["weights"], scheme.get("input_activations")
    if not all(isinstance(side, dict) and side.get("type") == "float" for side in (weights, inputs)):
        return "bf16"
    bits = weights.get("num_bits"), scheme["input_activations"].get("num_bits")
    if bits == (8, 8):
        return "fp8_block" if weights.get("strategy") in ("block", "group") else "fp8"
    return "fp4" if bits == (4, 4) else "bf16"
