"""A workload's parameters, as a caller gives them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.tensors import to_host
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Layer, Workload

Array = Any
"""A NumPy or CuPy array or a PyTorch tensor, of any floating-point type."""


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """`activation(x @ weight.T + bias)`, or `activation(x @ gate.T + gate_bias) * (x @ weight.T + bias)`."""

    weight: Array
    """Of shape (outputs, inputs), as in `torch.nn.Linear`."""
    _: KW_ONLY
    bias: Array | None = None
    gate: Array | None = None
    gate_bias: Array | None = None


@dataclass(frozen=True, eq=False)
class NormWeights:
    scale: Array
    _: KW_ONLY
    shift: Array | None = None
    epsilon: float = 1e-5


@dataclass(frozen=True, eq=False)
class Weights:
    """One entry for each layer of each block, and one norm for each block if the workload has norms."""

    layers: Sequence[LayerWeights]
    norms: Sequence[NormWeights] = ()


def checked(weights: Weights | Sequence[Array], workload: Workload) -> Weights:
    """The same weights as NumPy arrays, if they are exactly those that the workload needs."""
    if not isinstance(weights, Weights):
        weights = Weights([w if isinstance(w, LayerWeights) else LayerWeights(w) for w in weights])
    norms = 0 if workload.norm == "none" else workload.blocks
    for what, given, needed in (
        ("layers", weights.layers, len(workload.layers)),
        ("norms", weights.norms, norms),
    ):
        if len(given) != needed:
            raise InputError(f"the workload has {needed} {what}, but the weights have {len(given)}")
    layers = [_checked_layer(f"layer {i}", w, workload.layers[i]) for i, w in enumerate(weights.layers)]
    return Weights(
        layers, [_checked_norm(f"norm {i}", w, workload.dims[0]) for i, w in enumerate(weights.norms)]
    )


def _checked_layer(name: str, given: LayerWeights, layer: Layer) -> LayerWeights:
    gated, shape = layer.projections == 2, (layer.outputs, layer.inputs)
    if gated != (given.gate is not None) or (given.gate_bias is not None and not gated):
        rule = "needs a gate: use LayerWeights(up, gate=gate)" if gated else "takes no gate"
        raise InputError(f"{name} has the activation {layer.activation!r}, so it {rule}")
    if not layer.bias and (given.bias is not None or given.gate_bias is not None):
        raise InputError(f"{name} was given a bias, but the workload has none: set bias=True")
    return LayerWeights(
        _shaped(f"the weight of {name}", given.weight, shape),
        gate=_optional(f"the gate of {name}", given.gate, shape),
        bias=_optional(f"the bias of {name}", given.bias, shape[:1]),
        gate_bias=_optional(f"the gate's bias of {name}", given.gate_bias, shape[:1]),
    )


def _checked_norm(name: str, given: NormWeights, width: int) -> NormWeights:
    if not 0 <= given.epsilon < 1:
        raise InputError(f"the epsilon of {name} must be from 0 to 1, not {given.epsilon!r}")
    return NormWeights(
        _shaped(f"the scale of {name}", given.scale, (width,)),
        shift=_optional(f"the shift of {name}", given.shift, (width,)),
        epsilon=given.epsilon,
    )


def _optional(what: str, array: Array | None, shape: tuple[int, ...]) -> NDArray[Any] | None:
    return None if array is None else _shaped(what, array, shape)


def _shaped(what: str, array: Array, shape: tuple[int, ...]) -> NDArray[Any]:
    host = to_host(array)
    if host.shape != shape:
        hint = ": transpose it" if host.shape == shape[::-1] else ""
        raise InputError(f"{what} has the shape {host.shape}, and the workload needs {shape}{hint}")
    if not (np.issubdtype(host.dtype, np.floating) or host.dtype.name == "bfloat16"):
        raise InputError(f"{what} holds {host.dtype}; dequantise it to BF16, FP16 or FP32")
    return host
