"""Allocates a Plan's activations, and finds its regions in them."""

from collections.abc import Iterable, Iterator, Mapping

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Matrix, Stream
from ctaflow.runtime.launchers import nccl
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.geometry import Span
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.regions import Buffer, Region
from ctaflow.sim.plan.plan import Plan


class Buffers(Mapping[Buffer, Matrix]):
    """Holds each buffer on its device's GPU. With `host_link`, those that devices share are on the host."""

    def __init__(self, driver: Driver, plan: Plan, *, host_link: bool) -> None:
        self._driver, self._plan = driver, plan
        pinned, registered = _handed_over(plan) if host_link else set(), _given_to_nccl(plan)
        # NCCL scatters and gathers equal shares, so there is room for the last share to be a full one.
        spare_rows = max(len(op.devices) for op in plan.operations.values()) - 1
        if plan.workload.dtype != "bf16":  # cuBLASLt rounds the rows up to a multiple of four.
            spare_rows = max(spare_rows, 3)
        self._matrices = {}
        for buffer in plan.buffers:
            rows = ceil_div(plan.workload.tokens, buffer.rows.parts) * buffer.rows.length + spare_rows
            size, gpu = rows * buffer.region().row_bytes, plan.devices[buffer.device].gpu
            if buffer in pinned:
                memory = driver.allocate_host(size)
            else:
                memory = (
                    nccl.allocate(driver, gpu, size) if buffer in registered else driver.allocate(gpu, size)
                )
            self._matrices[buffer] = Matrix.over(
                memory, rows, buffer.columns.size, int(buffer.dtype.itemsize)
            )

    def __getitem__(self, buffer: Buffer) -> Matrix:
        return self._matrices[buffer]

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._matrices)

    def __len__(self) -> int:
        return len(self._matrices)

    def view(self, region: Region, rows: Span, tokens: int) -> Matrix:
        """Returns a view of some rows of a region, in a run on `tokens` rows."""
        buffer = region.buffer
        top, left = buffer.rows.rows(tokens).start, buffer.columns.start
        return self[buffer].cut(rows.shifted(-top), region.columns.shifted(-left))

    def gather(
        self,
        stream: Stream,
        target: Matrix,
        regions: Iterable[Region],
        rows: Span,
        columns: Span,
        tokens: int,
    ) -> None:
        """Enqueues copies to `target` of these rows and columns of a tensor, from the regions holding it."""
        # Replicas are skipped.
        for region in {(each.columns, each.share): each for each in regions}.values():
            own_rows, own_columns = region.share.rows(tokens).overlap(rows), region.columns.overlap(columns)
            if own_rows.size and own_columns.size:
                source = self.view(region, own_rows, tokens)
                source = source.cut(columns=own_columns.shifted(-region.columns.start))
                place = target.cut(own_rows.shifted(-rows.start), own_columns.shifted(-columns.start))
                self._driver.copy(stream, place, source)()

    def poison(self) -> None:
        """Fills everything with NaN, so that a value that is read too early, or never written, shows."""
        for matrix in self.values():
            self._driver.fill(matrix.memory, 0xFF)


def _given_to_nccl(plan: Plan) -> set[Buffer]:
    collectives = (op for op in plan.operations.values() if isinstance(op, Collective))
    return {rank.buffer for op in collectives for rank in op.ranks if not plan.devices[rank.device].partition}


def _handed_over(plan: Plan) -> set[Buffer]:
    return {
        region.buffer
        for op in plan.operations.values()
        for region in (*op.sources, *op.targets)
        if op.devices != (region.device,)
    }
