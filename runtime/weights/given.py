"""Describes and checks the weights that a caller gives for a workload."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ctaflow.runtime.cuda.tensors import to_host
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.elementwise import Norm
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.linear import Linear
from ctaflow.sim.inputs.files import PathLike

Array = Any
"""A NumPy or CuPy array or a PyTorch tensor, of any floating-point type."""
_FLOATS = ("bfloat16", "float16", "float32", "float64", "float128", "<f", ">f", "BF16", "F16", "F32", "F64")
_FP8 = ("float8_e4m3fn", "F8_E4M3")
"""The names of floating-point types in NumPy, PyTorch and safetensors."""


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """`activation(x @ weight.T + bias)`, or `activation(x @ gate.T + gate_bias) * (x @ weight.T + bias)`."""

    weight: Array
    """The matrix, of shape (outputs, inputs) as in `torch.nn.Linear`."""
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


GivenWeights = Weights | Sequence[Array] | PathLike | Mapping[str, Array]
"""For an MLP, `Weights` or just its matrices. For a decoder, a checkpoint's folder or a state dict."""


class NamedWeights(NamedTuple):
    """Weights by the names that a Graph gives them."""

    arrays: Mapping[str, Any]
    """Arrays that can be sliced as NumPy's can. A bias that is missing counts as zero."""
    epsilons: Mapping[str, float] = {}
    """The epsilon of each norm that overrides the Graph's."""
    tables: Mapping[str, Any] = {}
    """Embedding tables, kept apart because a tied LM head shares its table's name but may differ from it."""


def named(weights: Weights | Sequence[Array], graph: Graph) -> NamedWeights:
    """Returns an MLP's weights as named NumPy arrays. Raises unless they are just what the graph needs."""
    if not isinstance(weights, Weights):
        weights = Weights([w if isinstance(w, LayerWeights) else LayerWeights(w) for w in weights])
    layers = [node for node in graph.nodes if isinstance(node, Linear)]
    norms = [node for node in graph.nodes if isinstance(node, Norm)]
    for what, given, needed in (("layers", weights.layers, layers), ("norms", weights.norms, norms)):
        if len(given) != len(needed):
            raise InputError(f"the workload has {len(needed)} {what}, but the weights have {len(given)}")

    arrays: dict[str, NDArray[Any]] = {}
    for node, layer in zip(layers, weights.layers, strict=True):
        arrays |= _layer_arrays(node, layer, biased=f"{node.name}.bias" in graph.weights)
    for norm, given_norm in zip(norms, weights.norms, strict=True):
        arrays |= _norm_arrays(norm, given_norm)
    return NamedWeights(arrays, {n.name: each.epsilon for n, each in zip(norms, weights.norms, strict=True)})


def _layer_arrays(node: Linear, given: LayerWeights, *, biased: bool) -> dict[str, NDArray[Any]]:
    name, gated, shape = node.name, len(node.weights) == 2, node.weights[0].shape
    if gated != (given.gate is not None) or (given.gate_bias is not None and not gated):
        rule = "needs a gate: use LayerWeights(up, gate=gate)" if gated else "takes no gate"
        raise InputError(f"{name} has {'a' if gated else 'no'} gated activation, so it {rule}")
    if not biased and (given.bias is not None or given.gate_bias is not None):
        raise InputError(f"{name} was given a bias, but the workload has none: set bias=True")
    arrays = {f"{name}.weight": shaped(f"the weight of {name}", given.weight, shape)}
    for key, what, array, wanted in (
        (f"{name} gate.weight", "gate", given.gate, shape),
        (f"{name}.bias", "bias", given.bias, shape[:1]),
        (f"{name} gate.bias", "gate's bias", given.gate_bias, shape[:1]),
    ):
        if array is not None:
            arrays[key] = shaped(f"the {what} of {name}", array, wanted)
    return arrays


def _norm_arrays(node: Norm, given: NormWeights) -> dict[str, NDArray[Any]]:
    name, shape = node.name, node.weights[0].shape
    if not 0 <= given.epsilon < 1:
        raise InputError(f"the epsilon of {name} must be from 0 to 1, not {given.epsilon!r}")
    arrays = {f"{name}.weight": shaped(f"the scale of {name}", given.scale, shape)}
    if given.shift is not None:
        arrays[f"{name}.bias"] = shaped(f"the shift of {name}", given.shift, shape)
    return arrays


def shaped(what: str, array: Array, shape: tuple[int, ...]) -> NDArray[Any]:
    host = to_host(array)
    check_floats(what, host, shape)
    return host


def check_floats(what: str, array: Array, shape: tuple[int, ...], *, fp8: bool = False) -> None:
    if (own := tuple(array.shape)) != shape:
        hint = ": transpose it" if own == shape[::-1] else ""
        if ".weight_scale" in what:
            hint = ". Only FP8 weights with a scale for each block of 128 x 128 can run"
        raise InputError(f"{what} has the shape {own}, and the workload needs {shape}{hint}")
    dtype = str(array.dtype).removeprefix("torch.")
    if fp8 and dtype not in _FP8:
        raise InputError(
            f"{what} holds {array.dtype}, not FP8 (E4M3). Set dtype to bf16 for a checkpoint that isn't "
            "quantised. One with only some layers in FP8 can't run"
        )
    if not fp8 and not dtype.startswith(_FLOATS):
        raise InputError(f"{what} holds {array.dtype}; dequantise it to BF16, FP16 or FP32")
