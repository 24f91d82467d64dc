"""The analytical model: formulas over a Plan's operations, for one case or for arrays of cases."""

from ctaflow.sim.analytic.floor import floor_us
from ctaflow.sim.analytic.model import estimate
from ctaflow.sim.analytic.ring import SAMPLE_LAYERS, Ring

__all__ = ["SAMPLE_LAYERS", "Ring", "estimate", "floor_us"]
