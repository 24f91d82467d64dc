"""The time that no strategy can beat."""

import numpy as np

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.hardware.system import System
from ctaflow.sim.plan.plan import Plan


def floor_us(plan: Plan, system: System) -> Quantity:
    """The longer of all FLOP at the peak of the plan's SMs, and all weights at the peak of their HBM.

    It depends on the workload and the devices alone. The clock is the top one, and L2 is taken to be full of
    weights when the run starts.
    """
    workload, gpu = plan.workload, system.gpu
    sms = sum(device.sms for device in plan.devices)
    flop_per_us = sms * gpu.peak_flop_per_cycle(workload.element_bytes) * system.power.top_clock_ghz * 1e3
    gpus = len({device.gpu for device in plan.devices})
    weight_bytes = sum(layer.weights for layer in workload.layers) * workload.element_bytes
    loading_us = (weight_bytes / gpus - gpu.l2_mb * 1e6) / (gpu.hbm_gb_s * 1e3)
    return np.maximum(workload.flop / flop_per_us, loading_us)
