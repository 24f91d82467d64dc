"""Launches a Plan's tiled operations, or stages, which hand tiles to one another while they run.

Unlike other launchers, stages share state: each one's kernel writes into the queues of its consumers.
"""

from ctaflow.runtime.launchers.stages.choice import load_stage
from ctaflow.runtime.launchers.stages.stages import StageOptions, Stages, tile_deadline_s

__all__ = ["StageOptions", "Stages", "load_stage", "tile_deadline_s"]
