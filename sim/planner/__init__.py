"""Finds a case's best settings, predicts its latency with reasons, and ranks the strategies.

A ranking is fair only if every strategy runs at its best, and simulating every setting would be too slow. So
the analytical model screens the settings and the simulator confirms the closest few. Both work on a sample of
a deep model's layers, and extrapolate to the rest.
"""

from ctaflow.sim.planner.arrays import predict_array
from ctaflow.sim.planner.comparison import compare
from ctaflow.sim.planner.prediction import predict
from ctaflow.sim.planner.search import latency_us, resolve

__all__ = ["compare", "latency_us", "predict", "predict_array", "resolve"]
