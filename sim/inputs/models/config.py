"""Finds a model's `config.json`, and in it the settings of the language model."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike, as_path, exists, located, read_text
from ctaflow.sim.inputs.json_text import JsonObject, parse_json

_NESTS = (
    "thinker_config",
    "text_config",
    "llm_config",
    "language_config",
    "decoder",
    "text_model",
    "text_cfg",
)
_GROUPS = ("ffn_config", "moe")
"""Tables whose keys count as the model's own."""
_DECIDES_THE_BLOCK = re.compile(r"size|dim|^n_|^d_|_type$|_act")
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    settings: Mapping[str, Any]
    """Those of the language model."""
    nested_in: str
    """Where a multimodal model keeps them, such as `text_config`."""
    lines: Mapping[str, int]

    def at(self, key: str = "") -> AbstractContextManager[None]:
        """Names the file, and the line of this key, in any InputError raised inside."""
        return located(f"{self.path}, line {self.lines[key]}" if key in self.lines else str(self.path))


def read_config(path_or_name: PathLike) -> ConfigFile:
    """From a `config.json`, its folder or a name on the Hugging Face hub."""
    path = _config_path(path_or_name)
    return _language_model(read_text(path, max_bytes=limits.MAX_CONFIG_BYTES), path)


def _config_path(path_or_name: PathLike) -> Path:
    name = os.fspath(path_or_name).strip()
    path = as_path(name)
    if name and (name == "-" or exists(path)):
        if path.is_dir() and not exists(path / "config.json") and exists(path / "params.json"):
            return path / "params.json"
        # A weights file stands for its folder, where the config is.
        folder = path.parent if path.suffix == ".safetensors" else path
        return folder / "config.json" if folder.is_dir() else path
    if name.lower().endswith(".json") or not _HUB_NAME.fullmatch(name):
        raise InputError(
            f"there is no model {values.shown(name)}: give a config.json, its folder or a hub name"
        )
    return _download(name)


@lru_cache(maxsize=64)
def _download(name: str) -> Path:
    missing = f"there is no file or folder {name!r}"
    try:
        import huggingface_hub
    except ImportError:
        raise InputError(
            f"{missing}. A hub name needs the hub extra: pip install '.[hub]' in a clone"
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # the client's errors, and its HTTP library's, share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{missing}, and the hub gave no config.json for it ({reason}). "
            "Check the name, run `hf auth login` for a gated model, or give a local config.json"
        ) from None


@lru_cache(maxsize=16)
def _language_model(text: str, path: Path) -> ConfigFile:
    model = parse_json(text, str(path))
    if not isinstance(model, JsonObject):
        raise InputError(f'{path} is not a model\'s config, which is an object such as {{"model_type": ...}}')
    nests, family = [], model.get("model_type")
    while nest := next((key for key in _NESTS if isinstance(model.get(key), dict) and model[key]), None):
        nests.append(nest)
        model = model[nest]
        # The outer settings may be a projector's or a vision tower's, so only the family carries over.
        family = model.get("model_type", None if "architectures" in model else family)
    parts = [model, *(model[group] for group in _GROUPS if isinstance(model.get(group), dict))]
    settings = dict(ChainMap({"model_type": family}, *parts))
    file = ConfigFile(path, settings, ".".join(nests), ChainMap(*(part.lines for part in parts)))
    # JSON takes the last of two values, which for a size is a guess.
    for part in parts:
        for key in filter(_DECIDES_THE_BLOCK.search, part.overwritten):
            with file.at(key):
                first, last = values.shown(part.overwritten[key]), values.shown(part[key])
                raise InputError(f"{key} is given twice, as {first} and {last}")
    return file
