"""Runs and times a Plan on real GPUs.

The runtime executes the same Plan that the models predict, so a gap between a predicted and a measured time
is the model's error and never a difference in schedule.
"""

from ctaflow.runtime.diagnosis import doctor
from ctaflow.runtime.execution.model import Model, Prefill, prepare_model
from ctaflow.runtime.execution.pipeline import Pipeline, prepare
from ctaflow.runtime.machine import detect_preset
from ctaflow.runtime.measurement.measuring import measure, measure_together
from ctaflow.runtime.measurement.tuning import measure_best
from ctaflow.runtime.results import Diagnosis, Measurement
from ctaflow.runtime.weights.checkpoints import load_weights
from ctaflow.runtime.weights.given import LayerWeights, NormWeights, Weights

__all__ = [
    "Diagnosis",
    "LayerWeights",
    "Measurement",
    "Model",
    "NormWeights",
    "Pipeline",
    "Prefill",
    "Weights",
    "detect_preset",
    "doctor",
    "load_weights",
    "measure",
    "measure_best",
    "measure_together",
    "prepare",
    "prepare_model",
]
