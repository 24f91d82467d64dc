"""One MLP block of a model, from its safetensors files. No code of the model's is ever run."""

from ctaflow.runtime.weights.checkpoints.block import load_weights

__all__ = ["load_weights"]
