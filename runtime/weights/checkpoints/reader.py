"""Matches a checkpoint's tensors to the weights that a run wants, for a decoder and for one MLP alike."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctaflow.runtime.weights.checkpoints.files import stored_tensors
from ctaflow.runtime.weights.given import Array, check_floats
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.files import PathLike, as_path

_LAYER = re.compile(r"(?P<stack>(?:.*?\.)?(?:layers|layer|h|blocks))\.(?P<index>\d{1,6})\.")
_USUAL_STACK = re.compile(r"(model\.)?(language_model\.)?(model\.)?layers")
_OTHER_TOWERS = re.compile(r"vision|visual|audio|mtp")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""Projections that some families, such as Phi-3, store in one tensor, with the order of their rows."""
_DERIVED = "rotary_emb.inv_freq"
"""Older checkpoints store RoPE's frequencies. They follow from the config, so transformers ignores them."""


class Wanted(NamedTuple):
    """What a run needs of one stored tensor."""

    shape: tuple[int, ...]
    fp8: bool = False
    optional: bool = False


class Checkpoint:
    """The tensors of a model's folder or state dict, and the place of its language model among them."""

    def __init__(self, source: PathLike | Mapping[str, Array]) -> None:
        self.where = "the state dict" if isinstance(source, Mapping) else str(source)
        self.tensors = dict[str, Array](
            source if isinstance(source, Mapping) else stored_tensors(as_path(source))
        )
        self._stack, self._layers = self._find_layers()

    @property
    def root(self) -> str:
        """The prefix of the language model's tensors, such as `model.` or `model.language_model.`."""
        return self._stack.removesuffix(self._stack.rpartition(".")[2])

    def layer_prefix(self, layer: int) -> str:
        if layer not in self._layers:
            raise InputError(
                f"{self.where} has no layer {layer}: it holds {min(self._layers)} to {max(self._layers)}"
            )
        return f"{self._stack}.{layer}."

    def head_name(self) -> str | None:
        """Returns the name of the LM head's matrix, which lies in or above `root`, if one is stored."""
        heads = (name for name in self.tensors if name.endswith("lm_head.weight"))
        return next((name for name in heads if self.root.startswith(name[: -len("lm_head.weight")])), None)

    def find(self, wanted: Mapping[str, Wanted], modules: Iterable[str]) -> dict[str, Any]:
        """Returns the wanted tensors by name, each unread until it is sliced.

        `modules` are the prefixes of the modules that the run computes. Their other tensors are refused.
        """
        found: dict[str, Any] = {}
        origins: dict[str, str] = {}
        prefixes = tuple(modules)
        for name, tensor in self.tensors.items():
            if not (parts := next(_readings(name, wanted), None)):
                if _unfused(name)[0].startswith(prefixes) and not name.endswith(_DERIVED):
                    raise InputError(
                        f"{self.where} has {name}, which the run would ignore. The checkpoint is quantised "
                        "or adapted, or it doesn't match its config"
                    )
                continue
            first, top = wanted[parts[0]], 0
            shape = (sum(wanted[part].shape[0] for part in parts), *first.shape[1:])
            check_floats(f"{name} of {self.where}", tensor, shape, fp8=first.fp8)
            for part in parts:
                if origins.setdefault(part, name) != name:
                    raise InputError(f"{self.where} holds the same weights in {origins[part]} and {name}")
                found[part], top = _RowsFrom(tensor, top), top + wanted[part].shape[0]
        if missing := [name for name, each in wanted.items() if name not in found and not each.optional]:
            raise InputError(
                f"{self.where} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
            )
        return found

    def _find_layers(self) -> tuple[str, set[int]]:
        """Returns the name of the language model's stack of layers, and the layers that are stored.

        A multimodal model has other stacks too, and of an encoder and a decoder the latter is taken.
        """
        stacks: dict[str, set[int]] = {}
        for found in filter(None, map(_LAYER.match, self.tensors)):
            if not _OTHER_TOWERS.search(found["stack"]):
                stacks.setdefault(found["stack"], set()).add(int(found["index"]))
        names = (
            [*filter(_USUAL_STACK.fullmatch, stacks)] or [s for s in stacks if "decoder" in s] or [*stacks]
        )
        if len(names) != 1:
            listing = (
                f"{len(names)} stacks of layers ({', '.join(sorted(names)[:4])})" if names else "no layers"
            )
            raise InputError(f"{self.where} holds {listing}, and one stack is needed")
        return names[0], stacks[names[0]]


def _readings(name: str, wanted: Mapping[str, Wanted]) -> Iterator[list[str]]:
    """Yields each list of wanted tensors that the stored tensor `name` can stand for, in its rows' order.

    compressed-tensors' `weight_scale` and DeepSeek's `weight_scale_inv` both multiply their FP8 block.
    """
    for spelling in (name, re.sub(r"\.weight_scale$", ".weight_scale_inv", name)):
        if all(part in wanted for part in _unfused(spelling)):
            yield _unfused(spelling)


def _unfused(name: str) -> list[str]:
    """Returns the names that the projections of a fused tensor have when stored apart, or else `name`."""
    for fused, parts in _FUSED.items():
        if f".{fused}." in name:
            return [name.replace(f".{fused}.", f".{part}.") for part in parts]
    return [name]


@dataclass(frozen=True)
class _RowsFrom:
    """The rows of a tensor from `top` on, which hold one projection of a fused tensor."""

    tensor: Array
    top: int

    def __getitem__(self, slices: tuple[slice, ...]) -> Any:
        rows, *rest = slices
        return self.tensor[slice(self.top + rows.start, self.top + rows.stop), *rest]
