"""Finds one layer's MLP in a checkpoint, and refuses any that the runtime would compute differently."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.weights.checkpoints import layouts
from ctaflow.runtime.weights.checkpoints.layouts import BlockNames
from ctaflow.runtime.weights.checkpoints.reader import Checkpoint, Wanted
from ctaflow.runtime.weights.given import LayerWeights, NormWeights, Weights, check_floats, named
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.files import PathLike, located
from ctaflow.sim.inputs.models import families
from ctaflow.sim.inputs.models.config import read_config
from ctaflow.sim.inputs.models.mlp import ACTIVATIONS

_BY_HAND = (
    "To run it, pass its matrices to `ctaflow.runtime.prepare`, or leave out --layer for random weights"
)


def load_weights(model: PathLike, layer: int, workload: Workload, *, expert: int | None = None) -> Weights:
    """Returns the weights of one layer's MLP block, for a workload that `load_model` made of that model.

    `model` is the folder with the config and the safetensors. A stack of blocks takes the next layers too.
    In a layer with experts, `expert` picks one, by default the first.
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
        prefix = checkpoint.layer_prefix(index)
        layers += _read_mlp(checkpoint, _modules(checkpoint, prefix, layout, expert), layout, workload)
        if workload.norm != "none":
            norms.append(_read_norm(checkpoint, prefix, layout, workload.dims[0], epsilon))
    with located(f"{folder}, layer {layer}"):
        named(Weights(layers, norms), workload.graph)  # Refuses a workload of another form than the block.
    return Weights(layers, norms)


def _layout(config: Mapping[str, Any], workload: Workload) -> BlockNames:
    """Returns the family's layout, unless the run would compute another function than the model's block."""
    written = values.tidy(config.get("model_type") or "")[:80]
    name, family = families.find(written, config) or (written, None)
    if family is None or name not in layouts.LAYOUTS:
        raise InputError(f"the weights of the family {name!r} can't be read. {_BY_HAND}")
    if config.get("quantization_config"):
        raise InputError("the model is quantised; use its BF16, FP16 or FP32 checkpoint")
    activation = next((config[key] for key in family.activation_keys if config.get(key)), family.activation)
    if values.tidy(activation) not in ACTIVATIONS.get(workload.activation, ()):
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


def _epsilon(config: Mapping[str, Any], layout: BlockNames) -> float:
    key = next((key for key in layouts.EPSILON_KEYS if config.get(key) is not None), None)
    return layout.epsilon if key is None else values.number(key, config[key])


def _modules(checkpoint: Checkpoint, prefix: str, layout: BlockNames, expert: int | None) -> dict[str, str]:
    """Returns the stored names of the `up`, `down` and any `gate` module of the MLP, or of one expert."""
    _unstack(checkpoint, prefix, expert or 0)
    names = layout.gate, layout.up, layout.down
    for templates in layouts.EXPERT_NAMES:
        if any(name.startswith(prefix + templates[0].partition("{}")[0]) for name in checkpoint.tensors):
            gate, up, down = (template.format(expert or 0) for template in templates)
            names = gate, up, down
            break
    else:
        if expert is not None:
            raise InputError(f"{prefix[:-1]} of {checkpoint.where} has no experts; leave out --expert")
    return {role: prefix + name for role, name in zip(("gate", "up", "down"), names, strict=True) if name}


def _unstack(checkpoint: Checkpoint, prefix: str, expert: int) -> None:
    """Where one tensor holds all experts, adds one expert's slice under the name it has when stored apart."""
    for projection in ("gate_up_proj", "down_proj"):
        if (stack := checkpoint.tensors.get(name := f"{prefix}mlp.experts.{projection}")) is not None:
            check_floats(f"{name} of {checkpoint.where}", stack, stack.shape)
            if expert >= stack.shape[0]:
                raise InputError(
                    f"there is no expert {expert}: {name} holds experts 0 to {stack.shape[0] - 1}"
                )
            own = stack[(slice(expert, expert + 1),)][0]
            checkpoint.tensors[f"{prefix}mlp.experts.{expert}.{projection}.weight"] = own


def _read_mlp(
    checkpoint: Checkpoint, modules: Mapping[str, str], layout: BlockNames, workload: Workload
) -> list[LayerWeights]:
    outer, inner = workload.dims[:2]
    wanted: dict[str, Wanted] = {}
    for role, module in modules.items():
        shape = (outer, inner) if role == "down" else (inner, outer)
        wanted[f"{module}.weight"] = Wanted(shape[::-1] if layout.transposed else shape)
        if workload.bias:
            wanted[f"{module}.bias"] = Wanted(shape[:1], optional=True)
    arrays = _read(checkpoint, wanted)
    weights = {role: arrays[f"{module}.weight"] for role, module in modules.items()}
    weights = {role: weight.T if layout.transposed else weight for role, weight in weights.items()}
    biases = {role: arrays.get(f"{module}.bias") for role, module in modules.items()}
    return [
        LayerWeights(
            weights["up"], bias=biases["up"], gate=weights.get("gate"), gate_bias=biases.get("gate")
        ),
        LayerWeights(weights["down"], bias=biases["down"]),
    ]


def _read_norm(
    checkpoint: Checkpoint, prefix: str, layout: BlockNames, width: int, epsilon: float
) -> NormWeights:
    modules = [prefix + name for name in layout.norms]
    module = next((name for name in modules if f"{name}.weight" in checkpoint.tensors), modules[0])
    scale, shift = f"{module}.weight", f"{module}.bias"
    arrays = _read(checkpoint, {scale: Wanted((width,)), shift: Wanted((width,), optional=True)})
    return NormWeights(
        arrays[scale].astype(np.float32) + layout.norm_offset, shift=arrays.get(shift), epsilon=epsilon
    )


def _read(checkpoint: Checkpoint, wanted: Mapping[str, Wanted]) -> dict[str, NDArray[Any]]:
    """Reads the wanted tensors whole, and refuses any other tensor of their modules."""
    found = checkpoint.find(wanted, modules=(name.rpartition(".")[0] + "." for name in wanted))
    return {name: found[name][tuple(slice(0, size) for size in wanted[name].shape)] for name in found}
