"""Replays traffic in real time on this machine's GPUs, by the scheduler that `capacity` predicts with.

Token ids and cached keys are random, as in `measure`. A chunk attends to as many keys as its position says,
in a cache that stays in place as an engine's does, and no result is handed back.
"""

from ctaflow.runtime.serving.replaying import measure_replay

__all__ = ["measure_replay"]
