"""A decoder's settings, typed, with its family's defaults for those that its config leaves out."""

import difflib
from collections.abc import Mapping
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.graph.tensors import WIDTH_STEP
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.config import ConfigFile

_ALWAYS_STATED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
"""But for a nested model, whose settings transformers leaves out where they equal its defaults."""


class ModelSettings:
    """A null is no default: it switches a part off, or leaves a size to a rule."""

    def __init__(self, file: ConfigFile, defaults: Mapping[str, Any]) -> None:
        self.file, self._defaults = file, defaults
        self.read: set[str] = set()
        self.defaults_used: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        if key not in self.read:
            self.read.add(key)
            self.file.check_given_once(key)
            if key not in self.file.settings:
                self._take_default(key)
        return self.file.settings.get(key, self._defaults.get(key))

    def _take_default(self, key: str) -> None:
        strangers = [other for other in self.file.settings if other not in self._defaults and len(other) < 40]
        for close in difflib.get_close_matches(key, strangers[:1000], n=1, cutoff=0.93):
            if close.lstrip("_") != key:
                with self.file.at(close):
                    raise InputError(f"unknown key {close!r}. Did you mean {key!r}?")
        if key in _ALWAYS_STATED and not self.file.nested_in:
            with self.file.at():
                raise InputError(f"{key} is missing. Add it")
        if self._defaults.get(key):
            self.defaults_used[key] = self._defaults[key]

    def count(self, key: str, limit: int = limits.MAX_WIDTH) -> int:
        value = self.get(key)
        with self.file.at(key):
            if value is None:
                raise InputError(f"{key} is missing. Add it")
            return check_count(key, values.count(key, value), limit)

    def count_or_zero(self, key: str) -> int:
        """Zero for a null too."""
        return 0 if self.get(key) in (None, 0, "0") else self.count(key, limits.MAX_TOKENS)

    def width(self, key: str) -> int:
        if (width := self.count(key)) % WIDTH_STEP:
            with self.file.at(key):
                raise InputError(f"{key} is {width}, which is not a multiple of {WIDTH_STEP}")
        return width

    def number(self, key: str) -> float:
        value = self.get(key)
        with self.file.at(key):
            return positive(key, value)

    def flag(self, key: bool | str) -> bool:
        """A family may give the answer itself, in place of a key."""
        if isinstance(key, bool):
            return key
        value = self.get(key)
        with self.file.at(key):
            return values.flag(key, value or False)

    def of_layer(self, key: str, layer: int) -> Any:
        """From a list with an entry for each layer. None if there is no such list."""
        entries = self.get(key)
        if entries and (not isinstance(entries, list) or len(entries) <= layer):
            with self.file.at(key):
                raise InputError(f"{key} must be a list with an entry for each layer")
        return entries[layer] if entries else None

    def lists(self, key: str, layer: int) -> bool:
        """Whether a list of layers' numbers has this one."""
        entries = self.get(key) or []
        with self.file.at(key):
            if not isinstance(entries, list):
                raise InputError(f"{key} must be a list of layers")
            return layer in [values.integer(key, entry) for entry in entries]


def positive(what: str, value: object) -> float:
    if not 1e-30 < (number := values.number(what, value)) < 1e30:
        raise InputError(f"{what} must be a positive number, not {values.shown(value)}")
    return number
