"""A model's decoder, or one MLP block of it, from its safetensors files. None of its code is run."""

from ctaflow.runtime.weights.checkpoints.block import load_weights

__all__ = ["load_weights"]
