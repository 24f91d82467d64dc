"""Computes in float64 what a run should give for a sample of its rows, in little memory beside the plan.

The sampled rows go through every layer. Attention also needs the keys and values of all other rows, and takes
them from the KV cache that the run left. The check holds that cache to the reference too, at the sampled rows
of every layer, so a wrong kernel can't vouch for itself. Whatever has a row for each token or each word of
the vocabulary is converted to float64 in slabs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix, Memory
from ctaflow.runtime.cuda.tensors import float_type
from ctaflow.runtime.execution.executor import Executor
from ctaflow.runtime.launchers.packing import Packing
from ctaflow.runtime.measurement.inputs import fill_random, random_ids
from ctaflow.sim.arrays import Floats
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention, Rotary
from ctaflow.sim.graph.elementwise import Norm
from ctaflow.sim.graph.folding import FoldedQuantise, fold_norms
from ctaflow.sim.graph.linear import Embedding
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Tensor, Weight
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.ops.regions import Region

Rows = NDArray[np.intp]

SLAB_VALUES = 2**25
"""The most values in one of the reference's arrays, which makes 268 MB."""
_MLP_FLOP = 5e10
"""What the sampled rows of an MLP may cost. Its rows are independent, so a few of each tile tell enough."""
_FEWEST_ROWS = 128


def sample_rows(workload: Workload) -> Rows:
    """Returns all rows of a small workload. A large one gives a row of each of many stripes.

    Each request's last row is among them.
    """
    tokens = workload.rows
    if workload.kernels:  # A user's kernel may read any row.
        return np.arange(tokens)
    count = SLAB_VALUES // max(tensor.width for tensor in _per_token(workload.graph.nodes))
    if not workload.decoder:
        count = min(count, int(tokens * _MLP_FLOP / workload.flop))
    count = min(tokens, max(_FEWEST_ROWS, count))
    edges = np.arange(count + 1) * tokens // count
    return np.union1d(
        np.random.default_rng(0).integers(edges[:-1], edges[1:]), Packing.of(workload.batch).last_rows
    )


def download(driver: Driver, matrix: Matrix) -> NDArray[Any]:
    """Returns a copy of the matrix on the host, as a BF16 or FP8 array."""
    item = matrix.itemsize
    size = ((matrix.rows - 1) * matrix.pitch + matrix.columns) * item
    raw = driver.read(Memory(matrix.memory.gpu, matrix.address, size), np.uint8)
    return np.ndarray(
        (matrix.rows, matrix.columns), float_type(item), raw, strides=(matrix.pitch * item, item)
    )


class Reference:
    """The float64 result of a loaded plan that has just run, from the same weights and the same input.

    Its arrays are CuPy's, so use it while `computing_on` its `gpu`. With a user's kernel they are NumPy's.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor, self._driver, self._workload = executor, executor.driver, executor.plan.workload
        self._arrays = np if self._workload.kernels else executor.driver.cupy
        self.gpu, self.step_rows = executor.world.gpu, self._workload.rows
        self.rows, self._packing = sample_rows(self._workload), Packing.of(self._workload.batch)

    def rows_of(self, tensor: Tensor) -> Rows:
        """Returns the rows at which `results` gives a tensor. The logits have a row for each request."""
        return (
            np.arange(self.step_rows - self._workload.requests, self.step_rows)
            if tensor.last_row
            else self.rows
        )

    def results(self) -> Iterator[tuple[Tensor, Floats]]:
        """Yields each tensor of the KV cache and then the output, with its values at the sampled rows."""
        graph = self._executor.parameters.graph
        values = {} if graph.head else {graph.input.name: self._input(graph.input.width)}
        for node in self._nodes():
            for tensor, result in zip(node.outputs, self._compute(node, values), strict=True):
                if tensor.cached:
                    yield tensor, result
                else:
                    values[tensor.name] = result
        yield graph.output, values[graph.output.name]

    def read(self, regions: Iterable[Region], rows: Span, columns: Span) -> Floats:
        """Returns these rows and columns of a tensor as the run left it, from the regions that hold it."""
        matrix, stream = self._scratch(rows.size, columns.size), home_stream(self._driver, self.gpu)
        self._executor.buffers.gather(stream, matrix, regions, rows, columns, self.step_rows)
        self._driver.wait(stream)
        return self._doubles(matrix)

    def pick(self, rows: Rows, within: Span, width: int, read: Callable[[Span], Floats]) -> Floats:
        """Returns some rows of a tall matrix, of which `read` gives one slab of `within` at a time."""
        picked: Floats = self._arrays.empty((len(rows), width))
        step = max(SLAB_VALUES // width, 1)
        for top in range(*within, step):
            slab = within.overlap(Span(top, top + step))
            (inside,) = np.nonzero((slab.start <= rows) & (rows < slab.stop))
            picked[inside] = read(slab)[rows[inside] - top]
        return picked

    def _nodes(self) -> Sequence[Node]:
        """Returns the graph's nodes, with the given epsilons, and quantising where the plan quantises."""
        parameters = self._executor.parameters
        nodes = [
            replace(node, epsilon=parameters.epsilon(node)) if isinstance(node, Norm) else node
            for node in parameters.graph.nodes
        ]
        folds = any(op.node(FoldedQuantise) for op in self._executor.plan.operations.values())
        return fold_norms(nodes) if folds else nodes

    def _compute(self, node: Node, values: dict[str, Floats]) -> Sequence[Floats]:
        if isinstance(node, Embedding):
            return [self._embed(node)]
        if isinstance(node, Rotary):
            return node.at_positions(
                values[node.inputs[0].name], self._fetch, self._packing.positions(self.rows)
            )
        if isinstance(node, Attention):
            return [self._attend(node, values[node.inputs[0].name])]
        inputs = [values[tensor.name] for tensor in node.inputs]
        if node.outputs[0].last_row and not node.inputs[0].last_row:
            inputs = [each[np.searchsorted(self.rows, self._packing.last_rows)] for each in inputs]
        return node.compute(inputs, self._fetch, Span(0, len(inputs[0])))

    def _input(self, width: int) -> Floats:
        """Makes the input afresh, so that a run that overwrites its input cannot pass."""

        def read(slab: Span) -> Floats:
            matrix = self._scratch(slab.size, width)
            fill_random(self._driver, self.gpu, matrix, (slab.start, 0))
            return self._doubles(matrix)

        return self.pick(self.rows, Span(0, self.step_rows), width, read)

    def _embed(self, node: Embedding) -> Floats:
        (table,), ids = node.weights, random_ids(self._workload)[self.rows]
        words, columns = table.spans
        return self.pick(
            ids, words, columns.size, lambda at: self._fetch(table._replace(spans=(at, columns)))
        )

    def _attend(self, node: Attention, queries: Floats) -> Floats:
        """Attends to the run's own KV cache, one KV head and one request at a time."""
        cache, packing, results = self._executor.plan.cache, self._packing, []
        every_row, group = Span(-packing.past_rows, self.step_rows), node.heads // node.kv_heads
        edges = np.searchsorted(self.rows, [*packing.starts, self.step_rows])
        for first in range(0, node.heads, group):
            shard = node.shard(node.inputs[0].axis, Span(first, first + group))
            keys, values = (
                self.read((r for r in cache if r.buffer.tensor == tensor.name), every_row, tensor.columns)
                for tensor in shard.inputs[1:]
            )
            by_request = []
            for request, sampled in enumerate(map(slice, edges, edges[1:])):
                tokens = packing.cache_rows(request) - every_row.start
                own = [queries[sampled, slice(*shard.inputs[0].columns)], keys[tokens], values[tokens]]
                by_request.append(shard.at_positions(own, packing.positions(self.rows[sampled])))
            results.append(np.concatenate(by_request))
        return np.concatenate(results, axis=1)

    def _fetch(self, weight: Weight) -> Floats:
        parameters = self._executor.parameters
        if weight.kind in ("matrix", "table"):
            return self._doubles(parameters.matrix(self.gpu, [weight]))
        values: Floats = self._arrays.asarray(parameters.vector([weight]), float)
        return values

    def _scratch(self, rows: int, columns: int) -> Matrix:
        return Matrix.over(self._driver.allocate(self.gpu, rows * columns * BF16_BYTES), rows, columns)

    def _doubles(self, matrix: Matrix) -> Floats:
        if self._workload.kernels:
            return download(self._driver, matrix).astype(float)
        values: Floats = self._driver.as_doubles(matrix, float_type(matrix.itemsize))
        return values


def _per_token(nodes: Iterable[Node]) -> Iterator[Tensor]:
    """Yields the nodes' tensors that have a row for each token."""
    return (tensor for node in nodes for tensor in (*node.inputs, *node.outputs) if not tensor.last_row)
