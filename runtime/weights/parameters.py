"""Puts slices of a Graph's weights on GPUs. Random ones are made there, and agree however they are cut."""

import math
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.cuda.small_kernels import fill_normal
from ctaflow.runtime.cuda.tensors import float_type, to_host
from ctaflow.runtime.ranks.rank import RankWorld
from ctaflow.runtime.weights.checkpoints.decoder import decoder_weights
from ctaflow.runtime.weights.given import GivenWeights, NamedWeights, named
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Activation, ActivationKind, Norm
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import BF16, Weight
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs.files import as_path

_GAINS: dict[ActivationKind, float] = {"relu": 1.41, "gelu": 1.53, "swiglu": 1.68, "geglu": 1.53}
"""Each activation's gain: one over the root mean square of its output, on unit normal input."""
FP8_DEVIATION = 96.0
"""The standard deviation of random FP8 values. As in a checkpoint, the largest are near the range's top."""
_INPUT_SCALE = 1 / 8


class Parameters(ABC):
    from_files = False

    def __init__(self, driver: Driver, graph: Graph) -> None:
        self.driver, self.graph = driver, graph

    def matrix(self, gpu: int, weights: Sequence[Weight], columns: Span | None = None) -> Matrix:
        """Stacks the weights' slices in new GPU memory. `columns` picks some, counting from their first."""
        inputs = weights[0].spans[1]
        inputs = columns.shifted(inputs.start) if columns else inputs
        rows, top = sum(weight.spans[0].size for weight in weights), 0
        itemsize = int(weights[0].dtype.itemsize)
        whole = Matrix.over(
            self.driver.allocate(gpu, rows * inputs.size * itemsize), rows, inputs.size, itemsize
        )
        for weight in weights:
            outputs = weight.spans[0]
            self._fill(whole.cut(Span(top, top + outputs.size)), weight._replace(spans=(outputs, inputs)))
            top += outputs.size
        return whole

    def vector(self, weights: Sequence[Weight]) -> NDArray[np.float32]:
        """Returns the weights' slices, concatenated on the host as FP32."""
        return np.concatenate([self.values(weight).astype(np.float32) for weight in weights])

    def epsilon(self, norm: Norm) -> float:
        return norm.epsilon

    @abstractmethod
    def values(self, weight: Weight) -> NDArray[Any]:
        """Returns a weight's slice on the host."""

    @abstractmethod
    def for_ranks(self) -> Callable[[RankWorld], "Parameters"]:
        """Returns a function that can be sent to each rank, and gives it these weights."""

    @abstractmethod
    def _fill(self, target: Matrix, weight: Weight) -> None: ...


def make_parameters(driver: Driver, workload: Workload, weights: GivenWeights | None) -> Parameters:
    graph = workload.graph
    if weights is None:
        return _Random(driver, graph)
    if workload.dtype != "bf16" and not (workload.decoder and workload.dtype == "fp8_block"):
        raise InputError(
            f"the scope {workload.scope} runs in {workload.dtype} on random weights only. Those of a "
            "checkpoint load in bf16, and for whole layers in fp8_block"
        )
    if isinstance(weights, str | os.PathLike | Mapping):
        if not workload.decoder:
            raise InputError(
                "an MLP takes its weights as a list, or from load_weights(model, layer, workload)"
            )
        folder = None if isinstance(weights, Mapping) else as_path(weights).absolute()
        return _Given(driver, graph, decoder_weights(weights, graph), folder)
    if workload.decoder:
        raise InputError(
            f"the scope {workload.scope} takes its weights from a model's folder or a state dict"
        )
    return _Given(driver, graph, named(weights, graph))


class _Given(Parameters):
    def __init__(
        self, driver: Driver, graph: Graph, weights: NamedWeights, folder: Path | None = None
    ) -> None:
        super().__init__(driver, graph)
        self._weights, self._folder, self.from_files = weights, folder, folder is not None

    def for_ranks(self) -> Callable[[RankWorld], Parameters]:
        graph, folder, epsilons = self.graph, self._folder, self._weights.epsilons
        if folder:
            return lambda world: _Given(world.driver, graph, decoder_weights(folder, graph), folder)
        return lambda world: _Asked(world, graph, epsilons)

    def epsilon(self, norm: Norm) -> float:
        return self._weights.epsilons.get(norm.name, norm.epsilon)

    def values(self, weight: Weight) -> NDArray[Any]:
        if weight.kind == "bias" and weight.name not in self._weights.arrays:
            return np.zeros(weight.size)
        stored = self._weights.tables if weight.kind == "table" else self._weights.arrays
        return to_host(stored[weight.name][weight.slices])

    def _fill(self, target: Matrix, weight: Weight) -> None:
        values = self.values(weight).astype(float_type(target.itemsize), copy=False)
        self.driver.write(target.memory, values, target.address - target.memory.address)


class _Asked(_Given):
    """The weights of a rank whose caller holds them in memory. The rank asks for each slice that it needs."""

    def __init__(self, world: RankWorld, graph: Graph, epsilons: Mapping[str, float]) -> None:
        super().__init__(world.driver, graph, NamedWeights({}, epsilons))
        self._world = world

    def values(self, weight: Weight) -> NDArray[Any]:
        return np.asarray(self._world.ask(weight))


class _Random(Parameters):
    """Random weights, scaled so that activations keep their size. A GPU would run too fast on zeros."""

    def __init__(self, driver: Driver, graph: Graph) -> None:
        super().__init__(driver, graph)
        nodes = [node for node in graph.nodes if not isinstance(node, Quantise)]
        self._gains = {
            weight.name: _GAINS[before.kind]
            for before, node in pairwise(nodes)
            if isinstance(before, Activation)
            for weight in node.weights
        }

    def for_ranks(self) -> Callable[[RankWorld], Parameters]:
        return lambda world: self

    def values(self, weight: Weight) -> NDArray[Any]:
        normal = np.random.default_rng(_seed(weight)).standard_normal(weight.shape)[weight.slices]
        if weight.kind == "quantisation":
            matrix = self.graph.weights.get(weight.name.rpartition("_scale")[0])
            return (1 + 0.1 * normal) * (self._deviation(matrix) / FP8_DEVIATION if matrix else _INPUT_SCALE)
        return 1 + 0.1 * normal if weight.kind == "scale" else 0.2 * normal

    def _fill(self, target: Matrix, weight: Weight) -> None:
        stream, (outputs, inputs) = home_stream(self.driver, target.memory.gpu or 0), weight.spans
        deviation = self._deviation(weight) if weight.dtype == BF16 else FP8_DEVIATION
        fill_normal(self.driver, stream, target, (outputs.start, inputs.start), _seed(weight), deviation)()
        self.driver.wait(stream)

    def _deviation(self, weight: Weight) -> float:
        return self._gains.get(weight.name, 1.0) / math.sqrt(
            weight.shape[1] if weight.kind == "matrix" else 1
        )


def _seed(weight: Weight) -> int:
    return zlib.crc32(weight.name.encode())
