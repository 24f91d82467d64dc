"""The kinds of measured rows other than cases. Each is a CSV table whose columns are its fields."""

from dataclasses import dataclass

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE, KernelKind
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing

CLOCK_WIDTH = 8192
"""Every side of the GEMM behind the clock's rows."""


@dataclass(frozen=True, kw_only=True)
class ClockRow:
    """A kernel of ours on an 8192³ GEMM with some SMs busy: the medians over its tiles."""

    gpu: str
    kernel: KernelKind = "plain"
    data: str = "normal"
    sms: int
    row_group: int
    """Tile rows a band."""
    tile_us: float
    tile_cycles: float


@dataclass(frozen=True, kw_only=True)
class SustainRow:
    """The same GEMM by cuBLAS, once it has run without a pause for some time."""

    gpu: str
    busy_for_ms: float
    latency_us: float


@dataclass(frozen=True, kw_only=True)
class MicroRow:
    """A microbenchmark. `formulas.FORMULAS` says what each one times and what its size counts."""

    gpu: str
    benchmark: str
    sms: int = 1
    size: int = 1
    latency_us: float


@dataclass(frozen=True, kw_only=True)
class PartRow:
    """What the rows of a part have in common with those of a case table."""

    system: str = ""
    set: str = ""
    duty: str = "rested"
    latency_us: float
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class AttentionRow(PartRow):
    """Causal attention of one request."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    """Left blank for none."""
    tokens: int
    implementation: str = "cudnn"


@dataclass(frozen=True, kw_only=True)
class CollectiveGemmRow(PartRow):
    """A GEMM of m x k by k x n, sharded over the devices, with the collective before or after it."""

    devices: int
    pattern: str
    implementation: str
    m: int
    n: int
    k: int


@dataclass(frozen=True, kw_only=True)
class ExpertsRow(PartRow):
    """The busiest rank's share of a gated layer of experts, without its communication."""

    gpu: str = ""
    """Stands for its HGX preset, if the row names no system."""
    dtype: str = "bf16"
    hidden: int
    expert_width: int
    experts: int
    top_k: int
    tp: int = 1
    """Ranks that share each expert's width."""
    ep: int = 1
    """Ranks that the experts are dealt out to."""
    routing: str = "balanced"
    tokens: int
    duty: str = "looped"
    repeats: int = 6
    """As NVIDIA's aiconfigurator times them, which is too few for the power limit to settle."""


def clock_gemm(system: System, sms: int, band: int, kernel: KernelKind) -> Case:
    """The case behind a `ClockRow`."""
    settings = Settings("pipeline", split="layers", kernel=kernel, tile=PLAIN_TILE, band=band, release="band")
    partition = sms if sms < system.gpu.sms else None
    return Case(_clock_workload(), system, devices=1, sms=partition, settings=settings)


def sustained_gemm(system: System, repeats: int) -> Case:
    """The case behind a `SustainRow`."""
    timing = Timing(duty="looped", repeats=repeats)
    return Case(_clock_workload(), system, devices=1, settings=Settings("single"), timing=timing)


def _clock_workload() -> Workload:
    return Workload(CLOCK_WIDTH, (CLOCK_WIDTH, CLOCK_WIDTH))
