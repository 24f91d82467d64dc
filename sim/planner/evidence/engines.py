"""How far a served prediction moves from one serving engine to another."""

import numpy as np

from ctaflow.sim import analytic
from ctaflow.sim.case import Case
from ctaflow.sim.planner import samples
from ctaflow.sim.strategies import layout_of

ENGINE_RANGE_US = (25.0, 80.0)
"""The host's times for a launch span this range in the published runs of vLLM and SGLang, with a margin."""
_KEY = "launch.engine_us"


def band_of_engines(case: Case) -> float:
    """Returns the share by which the latency changes with the fastest or the slowest engine's host.

    It is 0 unless the case is served. A value of `launch.engine_us` that the user has set is taken as exact.
    """
    system = case.system
    if case.timing.launch != "served" or _KEY in system.overrides:
        return 0.0
    hosts = system.varied({_KEY: np.array([system[_KEY], *ENGINE_RANGE_US])})
    layout = layout_of(case)
    plan = samples.lowered(case, layout, samples.for_analysis(case, layout))
    latencies_us = np.asarray(analytic.estimate(plan, hosts, case.timing, itemised=False).latency_us)
    return float(np.abs(latencies_us / latencies_us[0] - 1).max())
