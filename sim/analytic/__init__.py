"""The analytical model: formulas over a Plan's operations, for one case or for arrays of cases.

It never looks at a single CTA, so its cost doesn't grow with the prompt. That lets the planner screen
hundreds of settings, and the fit try many sets of parameters at once.
"""

from ctaflow.sim.analytic.floor import floor_us, peak_us
from ctaflow.sim.analytic.model import estimate

__all__ = ["estimate", "floor_us", "peak_us"]
