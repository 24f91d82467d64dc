"""Reads a model's weights from its safetensors files or a state dict, as transformers would load them.

`files` picks the files, and `reader` matches their tensors to the weights that are wanted. `decoder` asks it
for whole layers, and `block` for one MLP. A stored tensor that a run would ignore is refused, because the run
would then compute another model. No code that comes with a model is run.
"""

from ctaflow.runtime.weights.checkpoints.block import load_weights

__all__ = ["load_weights"]
