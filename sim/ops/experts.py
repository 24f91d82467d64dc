"""A serving engine's kernels for a layer of experts: the router, and grouped GEMMs over sorted rows."""

from dataclasses import dataclass, replace

from ctaflow.sim.arrays import Quantity, ceil_div, larger
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.experts import Experts, Router
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.hardware.kernels import PLAIN_TILE
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.cublas import gemm_work
from ctaflow.sim.ops.elementwise import moving_work
from ctaflow.sim.ops.narrow import energy_ratio
from ctaflow.sim.ops.operation import Kernel, Site
from ctaflow.sim.ops.routing import Routed, routed
from ctaflow.sim.ops.sequence import in_turn


@dataclass(frozen=True, kw_only=True)
class RouterKernel(Kernel):
    """A product by cuBLAS, and a pass over its scores for the top k."""

    pattern = required = (Router,)

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        system, sms, (experts, hidden) = site.system, site.device.sms, self.weights[0].shape
        scoring = gemm_work(
            system, rows.size, experts, hidden, sms=sms, contention=contention, cold=site.cold
        )
        picking = moving_work(system, rows.size * experts * BF16.itemsize, sms, contention=contention)
        return in_turn(site, scoring, picking)


@dataclass(frozen=True, kw_only=True)
class ExpertsKernel(Kernel):
    """Sorts copies of the rows by expert, runs each projection for all experts at once, and sums them.

    The sort needs all routes of a launch, so no tiles flow into it.
    """

    pattern = required = (Experts,)

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        node = self.anchor(Experts)
        load, (*ups, down) = routed(node, rows.size), node.matrices
        hidden, inner = (span.size for span in down.spans[1:])
        narrow, wide = node.dtype.itemsize, BF16.itemsize

        def moving(row_bytes: Quantity, copy_bytes: Quantity) -> Work:
            """So many bytes for each token, and for each of its copies."""
            moved_bytes = rows.size * row_bytes + load.rows * copy_bytes
            return moving_work(site.system, moved_bytes, site.device.sms, contention=contention)

        work = in_turn(
            site,
            moving(0, 2 * hidden * narrow),
            self._grouped_gemm(site, load, len(ups) * inner, hidden),
            moving(0, inner * (len(ups) * wide + narrow)),
            self._grouped_gemm(site, load, hidden, inner),
            moving((1 + node.adds_shared) * hidden * wide, hidden * wide),
        )
        return replace(work, fixed_us=site.system.grouped_gemm.launch_us)

    def _grouped_gemm(self, site: Site, load: Routed, n: int, k: int) -> Work:
        system, dtype, sms = site.system, self.anchor(Experts).dtype, site.device.sms
        kernel, flop_per_cycle = system.grouped_gemm, system.gpu.peak_flop_per_cycle(dtype.itemsize)
        efficiency = kernel.efficiency if dtype == BF16 else kernel.narrow_efficiency
        tile_m, tile_n, _ = PLAIN_TILE
        tiles = load.tile_rows * n / tile_n
        tile_cycles = 2 * tile_m * tile_n * k / flop_per_cycle / efficiency + kernel.epilogue_cycles
        output_bytes = load.rows * n * BF16.itemsize
        return Work(
            cycles=larger(ceil_div(tiles, sms), 1) * tile_cycles,
            sms=sms,
            tensor_cycles=2 * load.rows * n * k / flop_per_cycle * energy_ratio(system, dtype),
            l2_bytes=tiles * (tile_m + tile_n) * k * dtype.itemsize * system.cublas.l2_share + output_bytes,
            hbm_bytes=(load.active * n + load.rows) * k * dtype.itemsize + output_bytes,
        )
