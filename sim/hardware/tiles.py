"""The work of one tile of a tiled operation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ctaflow.sim.arrays import Quantity, ceil_div, choose, larger, smaller, softly_larger
from ctaflow.sim.hardware.host_memory import host_read_cycles
from ctaflow.sim.hardware.kernels import PLAIN_TILE, cluster_size, takes_turns
from ctaflow.sim.hardware.parameters import parameter
from ctaflow.sim.hardware.protocol import Handover
from ctaflow.sim.hardware.reuse import Walk, tile_traffic
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.operations import Tiled, TiledGemm, UserStage
from ctaflow.sim.ops.eviction import eviction

if TYPE_CHECKING:
    from ctaflow.sim.hardware.system import System
    from ctaflow.sim.plan.plan import Plan

PLAIN_AREA = PLAIN_TILE.m * PLAIN_TILE.n
MMA_ROWS = {"hopper": 64, "blackwell": 128}
"""Rows of one tensor-core instruction. Each such slice of a tile reads the whole panel of weights."""
_FEED_SHARPNESS = 12
"""An L2 that is nearly full of requests also slows an SM that waits for its own port."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One of our GEMM kernels. The classical kernel has the plain one's main loop and epilogue."""

    efficiency: float = parameter(
        "", "The share of the tensor cores' peak in its main loop", 1.0, low=0.01, high=1
    )
    fill_cycles: float = parameter("cycles", "Filling and draining the main loop, for each tile", 800.0)
    epilogue_cycles: float = parameter(
        "cycles", "Tensor cores idle while 128 x 256 results are written out", 2400.0, better="lower"
    )
    activation_cycles: float = parameter("cycles", "What GELU or a gate adds to that", 1500.0)
    store_buffer_kb: float = parameter(
        "kB", "Output that an SM can leave behind as it starts its next tile", 32.768, better="higher"
    )
    start_us: float = parameter(
        "µs", "From the launch until its first loads have arrived", 1.5, better="lower"
    )
    busy_fence_us: float = parameter(
        "µs", "What a fence loses to the loads of the SM's next tile", 2.5, better="lower"
    )
    drift: float = parameter(
        "", "How many tiles' times its SMs get out of step if HBM is saturated", 0.35, high=16
    )
    drift_waves: float = parameter("", "The waves in which they get half as far", 1.0, low=0.001)
    speed: float = parameter(
        "", "For what-ifs: divides a tile's cycles, traffic and energy", 1.0, low=0.01, high=100, what_if=True
    )


TUNED = Kernel(fill_cycles=100.0, epilogue_cycles=900.0, store_buffer_kb=65.536, busy_fence_us=2.0)
"""Where the tuned kernel differs from the plain one by default."""


def kernel_of(system: System, op: Tiled) -> Kernel:
    """The section of the system that describes this operation's kernel."""
    return system.tuned if op.kernel == "tuned" else system.plain


def tile_bytes(plan: Plan, op: Tiled, tokens: Quantity) -> Quantity:
    """The output of a mean tile."""
    elements = tokens / op.grid_rows(tokens) * op.targets[0].columns.size / op.grid_columns
    return elements * plan.workload.element_bytes


def store_buffer_bytes(system: System, op: Tiled) -> Quantity:
    """Output that an SM can leave behind as it starts its next tile. A resting team keeps a whole tile."""
    resting_bytes = 2 * op.tile_shape[0] * op.tile_shape[1] if _hides_epilogue(system, op) else 0
    return kernel_of(system, op).store_buffer_kb * 1e3 + resting_bytes


def handover(
    system: System, plan: Plan, producer: Tiled, latency_us: Quantity = 0.0, *, busy: Quantity = False
) -> Handover:
    """`busy` says that the producer's SM goes on to another tile, whose loads its fence must wait behind."""
    backlog_us = smaller(kernel_of(system, producer).busy_fence_us, _loading_us(system, producer)) * busy
    counts, queues = signal_steps(plan, producer)
    costs = system.protocol.handover(latency_us, backlog_us, counts=counts, queues=queues)
    if not _hides_epilogue(system, producer):
        return costs
    # The epilogue costs no throughput, but the tile still waits for it, and only half of the warps do it.
    writing_us = 2 * _writing_cycles(system, producer) / system.power.top_clock_ghz / 1e3
    return costs._replace(store_us=costs.store_us + writing_us)


def signal_steps(plan: Plan, producer: Tiled) -> tuple[bool, bool]:
    """Whether it counts its tiles, and whether it fills a queue. A lone stage signals as if to itself."""
    consumers = (plan.operations[name] for name in plan.consumers[producer.name])
    consumer = next((op for op in consumers if isinstance(op, Tiled)), producer)
    queues = not consumer.starts_by_ranges
    return queues or consumer.tile_shape[0] > producer.tile_shape[0], queues


def _loading_us(system: System, op: Tiled) -> Quantity:
    """About how long one tile keeps loads in flight."""
    if isinstance(op, UserStage):
        return op.user.cta_us
    assert isinstance(op, TiledGemm)
    return 2 * op.tile.m * op.tile.n * op.k / system.gpu.flop_per_cycle / system.power.top_clock_ghz / 1e3


def tile_work(system: System, plan: Plan, op: Tiled, tokens: Quantity, *, crowd: Quantity = 1.0) -> Work:
    """A mean tile on one SM, main loop and epilogue. `crowd` is the GPU's busy SMs over those of `op`."""
    if isinstance(op, UserStage):
        moved = 2 * tile_bytes(plan, op, tokens)
        return Work(cycles=op.user.cta_us * system.power.top_clock_ghz * 1e3, l2_bytes=moved)
    assert isinstance(op, TiledGemm)
    return _gemm_tile(system, plan, op, tokens, crowd)


def epilogue_cycles(system: System, op: Tiled) -> Quantity:
    """The part of a tile's cycles that follows its main loop."""
    return 0.0 if _hides_epilogue(system, op) else _writing_cycles(system, op)


def _writing_cycles(system: System, op: Tiled) -> Quantity:
    if not isinstance(op, TiledGemm):
        return 0.0
    kernel = kernel_of(system, op)
    activation = 0.0 if op.activation in ("none", "relu") else kernel.activation_cycles
    # A tile that fills the registers leaves none to park its results in, so it has the plain epilogue.
    writing = (system.plain if op.tile.m * op.tile.n > PLAIN_AREA else kernel).epilogue_cycles
    rows, columns = op.tile_shape
    return (writing + activation) * rows * columns / PLAIN_AREA / kernel.speed


def _hides_epilogue(system: System, op: Tiled) -> bool:
    """Whether one team of warps starts the next main loop while the other writes a tile out."""
    hopper = system.gpu.architecture == "hopper"
    return hopper and isinstance(op, TiledGemm) and op.kernel == "tuned" and takes_turns(op.tile)


def _gemm_tile(system: System, plan: Plan, op: TiledGemm, tokens: Quantity, crowd: Quantity) -> Work:
    gpu, kernel, size = system.gpu, kernel_of(system, op), plan.workload.element_bytes
    walk = _walk(system, plan, op, tokens)
    m, n, k = op.tile.m, op.tile.n, _depth(op)
    tensor_cycles = 2 * m * n * k / gpu.peak_flop_per_cycle(size)
    smem_cycles = (m + ceil_div(m, MMA_ROWS[gpu.architecture]) * n) * k * size / gpu.smem_bytes_per_cycle
    # A cluster takes neighbours in the queue, which lie in one column of a band, or else in one row.
    in_column = smaller(walk.band, walk.rows) > 1
    input_bytes = walk.input_bytes / choose(in_column, 1, walk.cluster)
    own_bytes = input_bytes + walk.weight_bytes / choose(in_column, walk.cluster, 1)
    panel_bytes = walk.input_bytes + walk.weight_bytes
    loaded_bytes = own_bytes + gpu.multicast_share * (panel_bytes - own_bytes)
    l2_cycles = loaded_bytes * walk.in_flight * crowd / gpu.l2_bytes_per_cycle
    feed_cycles = softly_larger(panel_bytes / gpu.feed_bytes_per_cycle, l2_cycles, _FEED_SHARPNESS)
    cycles = larger(larger(tensor_cycles / kernel.efficiency, smem_cycles), feed_cycles)

    traffic = tile_traffic(gpu, walk, crowd=crowd, drift=_drift(system, kernel, walk, crowd, cycles))
    hbm_bytes = traffic.total_bytes
    cycles = larger(cycles, host_read_cycles(system, plan, op, input_bytes * walk.in_flight))
    if plan.producers[op.name] and system.protocol.sync == "lamport_software":
        # Tensor cores can't look for the sentinel, so threads do first; and someone must write it back.
        cycles = cycles + walk.input_bytes / system.protocol.sentinel_bytes_per_cycle
        hbm_bytes = hbm_bytes + walk.input_bytes / walk.columns

    fill_cycles = 0.0 if _hides_epilogue(system, op) else kernel.fill_cycles
    # Rows and columns past the edge are zeros, which take time but no energy.
    filled = tokens / (walk.rows * m) * op.n / (walk.columns * n)
    return Work(
        cycles=(cycles + fill_cycles) / kernel.speed + epilogue_cycles(system, op),
        tensor_cycles=tensor_cycles * filled / kernel.speed,
        l2_bytes=(loaded_bytes + walk.output_bytes) / kernel.speed,
        hbm_bytes=hbm_bytes / kernel.speed,
    )


def _drift(system: System, kernel: Kernel, walk: Walk, crowd: Quantity, cycles: Quantity) -> Quantity:
    """SMs start in step. Queueing for HBM pulls them apart, the more so the busier it is."""
    wave_bytes = walk.in_flight * crowd * tile_traffic(system.gpu, walk, crowd=crowd).total_bytes
    wave_us = cycles / system.power.top_clock_ghz / 1e3
    hbm_load = smaller(wave_bytes / wave_us / system.gpu.hbm_bytes_per_us, 1.0)
    waves = walk.rows * walk.columns / walk.sms
    return kernel.drift * hbm_load * waves / (waves + kernel.drift_waves)


def _depth(op: TiledGemm) -> int:
    """K, in whole steps of the main loop."""
    return int(ceil_div(op.k, op.tile.k)) * op.tile.k


def _walk(system: System, plan: Plan, op: TiledGemm, tokens: Quantity) -> Walk:
    fed, gpu = bool(plan.producers[op.name]), system.gpu
    rows, line_bytes = op.grid_rows(tokens), _depth(op) * plan.workload.element_bytes
    panels = tokens / rows * line_bytes, op.n / op.grid_columns * line_bytes
    kept_bytes, _ = eviction(op, tokens, fed, plan.workload.element_bytes, gpu.l2_mb * 1e6 / gpu.sms)
    # Those that run alone for one wave share their loads too.
    sharers = min(cluster_size(gpu.architecture, op.kernel), op.sms)
    sizes = *panels, tile_bytes(plan, op, tokens)
    return Walk(rows, op.grid_columns, op.walked_band(fed), op.sms, *sizes, sharers, kept_bytes)
