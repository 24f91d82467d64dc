"""The analytical model: formulas over a Plan's operations, for one case or for arrays of cases."""

from ctaflow.sim.analytic.floor import floor_us
from ctaflow.sim.analytic.model import estimate

__all__ = ["estimate", "floor_us"]
