"""The rates that a healthy part reaches under the acceptance test's loads."""

from ctaflow.calibrate.node.machine import GEMM_SHAPE, LoadKind
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.planner import latency_us

HOST_LINK_FLOOR_GB_S = 10.0
"""The least rate of a host link in each direction, with both directions loaded at once.

An H200 on PCIe Gen5 x16 gives 30 GB/s, and a Gen4 host or a far NUMA node also clears the floor.
"""
_B200_SUSTAINED_TFLOP_S = 1439.0
"""A hot B200's GEMM rate, from stas00/ml-engineering. The preset is fitted to loops too short to heat it."""
_B200_REGISTER_STORES_GB_S = 628.0
"""A B200's rate of stores from registers to a peer, from ParallelKittens (arXiv 2511.13940).

The load stores from registers, while the preset's rate is TMA's. The source counts in GiB, and the 7% that
this leaves out serves as margin, since the figure is from one machine.
"""


def preset_rate(system: System, kind: LoadKind) -> float | None:
    """Returns the rate that a healthy part reaches. The host link has none, as it depends on the server."""
    if kind == "compute":
        return _settled_tflop_s(system)
    if kind == "memory":
        return float(system.gpu.hbm_bytes_per_us) / 1e3
    return link_total_gb_s(system, 1) if kind == "link" else None


def link_total_gb_s(system: System, peers: int) -> float:
    """Returns the rate at which one GPU's SMs store to `peers` peers at once.

    Behind a switch, one peer is enough to fill the GPU's port.
    """
    link = system.link
    share = min(peers * float(link.pair_share(system.node.gpus)), 1.0)
    if system.gpu.architecture == "blackwell":
        return _B200_REGISTER_STORES_GB_S * share
    return link.one_direction_gb_s * link.store_efficiency * share


def _settled_tflop_s(system: System) -> float:
    if system.gpu.architecture == "blackwell":
        return _B200_SUSTAINED_TFLOP_S
    rows, columns, depth = GEMM_SHAPE
    gemm = Workload(rows, (depth, columns))
    case = Case(gemm, system, devices=1, settings=Settings("single"), timing=Timing(duty="looped"))
    return gemm.flop / latency_us(case, "analytic") / 1e6
