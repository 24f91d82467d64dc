"""The time that no strategy can beat."""

import numpy as np

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span


def floor_us(case: Case) -> Quantity:
    """The longer of all FLOP at the peak of the case's SMs, and all weights at the peak of their HBM.

    It depends on the workload and the devices alone. The clock is the top one, and L2 is taken to be full of
    weights when the run starts.
    """
    system = case.system
    graph, gpu, rows = case.workload.graph, system.gpu, Span(0, case.workload.tokens)
    sm_cycles = sum(
        node.flop(rows) / gpu.peak_flop_per_cycle(node.inputs[0].dtype.itemsize) for node in graph.nodes
    )
    computing_us = sm_cycles / sum(device.sms for device in case.placement) / system.power.top_clock_ghz / 1e3
    gpus = len({device.gpu for device in case.placement})
    weight_bytes = sum(w.size * w.dtype.itemsize for w in graph.weights.values() if w.kind == "matrix")
    return np.maximum(computing_us, (weight_bytes / gpus - gpu.l2_mb * 1e6) / (gpu.hbm_gb_s * 1e3))
