"""Puts slices of a workload's weights on GPUs. Random ones are made there, and agree however they are cut."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix
from ctaflow.runtime.cuda.tensors import bfloat16
from ctaflow.runtime.launchers import small_kernels
from ctaflow.runtime.weights.given import Array, NormWeights, Weights, checked
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.workload import Activation, Workload

_GAINS: dict[Activation, float] = {"none": 1.0, "relu": 1.41, "gelu": 1.53, "swiglu": 1.68, "geglu": 1.53}
"""One over the root mean square that each activation leaves of unit normal values."""


class Parameters(ABC):
    """A gated layer has two projections: first the gate, then the up."""

    def __init__(self, driver: Driver, workload: Workload) -> None:
        self.driver, self.workload = driver, workload

    def matrix(self, gpu: int, layer: int, outputs: Span, inputs: Span) -> Matrix:
        """These rows and columns of each projection in turn, in new memory."""
        projections = self.workload.layers[layer].projections
        rows = projections * outputs.size
        whole = Matrix.over(self.driver.allocate(gpu, rows * inputs.size * BF16_BYTES), rows, inputs.size)
        for projection in range(projections):
            part = whole.cut(Span(projection * outputs.size, (projection + 1) * outputs.size))
            self._fill(part, layer, projection, outputs, inputs)
        return whole

    def bias(self, layer: int, outputs: Span) -> NDArray[Any]:
        """These values of each projection in turn, as FP32."""
        return np.concatenate([bias[slice(*outputs)].astype(np.float32) for bias in self._biases(layer)])

    @abstractmethod
    def norm(self, block: int) -> NormWeights: ...

    @abstractmethod
    def _biases(self, layer: int) -> Sequence[NDArray[Any]]: ...

    @abstractmethod
    def _fill(self, target: Matrix, layer: int, projection: int, outputs: Span, inputs: Span) -> None: ...


def make_parameters(
    driver: Driver, workload: Workload, weights: Weights | Sequence[Array] | None
) -> Parameters:
    return (
        _Random(driver, workload) if weights is None else _Given(driver, workload, checked(weights, workload))
    )


class _Given(Parameters):
    def __init__(self, driver: Driver, workload: Workload, weights: Weights) -> None:
        super().__init__(driver, workload)
        self._weights = weights

    def norm(self, block: int) -> NormWeights:
        return self._weights.norms[block]

    def _biases(self, layer: int) -> Sequence[NDArray[Any]]:
        given = self._weights.layers[layer]
        biases = (given.bias,) if given.gate is None else (given.gate_bias, given.bias)
        return [np.zeros(len(given.weight)) if bias is None else bias for bias in biases]

    def _fill(self, target: Matrix, layer: int, projection: int, outputs: Span, inputs: Span) -> None:
        given = self._weights.layers[layer]
        array = given.weight if given.gate is None or projection else given.gate
        values = array[slice(*outputs), slice(*inputs)].astype(bfloat16(), copy=False)
        self.driver.write(target.memory, values, target.address - target.memory.address)


class _Random(Parameters):
    """Scaled so that activations keep their size: a GPU draws less power, and runs faster, on zeros."""

    def norm(self, block: int) -> NormWeights:
        scale, shift = 0.1 * _normal(block, 2, self.workload.dims[0])
        return NormWeights(1 + scale, shift=shift if self.workload.norm == "layer" else None)

    def _biases(self, layer: int) -> Sequence[NDArray[Any]]:
        shape = self.workload.layers[layer]
        return list(0.2 * _normal(layer, shape.projections, shape.outputs))

    def _fill(self, target: Matrix, layer: int, projection: int, outputs: Span, inputs: Span) -> None:
        layers = self.workload.layers
        gain = _GAINS[layers[layer - 1].activation] if layer else 1.0
        stream, corner = home_stream(self.driver, target.memory.gpu or 0), (outputs.start, inputs.start)
        seed, deviation = 1 + 2 * layer + projection, gain / layers[layer].inputs ** 0.5
        small_kernels.fill_normal(self.driver, stream, target, corner, seed, deviation)()
        self.driver.wait(stream)


@functools.lru_cache(maxsize=16)
def _normal(seed: int, rows: int, columns: int) -> NDArray[np.float64]:
    return np.random.default_rng((seed, rows, columns)).standard_normal((rows, columns))
