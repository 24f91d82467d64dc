"""The time that no strategy can beat."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.ops.routing import routed


def floor_us(case: Case) -> Quantity:
    """Returns the longer of `peak_us` and the time to read the weights and the cached prefix once.

    It depends only on the workload and the devices. HBM runs at its peak, and L2 is taken to be full of
    weights when the run starts.
    """
    gpu, gpus = case.system.gpu, len({device.gpu for device in case.placement})
    read_bytes = _all_read_bytes(case.workload)
    return np.maximum(peak_us(case), (read_bytes / gpus - gpu.l2_mb * 1e6) / (gpu.hbm_gb_s * 1e3))


def peak_us(case: Case) -> float:
    """Returns the time for all FLOP at the peak of all the case's SMs, at the top clock."""
    gpu = case.system.gpu
    sm_cycles = sum(flop / gpu.peak_flop_per_cycle(size) for size, flop in _all_flop(case.workload).items())
    sms = sum(device.sms for device in case.placement)
    return float(sm_cycles / sms / case.system.power.top_clock_ghz / 1e3)


@lru_cache(maxsize=4)  # Every strategy of a comparison asks for the same workload's.
def _all_flop(workload: Workload) -> Mapping[float, float]:
    """Returns the workload's FLOP by the size of their operands."""
    batch, flop = workload.batch, defaultdict[float, float](float)
    for node in workload.graph.nodes:
        flop[node.operand_bytes] += batch.requests * node.flop(Span(batch.cached, batch.tokens))
    return flop


@lru_cache(maxsize=4)
def _all_read_bytes(workload: Workload) -> float:
    batch = workload.batch
    return sum(_read_bytes(node, batch) for node in workload.graph.nodes)


def _read_bytes(node: Node, batch: Batch) -> float:
    """Returns the bytes of weights and cached KV that a node reads. An expert with no tokens reads none."""
    if isinstance(node, Experts):
        return float(
            routed(node, batch.rows).active / node.mlp.experts * sum(m.nbytes for m in node.matrices)
        )
    size = sum(weight.nbytes for weight in node.weights if weight.kind == "matrix")
    token_bytes = sum(tensor.width * tensor.dtype.itemsize for tensor in node.inputs if tensor.cached)
    past_bytes = node.cached_tokens_read(batch.cached) * token_bytes + bool(batch.cached) * node.state_bytes
    return float(size + batch.requests * past_bytes)
