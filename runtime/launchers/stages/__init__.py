"""The tiled operations of a Plan: their kernels, the protocol's state, and their launches."""

from ctaflow.runtime.launchers.stages.choice import load_stage
from ctaflow.runtime.launchers.stages.stages import StageOptions, Stages

__all__ = ["StageOptions", "Stages", "load_stage"]
