"""Reads the columns of a case table that go by the names of other tools, such as `isl` and `tp_size`.

The names are those of AIConfigurator, vLLM, SGLang, TensorRT-LLM and InferenceX, and those that people type.
Only a name with one meaning is listed here. `unread_columns.py` refuses those that may have another.
"""

import re
from collections.abc import Iterable, Mapping

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.columns import CASE_COLUMNS, is_blank
from ctaflow.sim.inputs.files import located
from ctaflow.sim.inputs.profiles import PRESETS
from ctaflow.sim.inputs.tables import OWN_PREFIX, header_key

DEGREES = {"tp": "tensor", "pp": "pipeline", "cp": "context", "dp": "data", "ep": "expert"}
"""The degrees of parallelism. They are no columns of ours, and `degrees.py` turns them into a layout."""

_NAMES = {
    "tokens": """isl input_len input_length input_tokens num_input_tokens input_seq_len input_sequence_length
        random_input_len prompt_len prompt_length prompt_tokens num_prompt_tokens prefill_len prefill_tokens
        num_prefill_tokens seq_len seq_length sequence_length num_tokens n_tokens""",
    "devices": "gpus num_gpus n_gpus gpu_count total_gpus num_total_gpus num_devices device_count world_size",
    "requests": "batch batch_size bs",
    "cached": "prefix prefix_len prefix_length prefix_tokens cached_len cached_tokens",
    "model": "model_name model_id model_path hf_id hf_model",
    "dims": "dimensions widths",
    "dtype": "precision data_type gemm_dtype gemm_quant_mode weight_dtype quantization quantisation quant",
    "kv_dtype": "kv_cache_dtype kvcache_quant_mode kv_cache_type",
    "system": "gpu gpu_type gpu_name gpu_model hw hardware accelerator system_name",
    "chunk_rows": "chunk_size chunked_prefill_size",
    **{
        degree: f"{degree} {degree}_size {degree}_degree "
        + " ".join(f"{word}_parallel{ending}" for ending in ("", "ism", "_size", "_degree"))
        for degree, word in DEGREES.items()
    },
}
ALIASES = {values.fold(alias): name for name, aliases in _NAMES.items() for alias in aliases.split()}
ALIASES |= {f"{alias}tokens": name for alias, name in ALIASES.items() if name in ("tokens", "cached")}
ALIASES |= {"moeep": "ep", "moeepsize": "ep", "moeexpertparallelsize": "ep"}
"""Maps the `header_key` of an alias to the column of ours, or the degree, that it stands for.

A length may have its unit behind it, as in "Input length (tokens)".
"""

_DTYPES = dict.fromkeys(("bfloat16", "fp16", "float16", "half"), "bf16") | {"nvfp4": "fp4", "mxfp4": "fp4"}
_DTYPES |= {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8", "awq": "w4a16", "gptq": "w4a16", "int4_wo": "w4a16"}
_UNSET = {"dtype": ("none", "auto"), "kv_dtype": ("none", "auto"), "chunk_rows": ("0", "-1")}
"""What engines write for an option that is switched off."""
_GPU_NAME = re.compile(r"\b(g?[abhlv]\d{2,3}s?|mi ?\d{3}|rtx|tpu)")
_SAME_GPU = re.compile(
    r"nvidia|hgx|dgx|sxm\d?|hbm\de?|(80|96|141|180|192) ?gb|nvl72|blackwell|server|edition"
)
"""The words of a GPU's name that don't set it apart from the GPU of its preset, as "PCIe" would."""


def aliased_columns(columns: Iterable[str]) -> dict[str, str]:
    """Maps each of these columns that is an alias to the name that it stands for."""
    foreign = (name for name in columns if name not in CASE_COLUMNS)
    return {name: ALIASES[key] for name in foreign if (key := header_key(name)) in ALIASES}


def read_aliases(
    cells: Mapping[str, str], aliased: Mapping[str, str], *, has_system: bool
) -> tuple[dict[str, str], list[str]]:
    """Returns what a row's aliased columns give, under our names, and which of those columns were read.

    A cell of our own column wins over its alias. So does a system from elsewhere, if `has_system`, since
    the name of a GPU says less than a profile does.
    """
    given: dict[str, str] = {}
    origins: dict[str, list[str]] = {}
    for column, name in aliased.items():
        cell, is_overruled = cells[column], name in CASE_COLUMNS and not is_blank(cells.get(name))
        if is_blank(cell) or values.tidy(cell) in _UNSET.get(name, ()) or is_overruled:
            continue
        if name == "system" and (has_system or not _GPU_NAME.search(values.tidy(cell).replace("_", " "))):
            continue
        with located(f"{column} is read as {name} (call it {OWN_PREFIX}{column} if it is only a label)"):
            text = _our_spelling(name, cell)
        if given.setdefault(name, text) != text:
            raise InputError(
                f"{origins[name][0]} and {column} both give {name}, and they differ. "
                f"Start the name of one with {OWN_PREFIX}"
            )
        origins.setdefault(name, []).append(column)
    return given, [column for columns in origins.values() for column in columns]


def _our_spelling(name: str, cell: str) -> str:
    if name == "system":
        return _preset_of(cell)
    if name in ("dtype", "kv_dtype"):
        return str(CASE_COLUMNS[name](name, _DTYPES.get(values.tidy(cell), cell)))
    value = CASE_COLUMNS.get(name, values.count)(name, cell)
    return str(value) if isinstance(value, int) else cell


def _preset_of(gpu: str) -> str:
    """Returns the preset for a GPU's name, such as `h200_sxm` or `NVIDIA H100 80GB HBM3`."""
    if (written := values.tidy(gpu)) in PRESETS:
        return written
    chip = values.fold(_SAME_GPU.sub("", written))
    names = [values.fold(name) for name in (f"hgx-{chip}", f"{chip}-nvl72", f"pcie-{chip}")]
    if preset := next((name for name in PRESETS if values.fold(name) in names), None):
        return preset
    raise InputError(f"no preset has the GPU {values.shown(gpu)}. Give a profile with --system")
