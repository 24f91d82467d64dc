"""Finds the weights of a decoder's Graph in a checkpoint. The Graph names them as transformers does."""

from collections.abc import Mapping

from ctaflow.runtime.weights.checkpoints.reader import Checkpoint, Wanted
from ctaflow.runtime.weights.given import Array, NamedWeights
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.tensors import FP8_BLOCK, Weight
from ctaflow.sim.inputs.files import PathLike

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def decoder_weights(source: PathLike | Mapping[str, Array], graph: Graph) -> NamedWeights:
    """Returns the Graph's weights from a model's folder or a state dict. None is read until it is sliced."""
    checkpoint = Checkpoint(source)
    tied = _HEAD not in graph.weights
    stored = {w: _stored_name(checkpoint, w, tied) for node in graph.nodes for w in node.weights}
    layers = {int(name.split(".")[2]) for name in graph.weights if name.startswith("model.layers.")}
    found = checkpoint.find(
        {name: Wanted(weight.shape, fp8=weight.dtype == FP8_BLOCK) for weight, name in stored.items()},
        modules=map(checkpoint.layer_prefix, sorted(layers)),
    )
    return NamedWeights(
        arrays={weight.name: found[name] for weight, name in stored.items() if weight.kind != "table"},
        tables={weight.name: found[name] for weight, name in stored.items() if weight.kind == "table"},
    )


def _stored_name(checkpoint: Checkpoint, weight: Weight, tied: bool) -> str:
    """Returns the name under which the checkpoint stores a weight.

    As in transformers, tying only fills a gap: the embedding and the LM head each use their own tensor if it
    is stored, and otherwise the other's. A Graph that ties them gives both the embedding's name.
    """
    if weight.name == _HEAD:
        return checkpoint.head_name() or _HEAD
    own = checkpoint.root + weight.name.removeprefix("model.")
    if tied and weight.name == _EMBEDDING and (weight.kind == "matrix" or own not in checkpoint.tensors):
        return checkpoint.head_name() or own
    return own
