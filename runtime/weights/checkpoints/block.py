"""Finds one layer's MLP in a checkpoint, and refuses any that the runtime would compute differently."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.weights.checkpoints import layouts
from ctaflow.runtime.weights.checkpoints.files import Checkpoint
from ctaflow.runtime.weights.checkpoints.layouts import Layout
from ctaflow.runtime.weights.given import LayerWeights, NormWeights, Weights, named
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike, located
from ctaflow.sim.inputs.models import families
from ctaflow.sim.inputs.models.config import read_config

_LAYER = re.compile(r"(?P<stack>(?:.*?\.)?(?:layers|layer|h|blocks))\.(?P<index>\d{1,6})\.")
_OTHER_TOWERS = re.compile(r"vision|visual|audio|mtp")
_BY_HAND = (
    "To run it, pass its matrices to `ctaflow.runtime.prepare`, or leave out --layer for random weights"
)


def load_weights(model: PathLike, layer: int, workload: Workload, *, expert: int | None = None) -> Weights:
    """The weights of the MLP block of one layer, for the workload that `load_model` made of the same model.

    `model` is the folder with the config and the safetensors. A stack of blocks takes the next layers too.
    In a layer with experts, `expert` picks one; by default the first.
    """
    if expert is not None and expert < 0:
        raise InputError(f"experts are numbered from 0, so there is no expert {expert}")
    file = read_config(model)
    config, folder = file.settings, file.path.parent
    with located(str(folder)):
        layout = _layout(config, workload)
        epsilon = _epsilon(config, layout)
    checkpoint = Checkpoint(folder)
    layers, norms = [], []
    for index in range(layer, layer + workload.blocks):
        reader = _LayerReader(checkpoint, _prefix(checkpoint, index), layout)
        layers += reader.mlp(expert)
        norms += [] if workload.norm == "none" else [reader.norm(epsilon)]
    with located(f"{folder}, layer {layer}"):
        named(Weights(layers, norms), workload.graph)  # Refuses what the workload has no use for, or lacks.
    return Weights(layers, norms)


def _layout(config: Mapping[str, Any], workload: Workload) -> Layout:
    written = values.tidy(config.get("model_type") or "")[:80]
    name, family = families.find(written, config) or (written, None)
    if family is None or name not in layouts.LAYOUTS:
        raise InputError(f"the weights of the family {name!r} can't be read. {_BY_HAND}")
    if config.get("quantization_config"):
        raise InputError("the model is quantised; use its BF16, FP16 or FP32 checkpoint")
    activation = next((config[key] for key in family.activation_keys if config.get(key)), family.activation)
    if values.tidy(activation) not in layouts.CURVES.get(workload.activation, ()):
        raise InputError(
            f"the model's activation is {values.shown(activation)}, and the run would compute "
            f"{workload.activation}. Leave out --layer to time it on random weights"
        )
    layout = layouts.LAYOUTS[name]
    changes = [how for key, (ours, how) in layouts.SWITCHES.items() if config.get(key) not in (None, ours)]
    if workload.norm not in ("none", family.norm):
        changes.append(f"has {family.norm} norm")
    if (how := layout.differs or next(iter(changes), None)) and (
        workload.residual or workload.norm != "none"
    ):
        raise InputError(
            f"a block of this {name} model {how}, so the run would not give its output. "
            "Its bare MLP can run: add --norm none --no-residual"
        )
    return layout


def _epsilon(config: Mapping[str, Any], layout: Layout) -> float:
    key = next((key for key in layouts.EPSILON_KEYS if config.get(key) is not None), None)
    return layout.epsilon if key is None else values.number(key, config[key])


def _prefix(checkpoint: Checkpoint, layer: int) -> str:
    """In the language model, and in its decoder if it has an encoder too."""
    stacks: dict[str, set[int]] = {}
    for found in filter(None, map(_LAYER.match, checkpoint.files)):
        if not _OTHER_TOWERS.search(found["stack"]):
            stacks.setdefault(found["stack"], set()).add(int(found["index"]))
    names = [stack for stack in stacks if "decoder" in stack] or list(stacks)
    if len(names) != 1:
        listing = f"{len(names)} stacks of layers ({', '.join(sorted(names)[:4])})" if names else "no layers"
        raise InputError(f"{checkpoint.folder} holds {listing}, and one is needed. {_BY_HAND}")
    if layer not in (present := stacks[names[0]]):
        raise InputError(
            f"{checkpoint.folder} has no layer {layer}: it holds {min(present)} to {max(present)}"
        )
    return f"{names[0]}.{layer}."


class _LayerReader:
    def __init__(self, checkpoint: Checkpoint, prefix: str, layout: Layout) -> None:
        self._checkpoint, self._prefix, self._layout = checkpoint, prefix, layout
        self._names = {name.removeprefix(prefix) for name in checkpoint.files if name.startswith(prefix)}

    def mlp(self, expert: int | None) -> list[LayerWeights]:
        if layouts.STACKED_EXPERTS[0] in self._names:
            both, down = (self._read(name, expert or 0) for name in layouts.STACKED_EXPERTS)
            return [_halved(LayerWeights(both)), LayerWeights(down)]
        layout = self._expert_layout(expert)
        first = self._linear(layout.up)
        if layout.gate == layout.up:
            first = _halved(first)
        elif layout.gate:
            gate = self._linear(layout.gate)
            first = replace(first, gate=gate.weight, gate_bias=gate.bias)
        return [first, self._linear(layout.down)]

    def norm(self, epsilon: float) -> NormWeights:
        names = self._layout.norms
        name = next((name for name in names if f"{name}.weight" in self._names), names[0])
        scale = self._read(f"{name}.weight").astype(np.float32) + self._layout.norm_offset
        return NormWeights(scale, shift=self._bias(name), epsilon=epsilon)

    def _expert_layout(self, expert: int | None) -> Layout:
        for names in layouts.EXPERT_NAMES:
            if f"{names[0].format(0)}.weight" in self._names:
                gate, up, down = (name.format(expert or 0) for name in names)
                return replace(self._layout, gate=gate, up=up, down=down)
        if expert is not None:
            raise InputError(
                f"{self._prefix[:-1]} of {self._checkpoint.folder} has no experts; leave out --expert"
            )
        return self._layout

    def _linear(self, name: str) -> LayerWeights:
        extras = {found for found in self._names if found.startswith(f"{name}.")} - {
            f"{name}.weight",
            f"{name}.bias",
        }
        if extras:
            raise InputError(
                f"{self._prefix}{min(extras)} shows that the layer is quantised or adapted, which the run "
                "would ignore; use a plain BF16, FP16 or FP32 checkpoint"
            )
        weight = self._read(f"{name}.weight")
        return LayerWeights(weight.T if self._layout.transposed else weight, bias=self._bias(name))

    def _bias(self, name: str) -> NDArray[Any] | None:
        return self._read(f"{name}.bias") if f"{name}.bias" in self._names else None

    def _read(self, name: str, expert: int | None = None) -> NDArray[Any]:
        if name not in self._names:
            raise InputError(f"{self._checkpoint.folder} has no tensor {self._prefix}{name}")
        return self._checkpoint.read(self._prefix + name, expert)


def _halved(both: LayerWeights) -> LayerWeights:
    """From a projection that holds the gate's rows and then the up's."""
    gate, up = np.array_split(np.atleast_1d(both.weight), 2)
    gate_bias, bias = (None, None) if both.bias is None else np.array_split(np.atleast_1d(both.bias), 2)
    return LayerWeights(up, bias=bias, gate=gate, gate_bias=gate_bias)
