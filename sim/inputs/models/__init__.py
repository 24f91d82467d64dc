"""A model's MLP block or its whole decoder, from its config. No code of the model's is ever run."""

from ctaflow.sim.inputs.models.block import load_model
from ctaflow.sim.inputs.models.decoder import read_decoder

__all__ = ["load_model", "read_decoder"]
