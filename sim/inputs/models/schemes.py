"""Turns each tool's description of a quantisation scheme into the type of a linear layer.

Every function returns None for a scheme that none of our types describes.
"""

import re
from collections.abc import Mapping
from typing import Any

from ctaflow.sim.graph.precision import LINEAR_TYPES, MXFP4, MXFP8, LinearType, integers
from ctaflow.sim.graph.tensors import BF16, FP4, FP8, FP8_BLOCK, ElementType

_USUAL_GROUP = 128
_BITSANDBYTES_BLOCK = 64


def of_method(method: str, fields: Mapping[str, Any]) -> LinearType | None:
    """Reads a scheme that is given by name, such as `awq` or `W4A8_NVFP4_FP8`, with settings beside it."""
    if "bitsandbytes" in method or fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        if fields.get("load_in_8bit"):
            return LINEAR_TYPES["w8a16"]
        scale_bytes = 1 if fields.get("bnb_4bit_use_double_quant") else 4
        return LinearType(BF16, ElementType("nf4", 0.5, _BITSANDBYTES_BLOCK, scale_bytes))
    if microscaled := re.match(r"(mx|nv)_?fp", str(fields.get("data_type") or fields.get("mode"))):
        # AutoRound and MLX name the format beside the method, and leave activations alone unless they say so.
        is_weight_only = (_number(fields, "act_bits") or 16) >= 16
        bits = _number(fields, "bits") or 4
        method = method if bits >= 16 else f"{microscaled[1]}fp{bits}{' weight_only' * is_weight_only}"
    if (stored := _stored_by_name(method, fields)) is None:
        return None
    if stored == BF16:
        return LinearType()
    if re.search("w4a(8|fp8)", method):
        return LinearType(FP8, stored)
    is_integer = stored.name.startswith("int")
    if re.search("a16|weight_?only", method) or (is_integer and not re.search("w8a8|_sq|smooth", method)):
        return LinearType(BF16, stored)
    return _multiplied_as_stored(stored)


def _stored_by_name(method: str, fields: Mapping[str, Any]) -> ElementType | None:
    if re.search("fp4|float4", method):
        return MXFP4 if "mxfp4" in method or _group(fields) == MXFP4.block else FP4
    if "mxfp8" in method:
        return MXFP8
    named_bits = re.search(r"(?:w|int)([2-8])(?!\d)", method)
    if re.search("fp8|float8", method) and not (named_bits and named_bits[1] != "8"):
        # DeepSeek's own format says no more than `"dtype": "fp8"`, and has scales for blocks.
        has_blocks = (
            fields.get("weight_block_size")
            or re.search("fp8_(pb|block)", method)
            or fields.get("dtype") == "fp8"
        )
        return FP8_BLOCK if has_blocks else FP8
    implied = int(named_bits[1]) if named_bits else 4 if re.search("awq|gptq", method) else None
    bits = _number(fields, "bits", "w_bit", "nbits") or implied
    if bits is None or not 0 < bits < 16:
        return BF16 if bits in (16, 32) else None
    zero_points = fields.get("has_zero_point", fields.get("zero_point", bool(re.search("awq|gptq", method))))
    return integers(bits, _group(fields), zero_points=bool(zero_points))


def of_group(group: Mapping[str, Any]) -> LinearType | None:
    """Reads one of the `config_groups` of compressed-tensors or ModelOpt."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not isinstance(weights, dict) or (bits := _number(weights, "num_bits")) is None or not 0 < bits <= 8:
        return None
    size = _group(weights) if weights.get("group_size") else 0
    if weights.get("type") != "float":
        stored = integers(bits, size, zero_points=weights.get("symmetric") is False)
    elif bits == 4:
        stored = MXFP4 if size == MXFP4.block else FP4
    else:
        stored = (
            MXFP8 if size == MXFP8.block else FP8_BLOCK if size or weights.get("strategy") == "block" else FP8
        )
    input_bits = _number(inputs, "num_bits") if isinstance(inputs, dict) else None
    if input_bits == bits:
        return _multiplied_as_stored(stored)
    return LinearType(FP8 if input_bits == 8 else BF16, stored)


def of_quark(scheme: Mapping[str, Any]) -> LinearType | None:
    """Reads a scheme of AMD's Quark, which names a type for the weights and one for the inputs."""

    def side(table: object) -> dict[str, Any] | None:
        if not (isinstance(table, dict) and (found := re.match(r"(fp|u?int)(\d+)", str(table.get("dtype"))))):
            return None
        kind, strategy = (
            "float" if found[1] == "fp" else "int",
            str(table.get("qscheme")).removeprefix("per_"),
        )
        return {**table, "type": kind, "num_bits": int(found[2]), "strategy": strategy}

    return of_group(
        {"weights": side(scheme.get("weight")), "input_activations": side(scheme.get("input_tensors"))}
    )


def _multiplied_as_stored(stored: ElementType) -> LinearType | None:
    """INT8 has the peak and the bytes of FP8, so it is timed as that. No such type stands for INT4."""
    if stored.itemsize == 1:
        return LinearType(FP8_BLOCK if stored in (FP8_BLOCK, MXFP8) else FP8, stored)
    return LinearType(FP4, stored) if stored in (FP4, MXFP4) else None


def _group(fields: Mapping[str, Any]) -> int:
    """Returns how many weights share a scale. Configs write -1 for a whole row, which gives 0."""
    size = _number(fields, "group_size", "q_group_size")
    return _USUAL_GROUP if size is None else int(max(size, 0))


def _number(fields: Mapping[str, Any], *keys: str) -> float | None:
    found = (fields.get(key) for key in keys)
    return next((value for value in found if type(value) in (int, float) and abs(value) < 1e9), None)  # type: ignore[arg-type]
