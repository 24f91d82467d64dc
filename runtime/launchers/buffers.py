"""Allocates a Plan's activations, and finds its regions in them."""

from collections.abc import Iterator, Mapping

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.regions import Buffer, Region
from ctaflow.sim.plan.plan import Plan


class Buffers(Mapping[Buffer, Matrix]):
    """Each buffer on its device's GPU. With `host_link`, any that another device uses is on the host."""

    def __init__(self, driver: Driver, plan: Plan, *, host_link: bool) -> None:
        self._driver, self._plan = driver, plan
        pinned = _handed_over(plan) if host_link else set()
        # NCCL scatters and gathers equal shares, so there is room for the last share to be a full one.
        rows = plan.workload.tokens + max(len(op.devices) for op in plan.operations.values()) - 1
        self._matrices = {}
        for buffer in plan.buffers:
            size, gpu = rows * buffer.columns.size * BF16_BYTES, plan.devices[buffer.device].gpu
            memory = driver.allocate_host(size) if buffer in pinned else driver.allocate(gpu, size)
            self._matrices[buffer] = Matrix.over(memory, rows, buffer.columns.size)

    def __getitem__(self, buffer: Buffer) -> Matrix:
        return self._matrices[buffer]

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._matrices)

    def __len__(self) -> int:
        return len(self._matrices)

    def view(self, region: Region, rows: Span) -> Matrix:
        return self[region.buffer].cut(rows, region.columns.shifted(-region.buffer.columns.start))

    def poison(self) -> None:
        """Fills everything with NaN, so that a value that is read too early, or never written, shows."""
        for matrix in self.values():
            self._driver.fill(matrix.memory, 0xFF)


def _handed_over(plan: Plan) -> set[Buffer]:
    return {
        region.buffer
        for op in plan.operations.values()
        for region in (*op.sources, *op.targets)
        if op.devices != (region.device,)
    }
