"""The rates that a healthy part reaches under the acceptance test's loads."""

from ctaflow.calibrate.node.machine import GEMM_SHAPE, LoadKind
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.planner import latency_us

HOST_LINK_FLOOR_GB_S = 10.0
"""Each way at once. An H200 on PCIe Gen5 x16 gives 30, and a Gen4 host or a far NUMA node clears it too."""
_B200_SUSTAINED_TFLOP_S = 1439.0
"""From stas00/ml-engineering. The preset is fitted to short loops, which end before the GPU is hot."""
_B200_REGISTER_STORES_GB_S = 628.0
"""From ParallelKittens (arXiv 2511.13940). The load stores from registers, and the preset's rate is TMA's.

The source counts in GiB. The 7% that this leaves out is margin, as the figure is that of one machine.
"""


def preset_rate(system: System, kind: LoadKind) -> float | None:
    """None for the link to the host, which depends on a server that the preset doesn't describe."""
    if kind == "compute":
        return _settled_tflop_s(system)
    if kind == "memory":
        return float(system.gpu.hbm_bytes_per_us) / 1e3
    return link_total_gb_s(system, 1) if kind == "link" else None


def link_total_gb_s(system: System, peers: int) -> float:
    """What one GPU's SMs can store to that many peers at once. Behind a switch, one peer fills the port."""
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
