"""Holds a model's prepared runs for every size of step, in each process that drives devices."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ctaflow.runtime.cuda.handles import Matrix, Stream
from ctaflow.runtime.cuda.staging import Staging
from ctaflow.runtime.execution.executor import Executor, Start
from ctaflow.runtime.execution.handing_in import ShardView, shard_views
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
    inputs: list[ShardView]


class Steps:
    """Prepares a run for each of the `sizes` of each executor. With `graphs`, small ones are CUDA graphs."""

    def __init__(
        self, executors: Sequence[Executor], sizes: Sequence[Sequence[int]], *, graphs: bool = True
    ) -> None:
        self.executors, self._graphs = executors, graphs
        first = executors[0]
        self._world, self._driver, self._table = first.world, first.driver, first.context.step_table
        self._ids = Staging(self._driver, self._world.gpu, _ID_BYTES * first.plan.workload.rows)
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
        """Enqueues the upload of a step's requests and ids, and returns the run that computes them."""
        prepared = self._prepared[packing.rows]
        self._table.write(stream, packing)
        self._ids.upload(stream, ids)
        every_id = Matrix.over(self._ids.memory, packing.rows, 1, _ID_BYTES)
        for shard in prepared.inputs:
            self._driver.copy(stream, shard.view, every_id.cut(shard.rows))()
        return prepared.run

    def _prepare(self, executor: Executor, size: int) -> _Prepared:
        self._world.progress()
        self._table.packing = Packing.of(Batch(size))
        plan, run = executor.plan, executor.bind(size)
        self._warm_cublas(run)
        lone = executor.starter(run, graph=self._graphs and size <= _MOST_GRAPHED_ROWS)
        batch = executor.starter(run, graph=False)
        own = (region for region in plan.inputs if self._world.drives(region.device))
        return _Prepared(lone, batch, run, shard_views(executor.buffers, own, size))

    def _warm_cublas(self, run: StreamRun) -> None:
        """Calls cuBLAS once for each new shape, as it loads a kernel at the first call that needs it."""
        for step, launches in zip(run.steps, run.work, strict=True):
            if isinstance(op := step.launch.operation, CublasGemm):
                shape = step.stream, step.launch.rows.size, op.sources[0].row_bytes, op.targets[0].row_bytes
                for launch in () if shape in self._warm else launches:
                    launch()
                    self._driver.wait(step.stream)
                self._warm.add(shape)
