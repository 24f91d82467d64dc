"""Fits the models' parameters to measurements, and reports how well the models then predict.

A prediction is only worth its error band, so one shape in three is held out of every fit, and the errors on
those rows go into the profile. `bench` takes measurements on a GPU, and the fit needs none. `node` is the
acceptance test of a delivered machine.
"""

from ctaflow.calibrate.calibration import calibrate
from ctaflow.calibrate.hiding import validate_laws
from ctaflow.calibrate.presets import rebuild_presets
from ctaflow.calibrate.results import Calibration, Validation
from ctaflow.calibrate.validation import validate

__all__ = ["Calibration", "Validation", "calibrate", "rebuild_presets", "validate", "validate_laws"]
