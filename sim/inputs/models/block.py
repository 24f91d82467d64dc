"""Reads one MLP block's shapes from a config, and says what was read and what was assumed."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import replace
from statistics import mode

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.graph.elementwise import GATED, ActivationKind
from ctaflow.sim.graph.tensors import WIDTH_STEP, Dtype
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.inputs.models import experts, families
from ctaflow.sim.inputs.models.config import ConfigFile, read_config
from ctaflow.sim.inputs.models.families import Family
from ctaflow.sim.inputs.models.quantisation import read_quantisation

_HEAD_KEYS = ("num_attention_heads", "attention_head_dim")
_DENSE_WIDTH_KEYS = ("intermediate_size_mlp", "dense_intermediate_size")
"""Of models whose usual key gives an expert's width."""
_LEFT_OUT_OF_ONE_EXPERT = re.compile(r"share|moe_layer|expert_layer|first_k_dense|route_every_n")
_SHARED_WIDTH_KEY = re.compile(r"shared\w*_intermediate_size$")
_LEADING_DENSE_KEYS = ("first_k_dense_replace", "n_dense_layers")
_UNKNOWN_INNER_KEY = re.compile(r"(inter|ff|mlp)\w*_(size|dim|width)$")


def read_mlp(path_or_name: PathLike, activation: ActivationKind | None = None) -> Workload:
    """One MLP block of a model, with its norm and residual. `activation` replaces the model's own."""
    return _Reader(read_config(path_or_name)).workload(activation)


class _Reader:
    def __init__(self, file: ConfigFile) -> None:
        self.file = file
        self.config = file.settings
        self.notes: list[str] = []

    def workload(self, activation: ActivationKind | None) -> Workload:
        with self.file.at("model_type"):
            name, family = self._family(activation)
        dims = self._dims(family)
        own = self._activation(family)
        if activation not in (None, own):
            self.notes.append(f"The model's activation is {own}; {activation} is used, as asked.")
        published: Dtype = "bf16"
        if quantisation := read_quantisation(self.file):
            published = quantisation.dtype
            unless = "" if published == "bf16" else f", unless dtype {published} asks for it"
            self.notes.append(f"The model's quantisation ({quantisation.method}) is left out{unless}.")
        if family.is_diffusion:
            self.notes.append("The timestep's shift, scale and gate round the MLP are left out.")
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
            config_notes=(read, *self.notes),
            one_expert=self._has_experts(),
            published_dtype=published,
        )

    def _family(self, activation: ActivationKind | None) -> tuple[str, Family]:
        name, *classes = families.named_in(self.config)
        for candidate in (name, *classes):
            if found := families.find(candidate, self.config):
                return found
        if found := families.find_unnamed(self.config):
            return found
        if not name and not self.config.keys() & {*families.OUTER_KEYS, *families.INNER_KEYS}:
            if "_class_name" in self.config:
                kind = values.shown(self.config["_class_name"])
                raise InputError(f"the MLP of the class {kind} is unknown. Give its widths with --dims")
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
        width = self.config[key]
        return self._commonest(key, width if isinstance(width, list) and width else [width])

    def _commonest(self, what: str, written: list[object]) -> int:
        widths = [values.count(what, width) for width in written]
        if len(set(widths)) > 1:
            self.notes.append(f"{what} differs between layers; the commonest, {mode(widths)}, is used.")
        return mode(widths)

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
        key = self._first_key(keys)
        if key is None and family.is_diffusion:
            with self.file.at():
                heads, size = (values.count(name, self.config.get(name)) for name in _HEAD_KEYS)
                return _usable(" x ".join(_HEAD_KEYS), heads * size)
        if key is None:
            return self._left_out(keys, family.nested_defaults[0])
        with self.file.at(key):
            return _usable(key, self._width(key))

    def _dims(self, family: Family) -> tuple[int, int, int]:
        outer = self._outer_width(family)
        keys = (*family.inner, *families.INNER_KEYS)
        dense_key, has_experts = self._first_key(keys), self._has_experts()
        expert_key = self._first_key(experts.WIDTH_KEYS) if has_experts else None
        if has_experts and expert_key is None:
            self._refuse_misspelling(experts.WIDTH_KEYS)
        inner = self._inner_width(family, outer, expert_key or dense_key, keys)
        read = [*experts.COUNT_KEYS, *experts.WIDTH_KEYS]
        if has_experts:
            self.notes.append(self._one_expert_note() + self._dense_layers_note(outer, inner, keys))
        if expert_key and (key := self._first_key(experts.LATENT_KEYS)):
            self.notes.append(f"Experts work at {key}; the projections from and to {outer} are left out.")
            read.append(key)
            with self.file.at(key):
                outer = _usable(key, self._width(key))
        self.notes += experts.check_unread_keys(
            self.file, lambda key: key in read or (has_experts and _LEFT_OUT_OF_ONE_EXPERT.search(key)), inner
        )
        return outer, inner, outer

    def _inner_width(self, family: Family, outer: int, key: str | None, keys: tuple[str, ...]) -> int:
        if isinstance(blocks := self.config.get("block_configs"), list):
            with self.file.at("block_configs"):
                if widths := families.widths_of_blocks(blocks, outer):
                    return _usable("block_configs", self._commonest("The inner width", widths))
        if key:
            with self.file.at(key):
                return _usable(key, self._real_width(family, key))
        if family.derive is None:
            return self._left_out(keys, family.nested_defaults[1])
        self._refuse_misspelling(keys)
        if family is families.PARAMS_JSON and (
            key := self._first_key(filter(_UNKNOWN_INNER_KEY.search, self.config))
        ):
            with self.file.at(key):
                raise InputError(f"unknown key {key!r}. If it is the inner width, call it {keys[0]!r}")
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

    def _has_experts(self) -> bool:
        if key := self._first_key(experts.COUNT_KEYS):
            return self.config[key] not in (0, 1, "0", "1")
        # Dense members of a family with experts set their count to null.
        return bool(self._first_key(experts.WIDTH_KEYS)) and not self.config.keys() & experts.COUNT_KEYS

    def _one_expert_note(self) -> str:
        key = self._first_key(experts.COUNT_KEYS)
        among = f" of {values.shown(self.config[key])}" if key else ""
        note = f"This is one expert{among}, given every token: routing and the other experts are left out."
        if shared := self._first_key(
            key for key in self.config if _SHARED_WIDTH_KEY.search(key) and self.config[key]
        ):
            note += f" So is the shared expert, of width {values.shown(self.config[shared])}."
        return note

    def _dense_layers_note(self, outer: int, inner: int, keys: tuple[str, ...]) -> str:
        width, step = inner, self.config.get("interleave_moe_layer_step")
        if key := self._first_key((*_DENSE_WIDTH_KEYS, *keys)):
            width = self.config[key]
        elif self.config.get("moe_args"):
            width = families.meta_width(self.config, outer, of_expert=False)
        if step == 1 or values.tidy(width) == str(inner):
            return ""
        if step == 2:
            return f" Every other layer is dense, of width {values.shown(width)}, and is left out too."
        if (key := self._first_key(_LEADING_DENSE_KEYS)) and self.config[key] not in (0, 1):
            count = values.shown(self.config[key])
            return f" The {count} dense layers, of width {values.shown(width)}, are left out too."
        return f" Any dense layers, of width {values.shown(width)}, are left out too."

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
