"""cuBLAS's GEMM: the work that follows from its tiling, on a whole GPU or on a partition."""

from dataclasses import dataclass, replace

from ctaflow.sim.arrays import Quantity, ceil_div, choose, larger, smaller
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.linear import Linear
from ctaflow.sim.graph.precision import LINEAR_TYPES, LinearType
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.hardware.reuse import Walk, tile_traffic
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.cublas_tiling import K_STEP, PAIR, CublasTiling, pick_tiling
from ctaflow.sim.ops.narrow import energy_ratio, relative_efficiency, widening_efficiency
from ctaflow.sim.ops.operation import Kernel, Site

_BAND = 4
"""The number of rows or columns of tiles that a whole GPU walks together."""
_LATER_ROUNDS_ON_A_QUARTER = 3
_FP32_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class CublasGemm(Kernel):
    """A GEMM by cuBLAS, with nothing fused into it. It also stands for engines' weight-only kernels."""

    pattern = required = (Linear,)

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        system, source, n = site.system, self.sources[0], self.targets[0].columns.size
        m, k, linear = rows.size, source.columns.size, self.anchor(Linear).linear_type
        work = gemm_work(
            system, m, n, k, sms=site.device.sms, linear=linear, contention=contention, cold=site.cold
        )
        if not site.host_readers:
            return work
        tiling = pick_tiling(m, n, k, system.gpu.architecture, system.gpu.sms, narrow=linear.operand != BF16)
        loads = ceil_div(n, tiling.n * choose(tiling.pairs_share_weights, 1, PAIR))
        return replace(work, cycles=larger(work.cycles, site.host_read_cycles(loads * m * source.row_bytes)))


def gemm_work(
    system: System,
    m: Quantity,
    n: Quantity,
    k: Quantity,
    *,
    sms: Quantity,
    linear: LinearType = LINEAR_TYPES["bf16"],
    contention: Quantity = 1.0,
    cold: bool = False,
) -> Work:
    """Returns the work of multiplying an m x k input by n x k weights on `sms` SMs.

    `contention` is the number of busy SMs on the whole GPU, divided by `sms`.
    """
    gpu, cublas, dtype = system.gpu, system.cublas, linear.operand
    tiling = pick_tiling(m, n, k, gpu.architecture, gpu.sms, narrow=dtype != BF16)
    # A partition takes SMs from several GPCs, and no cluster spans two of those.
    usable_sms = choose((tiling.cluster > PAIR) & (sms < gpu.sms), larger(sms - tiling.cluster, 1), sms)
    ctas = smaller(tiling.tiles, gpu.sms)
    waves = _waves(tiling.tiles, ctas, usable_sms)

    depth = ceil_div(k, K_STEP * tiling.splits) * K_STEP
    flop_per_cycle = gpu.peak_flop_per_cycle(dtype.itemsize)
    loaded_bytes = (tiling.m * dtype.itemsize + tiling.n * linear.stored.itemsize) * depth
    busy_sms = smaller(ctas, usable_sms)
    l2_bytes_per_cycle = gpu.l2_bytes_per_cycle / (contention * busy_sms)
    feed_bytes_per_cycle = smaller(cublas.feed_bytes_per_cycle, l2_bytes_per_cycle / cublas.l2_share)
    tensor_cycles = 2 * tiling.m * tiling.n * depth / flop_per_cycle
    efficiency = cublas.efficiency * relative_efficiency(system, dtype) * widening_efficiency(system, linear)
    loop_cycles = gpu.overlapped(tensor_cycles / efficiency, loaded_bytes / feed_bytes_per_cycle)
    tile_cycles = loop_cycles + cublas.epilogue_cycles * tiling.m * tiling.n / (128 * 256)
    split = tiling.splits > 1
    partial_bytes = split * tiling.splits * m * n * _FP32_BYTES
    summing_cycles = partial_bytes / (sms * cublas.split_bytes_per_cycle)
    # On Hopper, the tiles that no CTA owns wait in a queue, which a memset clears first.
    has_queue = (gpu.architecture == "hopper") & (tiling.tiles > 2 * ctas)
    clearing_us = has_queue * (system.launch.gap_us + system.launch.small_kernel_us)
    cycles = waves * tile_cycles + ceil_div(ctas, usable_sms) * cublas.start_cycles + summing_cycles
    hbm_bytes = _hbm_bytes(system, tiling, (m, n, k), usable_sms, linear, contention, cold)
    fixed_us = clearing_us + split * cublas.split_us + (dtype != BF16) * system.narrow.launch_us
    return Work(
        cycles=cycles,
        sms=busy_sms,
        tensor_cycles=2.0 * m * n * k / flop_per_cycle * energy_ratio(system, dtype),
        l2_bytes=tiling.tiles * loaded_bytes * cublas.l2_share + m * n * BF16.itemsize + 2 * partial_bytes,
        hbm_bytes=hbm_bytes,
        fixed_us=fixed_us + _exposed_start_us(system, cycles, hbm_bytes * contention),
        waves=larger(tiling.tiles / usable_sms, 1.0),
    )


def _exposed_start_us(system: System, cycles: Quantity, hbm_bytes: Quantity) -> Quantity:
    """Returns what a GEMM's start adds where HBM is the limit, since no weights stream until it is over."""
    start_cycles, cycles_per_us = system.cublas.start_cycles, system.power.top_clock_ghz * 1e3
    hbm_cycles = hbm_bytes / system.gpu.hbm_bytes_per_us * cycles_per_us
    return smaller(larger(start_cycles + hbm_cycles - cycles, 0.0), start_cycles) / cycles_per_us


def _waves(tiles: Quantity, ctas: Quantity, sms: Quantity) -> Quantity:
    """Returns the waves of a persistent kernel that has `ctas` CTAs but may get fewer SMs.

    Each CTA owns its first two tiles and takes the rest from a queue. On a partition, the CTAs that start
    last still have their own two to do when the queue is empty, which costs about one more wave. With fewer
    tiles than that, the CTAs that have only one fill most of the gaps.
    """
    last_to_start = (ctas - 1) % sms + 1
    tail = choose(tiles + last_to_start >= 2 * ctas, sms, sms // 4) * (tiles > ctas)
    return ceil_div(tiles + larger(tail - last_to_start, 0), sms)


def _hbm_bytes(
    system: System,
    tiling: CublasTiling,
    shape: tuple[Quantity, Quantity, Quantity],
    sms: Quantity,
    linear: LinearType,
    contention: Quantity,
    cold: bool,
) -> Quantity:
    """Returns a GEMM's HBM traffic. CTAs walk the grid along the side on which they pair up, in bands."""
    gpu, cublas, (m, n, k) = system.gpu, system.cublas, shape
    rows, columns = ceil_div(m, tiling.m), ceil_div(n, tiling.n)
    input_bytes, weight_bytes = (
        m / rows * k * linear.operand.itemsize,
        n / columns * k * linear.stored.itemsize,
    )

    def as_walked(of_input: Quantity, of_weights: Quantity) -> tuple[Quantity, Quantity]:
        swap = tiling.pairs_share_weights
        return choose(swap, of_weights, of_input), choose(swap, of_input, of_weights)

    (lines, length), (shared_bytes, own_bytes) = (
        as_walked(rows, columns),
        as_walked(input_bytes, weight_bytes),
    )
    # A CTA's own two tiles lie a whole GPU's wave apart, so a grid of just those keeps no lines in step.
    has_two_each = ceil_div(tiling.tiles, gpu.sms) == 2
    band = smaller(choose(sms < gpu.sms, choose(has_two_each, 1.0, cublas.lines_in_step), _BAND), lines)
    output_bytes = m * n * BF16.itemsize / (rows * columns)
    walk = Walk(lines, length, band, sms, shared_bytes, own_bytes, output_bytes)
    traffic = tile_traffic(gpu, walk, contention=contention)

    # Clusters are never quite in step. On a partition they start one by one as SMs come free, and get
    # further apart with each round. One finds its line's operand in L2 only if it is not too far behind.
    later_rounds = larger(smaller(tiling.tiles, gpu.sms) / sms - 1, 0.0)
    drift = cublas.first_drift + cublas.drift * (later_rounds / _LATER_ROUNDS_ON_A_QUARTER) ** 2
    lag_bytes = drift * contention * walk.in_flight * (input_bytes + weight_bytes)
    rereads = larger(1 / tiling.cluster - 1 / smaller(walk.in_flight / band, length), 0.0)
    reread_bytes = shared_bytes * rereads * gpu.miss_share(lag_bytes)

    input_read, weights_read = as_walked(traffic.input_bytes + reread_bytes, traffic.weight_bytes)
    weights_read = larger(weights_read, (1.0 if cold else cublas.cold_share) * weight_bytes / rows)
    return rows * columns * (input_read + weights_read + traffic.output_bytes)
