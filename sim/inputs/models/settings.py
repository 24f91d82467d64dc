"""Reads a config's settings as typed values, under any of their names, with the family's defaults."""

import difflib
import json
from collections.abc import Callable, Iterable, Mapping
from statistics import mode
from typing import Any, TypeAlias

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.graph.tensors import WIDTH_STEP
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.config import ConfigFile

Switch: TypeAlias = "bool | str | Callable[[ModelSettings], bool]"
"""A yes or no: the answer for a whole family, the key that holds it, or a rule that works it out."""

_OTHER_NAMES = {
    "hidden_size": "n_embd n_embed d_model dim",
    "intermediate_size": "ffn_hidden_size n_inner ffn_dim d_ff decoder_ffn_dim encoder_ffn_dim inter_dim",
    "intermediate_size_mlp": "dense_intermediate_size",
    "num_experts": "num_local_experts n_routed_experts num_routed_experts moe_num_experts moe_num_expert",
    "num_experts_per_tok": "moe_k",
    "n_shared_experts": "num_shared_experts moe_num_shared_experts",
    "moe_intermediate_size": "expert_intermediate_size expert_ffn_hidden_size expert_hidden_dim "
    "moe_inter_dim",
    "moe_latent_size": "moe_hidden_size",
}
USUAL_NAMES = {name: key for key, others in _OTHER_NAMES.items() for name in (key, *others.split())}
"""Maps each name that some family gives a setting to the name under which this package asks for it."""
_ALWAYS_STATED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
"""These take defaults only in a nested config, from which transformers leaves out what equals a default."""


def names_of(key: str) -> tuple[str, ...]:
    """Returns every name under which a config may state this setting, in order of preference."""
    return key, *_OTHER_NAMES.get(key, "").split()


class ModelSettings:
    """A config's settings. A missing one takes its default, but a null stays None, as in transformers."""

    def __init__(self, file: ConfigFile, defaults: Mapping[str, Any], notes: Iterable[str] = ()) -> None:
        self.file = file
        self._defaults = {
            key: defaults[key] for key in defaults if file.nested_in or key not in _ALWAYS_STATED
        }
        self._defaults_used: dict[str, Any] = {}
        self.read: set[str] = set()
        """Every name of the settings that have been asked for."""
        self.notes = [*file.notes, *notes]
        """What the user must be told about the reading. Whoever assumes something adds to it."""

    def first_given(self, names: Iterable[str]) -> str | None:
        """Returns the first of these names under which the config holds a value other than null."""
        return next((name for name in names if self.file.settings.get(name) not in (None, "")), None)

    def get(self, key: str) -> Any:
        config, names = self.file.settings, names_of(key)
        given = self.first_given(names)
        if key not in self.read:
            self.read.update(names)
            if given:
                self.file.check_given_once(given)
            else:
                self._refuse_misspelling(names)
        if given:
            return config[given]
        default = None if any(name in config for name in names) else self._defaults.get(key)
        if default:
            self._defaults_used[key] = default
        return default

    def _refuse_misspelling(self, names: Iterable[str]) -> None:
        """A misspelt key would otherwise give way to a default or a rule."""
        known = self._defaults.keys() | USUAL_NAMES.keys() | {*names}
        strangers = [key for key in self.file.settings if key not in known and len(key) < 40][:1000]
        for name in names:
            for close in difflib.get_close_matches(name, strangers, n=1, cutoff=0.92):
                if close.lstrip("_") != name:
                    with self.file.at(close):
                        raise InputError(f"unknown key {close!r}. Did you mean {name!r}?")

    def _required(self, key: str) -> tuple[str, Any]:
        """Returns the setting's name in this config, for messages, and its value."""
        if (value := self.get(key)) is None:
            with self.file.at(key):
                raise InputError(f"{key} is missing. Add it")
        return self.first_given(names_of(key)) or key, value

    def count(self, key: str, limit: int = limits.MAX_WIDTH) -> int:
        name, value = self._required(key)
        with self.file.at(name):
            return check_count(name, values.count(name, value), limit)

    def count_or_zero(self, key: str) -> int:
        """Returns a count that may be zero, null or missing, all of which give 0."""
        return 0 if self.get(key) in (None, 0, "0") else self.count(key, limits.MAX_TOKENS)

    def width(self, key: str, real: Callable[[int], int] = int) -> int:
        """Returns a width, or the commonest of a list. `real` converts a stored width to the one in use."""
        name, value = self._required(key)
        with self.file.at(name):
            listed = value if isinstance(value, list) and value else [value]
            return usable_width(name, real(self.commonest(name, listed)))

    def commonest(self, what: str, written: Iterable[object]) -> int:
        """Returns the commonest of the layers' widths, and notes it if they differ."""
        widths = [values.count(what, width) for width in written]
        if len(set(widths)) > 1:
            self.notes.append(f"{what} differs between layers; the commonest, {mode(widths)}, is used.")
        return mode(widths)

    def number(self, key: str) -> float:
        value = self.get(key)
        with self.file.at(key):
            return positive(key, value)

    def flag(self, switch: Switch) -> bool:
        if not isinstance(switch, str):
            return switch if isinstance(switch, bool) else switch(self)
        value = self.get(switch)
        with self.file.at(switch):
            return values.flag(switch, value or False)

    def of_layer(self, key: str, layer: int) -> Any:
        """Returns this layer's entry in a list that has one for each layer, or None if there is no list."""
        entries = self.get(key)
        if entries and (not isinstance(entries, list) or len(entries) <= layer):
            with self.file.at(key):
                raise InputError(f"{key} must be a list with an entry for each layer")
        return entries[layer] if entries else None

    def lists(self, key: str, layer: int) -> bool:
        """Returns whether the list of layer numbers under `key` holds this layer."""
        entries = self.get(key) or []
        with self.file.at(key):
            if not isinstance(entries, list):
                raise InputError(f"{key} must be a list of layers")
            return layer in [values.integer(key, entry) for entry in entries]

    def all_notes(self) -> list[str]:
        """Returns each note once, and then one that lists the defaults that were used."""
        used = ", ".join(f"{key} = {json.dumps(value)}" for key, value in self._defaults_used.items())
        on_defaults = [f"The config leaves these to the family's defaults: {used}."] if used else []
        return [*dict.fromkeys(self.notes), *on_defaults]


def usable_width(origin: str, width: int) -> int:
    """Refuses a width that the kernels can't take. `origin` says where it came from."""
    check_count(f"the width from {origin}", width, limits.MAX_WIDTH)
    if width % WIDTH_STEP:
        raise InputError(
            f"{origin} gives a width of {width}, which is not a multiple of {WIDTH_STEP}. "
            f"Pad it to {width + -width % WIDTH_STEP}"
        )
    return width


def positive(what: str, value: object) -> float:
    if not 1e-30 < (number := values.number(what, value)) < 1e30:
        raise InputError(f"{what} must be a positive number, not {values.shown(value)}")
    return number
