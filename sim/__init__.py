"""Predicts the latency of a workload on a system. Nothing here needs CUDA.

A Case becomes a Layout (`strategies`) and then a Plan (`plan`), which the simulator (`des`) or the analytical
model (`analytic`) times. The `planner` searches over those steps. The runtime executes the same Plans, so a
prediction and a measurement describe the same work.
"""

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import CtaflowError, HardwareError, InputError, StallError
from ctaflow.sim.graph.user import UserKernel
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.inputs.models import load_model
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.inputs.traffic import load_traffic
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.planner import compare, predict, predict_array
from ctaflow.sim.planner.results import Comparison, Prediction
from ctaflow.sim.pool import capacity
from ctaflow.sim.pool.results import Capacity
from ctaflow.sim.pool.traffic import Traffic

__all__ = [
    "Capacity",
    "Case",
    "Comparison",
    "CtaflowError",
    "HardwareError",
    "InputError",
    "Prediction",
    "Settings",
    "StallError",
    "System",
    "Timing",
    "Trace",
    "Traffic",
    "UserKernel",
    "Workload",
    "capacity",
    "compare",
    "load_model",
    "load_system",
    "load_traffic",
    "predict",
    "predict_array",
]
