"""Finds a decoder's weights in a checkpoint or a state dict, and refuses any that a run would ignore."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ctaflow.runtime.weights.checkpoints.files import Checkpoint
from ctaflow.runtime.weights.given import Array, NamedWeights, check_floats
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.tensors import FP8_BLOCK
from ctaflow.sim.inputs.files import PathLike, as_path

_PREFIX = re.compile(r"^(model\.)?(language_model\.)?(model\.)?(?=layers\.|embed_tokens\.|norm\.|lm_head\.)")
"""A model with other towers nests its decoder, and one with no head drops `model.`."""
_MERGED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""Phi holds these one below the other."""
_DERIVED = "rotary_emb.inv_freq"


def decoder_weights(source: PathLike | Mapping[str, Array], graph: Graph) -> NamedWeights:
    """From a model's folder, of which nothing is read until it is sliced, or by transformers' names."""
    if isinstance(source, Mapping):
        tensors, where = source, "the state dict"
    else:
        path = as_path(source)
        if not path.exists():
            raise InputError(f"there is no folder {path}. Download the model's weights (`hf download NAME`)")
        checkpoint = Checkpoint(path if path.is_dir() else path.parent)
        tensors, where = checkpoint.tensors(), str(checkpoint.folder)
    stored = {_PREFIX.sub("", name): name for name in tensors}
    weights = {name.removeprefix("model."): weight for name, weight in graph.weights.items()}
    shapes = {name: weight.shape for name, weight in weights.items()}

    found: dict[str, Any] = {}
    layers = tuple({".".join(name.split(".")[:2]) + "." for name in shapes if name.startswith("layers.")})
    for name, full_name in stored.items():
        if name in shapes or (name.startswith(layers) and not name.endswith(_DERIVED)):
            tensor, parts = tensors[full_name], list(_parts(name, shapes))
            if not parts:
                raise InputError(f"{where} has {full_name}, which the config gives no use for")
            wanted = (sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:])
            check_floats(f"{full_name} of {where}", tensor, wanted, fp8=weights[parts[0]].dtype == FP8_BLOCK)
            top = 0
            for part in parts:
                found[part], top = _Rows(tensor, top), top + shapes[part][0]
    if missing := [name for name in graph.weights if name.removeprefix("model.") not in found]:
        raise InputError(f"{where} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    arrays = {name: found[name.removeprefix("model.")] for name in graph.weights}
    return NamedWeights(arrays, from_files=not isinstance(source, Mapping))


def _parts(name: str, wanted: Mapping[str, object]) -> Iterator[str]:
    """The weights that a stored tensor holds."""
    merged = next((each for each in _MERGED if f".{each}." in name), None)
    names = [name.replace(merged, part) for part in _MERGED[merged]] if merged else [name]
    return iter(names if all(each in wanted for each in names) else ())


@dataclass(frozen=True)
class _Rows:
    """A tensor, from some row on."""

    tensor: Any
    top: int

    def __getitem__(self, slices: tuple[slice, ...]) -> Any:
        rows, *rest = slices
        return self.tensor[slice(self.top + rows.start, self.top + rows.stop), *rest]
