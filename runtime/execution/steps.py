"""Holds a model's prepared runs for every size of step, in each process that drives devices."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.handles import Matrix, Stream
from ctaflow.runtime.execution.executor import Executor, Start
from ctaflow.runtime.execution.handing_in import shard_views
from ctaflow.runtime.execution.runs import StreamRun
from ctaflow.runtime.launchers.packing import Packing
from ctaflow.sim.collector import collection_paused
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.ops.cublas import CublasGemm

_MOST_GRAPHED_ROWS = 1024
"""A larger step takes the GPUs far longer than it takes the host to launch, so a graph would gain nothing."""
_ID_BYTES = 4


class _Prepared(NamedTuple):
    lone: Start
    batch: Start
    """Starts a step of several requests. A graph holds the logits and cuDNN's kernel for only one."""
    run: StreamRun
    id_copies: list[tuple[Matrix, Matrix]]
    """The target of each device's ids, and their source in pinned host memory."""


class Steps:
    """Prepares a run for each of the `sizes` of each executor. With `graphs`, small ones are CUDA graphs."""

    def __init__(
        self, executors: Sequence[Executor], sizes: Sequence[Sequence[int]], *, graphs: bool = True
    ) -> None:
        self.executors, self._graphs = executors, graphs
        first = executors[0]
        self._world, self._driver, self._table = first.world, first.driver, first.context.step_table
        self._pinned_ids = self._driver.allocate_host(_ID_BYTES * first.plan.workload.rows)
        self._ids = self._driver.host_view(self._pinned_ids, np.int32)
        self._warm: set[Hashable] = set()
        # Attention multiplies values that it masks by zero, so no buffer may start with a NaN.
        first.buffers.fill(0)
        self._world.gather(None)
        with collection_paused():
            self._prepared = {
                size: self._prepare(executor, size)
                for executor, own in zip(executors, sizes, strict=True)
                for size in own
            }

    def starter(self, packing: Packing, ids: NDArray[Any]) -> Start:
        """Returns the function that uploads a step's requests and an id for each row, and starts it."""
        prepared = self._prepared[packing.rows]

        def start(handle: int) -> None:
            self.upload(Stream(self._world.gpu, handle), packing, ids)
            (prepared.lone if len(packing.counts) == 1 else prepared.batch)(handle)

        return start

    def upload(self, stream: Stream, packing: Packing, ids: NDArray[Any]) -> StreamRun:
        """Enqueues the upload of a step's requests and ids, and returns the run that computes them.

        The last upload must have ended.
        """
        prepared = self._prepared[packing.rows]
        self._table.write(stream, packing)
        self._ids[: packing.rows] = ids
        for target, source in prepared.id_copies:
            self._driver.copy(stream, target, source)()
        return prepared.run

    def _prepare(self, executor: Executor, size: int) -> _Prepared:
        self._world.progress()
        self._table.packing = Packing.of(Batch(size))
        plan, run = executor.plan, executor.bind(size)
        self._warm_cublas(run)
        lone = executor.starter(run, graph=self._graphs and size <= _MOST_GRAPHED_ROWS)
        batch = executor.starter(run, graph=False)
        own = (region for region in plan.inputs if self._world.drives(region.device))
        every_id = Matrix.over(self._pinned_ids, size, 1, _ID_BYTES)
        copies = [(each.view, every_id.cut(each.rows)) for each in shard_views(executor.buffers, own, size)]
        return _Prepared(lone, batch, run, copies)

    def _warm_cublas(self, run: StreamRun) -> None:
        """Calls cuBLAS once for each new shape, as it loads a kernel at the first call that needs it."""
        for step, launches in zip(run.steps, run.work, strict=True):
            if isinstance(op := step.launch.operation, CublasGemm):
                shape = step.stream, step.launch.rows.size, op.sources[0].row_bytes, op.targets[0].row_bytes
                for launch in () if shape in self._warm else launches:
                    launch()
                    self._driver.wait(step.stream)
                self._warm.add(shape)
