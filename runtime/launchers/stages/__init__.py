"""The tiled operations of a Plan: their kernels, the protocol's state, and their launches."""

from ctaflow.runtime.launchers.stages.packing import GemmWeights, pack_weights
from ctaflow.runtime.launchers.stages.stages import StageOptions, Stages

__all__ = ["GemmWeights", "StageOptions", "Stages", "pack_weights"]
