"""Reads one MLP block's shapes from a config, and says what was read and what was assumed."""

import difflib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.graph.elementwise import GATED, ActivationKind
from ctaflow.sim.graph.tensors import WIDTH_STEP
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.inputs.models import families
from ctaflow.sim.inputs.models.config import ConfigFile, read_config
from ctaflow.sim.inputs.models.families import Family


def load_model(
    path_or_name: PathLike, tokens: int = Workload.tokens, *, activation: ActivationKind | None = None
) -> Workload:
    """One MLP block of a model, with its norm and residual, from a `config.json`, its folder or a hub name.

    `activation` replaces the model's own. The workload's notes say what was read.
    """
    workload = _Reader(read_config(path_or_name)).workload(activation)
    return replace(workload, tokens=tokens, model=os.fspath(path_or_name))


class _Reader:
    def __init__(self, file: ConfigFile) -> None:
        self.file = file
        self.config = file.settings
        self.notes: list[str] = []

    def workload(self, activation: ActivationKind | None) -> Workload:
        with self.file.at("model_type"):
            name, family = self._family(activation)
        outer = self._outer_width(family)
        dims = (outer, self._inner_width(family, outer), outer)
        own = self._activation(family)
        if activation not in (None, own):
            self.notes.append(f"The model's activation is {own}; {activation} is used, as asked.")
        if quantization := self.config.get("quantization_config"):
            method = quantization.get("quant_method", "") if isinstance(quantization, dict) else ""
            self.notes.append(f"The model's quantisation ({str(method)[:40] or 'unnamed'}) is left out.")
        bias = self._has_bias(family)
        nest = f" in {self.file.nested_in}" if self.file.nested_in else ""
        read = (
            f"Read {name}{nest} as {'-'.join(map(str, dims))}, {own}, {'with' if bias else 'no'} bias, "
            f"{'RMS' if family.norm == 'rms' else 'layer'} norm and a residual. Attention is left out."
        )
        return Workload(
            dims=dims,
            activation=activation or own,
            bias=bias,
            norm=family.norm,
            residual=True,
            notes=(read, *self.notes),
        )

    def _family(self, activation: ActivationKind | None) -> tuple[str, Family]:
        name = values.tidy(self.config.get("model_type") or "")[:80]
        for candidate in (name, *_architectures(self.config)):
            if found := families.find(candidate, self.config):
                return found
        if not name and {"dim", "n_layers", "n_heads"} <= self.config.keys():
            return "a params.json", families.PARAMS_JSON
        if not name and not self.config.keys() & {*families.OUTER_KEYS, *families.INNER_KEYS}:
            raise InputError(
                "this names neither a model_type nor a width. Give the config of the model itself, "
                "not that of an adapter or a tokenizer, or give the widths with --dims"
            )
        close = difflib.get_close_matches(name, families.FAMILIES, n=1, cutoff=0.8)
        what = f"The family {name!r} is unknown" if name else "The config has no model_type"
        what += f" (did you mean {close[0]!r}?)" if close else ""
        if activation is not None:
            self.notes.append(f"{what}, so its gating is taken from the activation that was asked for.")
            return name or "it", _assumed_family(activation, activation in GATED)
        if not (written := self._activation_name(Family(gated=False, activation=""))):
            raise InputError(
                f"{what}, and no activation is named, so nothing says whether its MLP is gated. "
                "Say so with --activation swiglu, geglu, gelu or relu"
            )
        gated, ground = families.gating_of_relatives(name), "like the families of similar name"
        if gated is None:
            gated, ground = _is_sigmoid_like(written) or "glu" in written, f"from the activation {written!r}"
        self.notes.append(
            f"{what}, so its MLP is assumed {'' if gated else 'not '}to be gated, {ground}. "
            "If that is wrong, give --activation."
        )
        return name or "it", _assumed_family(written, gated)

    def _first_key(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if self.config.get(key) not in (None, "")), None)

    def _width(self, key: str) -> int:
        if isinstance(width := self.config[key], list) and width:
            widths = Counter(values.count(key, item) for item in width)
            commonest = widths.most_common(1)[0][0]
            if len(widths) > 1:
                self.notes.append(f"{key} differs between layers; the commonest, {commonest}, is used.")
            return commonest
        return values.count(key, width)

    def _left_out(self, keys: tuple[str, ...], default: int | None) -> int:
        """The library leaves a nested model's settings out of the file where they equal its defaults."""
        self._refuse_misspelling(keys)
        if default is None or not self.file.nested_in:
            with self.file.at(keys[0]):
                raise InputError(f"{keys[0]} is missing. Add it, or give the widths with --dims")
        self.notes.append(f"The config leaves {keys[0]} out, so the family's default, {default}, is used.")
        return default

    def _refuse_misspelling(self, keys: tuple[str, ...]) -> None:
        strangers = [key for key in self.config if key not in families.ALL_KEYS and len(key) < 40]
        for key in keys:
            if close := difflib.get_close_matches(key, strangers[:1000], n=1, cutoff=0.9):
                with self.file.at(close[0]):
                    raise InputError(f"unknown key {close[0]!r}. Did you mean {key!r}?")

    def _outer_width(self, family: Family) -> int:
        keys = families.OUTER_KEYS
        if (key := self._first_key(keys)) is None:
            return self._left_out(keys, family.nested_defaults[0])
        with self.file.at(key):
            return _usable(key, self._width(key))

    def _inner_width(self, family: Family, outer: int) -> int:
        keys = (*family.inner, *families.INNER_KEYS)
        dense_key = self._first_key(keys)
        expert_key = self._expert_key(dense_key)
        if key := expert_key or dense_key:
            with self.file.at(key):
                return _usable(key, self._real_width(family, key))
        if family.derive is None:
            return self._left_out(keys, family.nested_defaults[1])
        self._refuse_misspelling(keys)
        with self.file.at():
            width = _usable("the family's rule", family.derive(self.config, outer))
        self.notes.append(f"The config gives no inner width, so the family's rule makes it {width}.")
        return width

    def _real_width(self, family: Family, key: str) -> int:
        stored = self._width(key)
        if family.stores_both:
            self.notes.append(f"This family's {key}, {stored}, holds gate and up together, so it is halved.")
            return stored // 2
        return family.adjust(self.config, stored) if family.adjust else stored

    def _expert_key(self, dense_key: str | None) -> str | None:
        """The key of one expert's width, where that isn't the dense key. Notes that it is one expert."""
        count_key, key = self._first_key(families.EXPERT_COUNT_KEYS), self._first_key(families.EXPERT_KEYS)
        experts = self.config[count_key] if count_key else None
        if experts in (0, 1, "0", "1") or (experts is None and (key is None or self._is_dense())):
            return None
        if key is None:
            self._refuse_misspelling(families.EXPERT_KEYS)
        among = f" of {values.shown(experts)}" if experts else ""
        note = f"This is one expert{among}, given every token: routing and the other experts are left out."
        if key and dense_key and self.config[key] != self.config[dense_key]:
            note += f" Any dense layers, of width {values.shown(self.config[dense_key])}, are left out too."
        self.notes.append(note)
        return key

    def _is_dense(self) -> bool:
        """Dense members of a family with experts set their count to null."""
        return any(key in self.config for key in families.EXPERT_COUNT_KEYS)

    def _activation_name(self, family: Family) -> str:
        key = self._first_key(family.activation_keys)
        written = self.config[key] if key else family.activation
        return values.tidy(written.get("name", "") if isinstance(written, dict) else written)[:40]

    def _activation(self, family: Family) -> ActivationKind:
        written = self._activation_name(family)
        gated = family.gated(self.config) if callable(family.gated) else family.gated
        ours: ActivationKind
        if gated:
            ours = "geglu" if "gelu" in written or "geglu" in written else "swiglu"
            exact = ours == "geglu" or _is_sigmoid_like(written)
        else:
            ours = "relu" if "relu" in written else "gelu"
            exact = written == "relu" or "gelu" in written
        if not exact:
            self.notes.append(f"The activation {written!r} is timed as {ours}, which has the same shapes.")
        return ours

    def _has_bias(self, family: Family) -> bool:
        if key := self._first_key(family.bias_keys):
            with self.file.at(key):
                return values.flag(key, self.config[key]) != (key == "no_bias")
        return family.bias


def _usable(origin: str, width: int) -> int:
    check_count(f"the width from {origin}", width, limits.MAX_WIDTH)
    if width % WIDTH_STEP:
        raise InputError(
            f"{origin} gives a width of {width}, which is not a multiple of {WIDTH_STEP}. "
            f"Pad it to {width + -width % WIDTH_STEP}, here or with --dims"
        )
    return width


def _assumed_family(activation: str, gated: bool) -> Family:
    return replace(families.LLAMA if gated else families.BERT, activation=activation, activation_keys=())


def _is_sigmoid_like(activation: str) -> bool:
    return any(name in activation for name in ("silu", "swish", "swiglu"))


def _architectures(config: Mapping[str, Any]) -> list[str]:
    """`LlamaForCausalLM` names the family where `model_type` doesn't."""
    listed = config.get("architectures")
    names = listed[:8] if isinstance(listed, list) else [listed] if listed else []
    return [str(name).partition("For")[0].removesuffix("Model").removesuffix("LMHead") for name in names]
