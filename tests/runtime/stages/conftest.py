"""Plans of tiled operations, and a rig that launches them on a GPU in any order."""

from dataclasses import replace

import numpy as np
import pytest

from ctaflow.runtime import LayerWeights
from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.cuda.tensors import as_cupy
from ctaflow.runtime.execution.executor import load_plan
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.weights.parameters import make_parameters
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE
from ctaflow.sim.hardware.system import System
from ctaflow.sim.strategies import make_plan

POISON = 0xFFFF


def plan_pipeline(workload, devices=2, sms=16, io="native", **settings):
    defaults = Settings("pipeline", split="layers", tile=PLAIN_TILE, band=2, release="band")
    workload = workload if isinstance(workload, Workload) else Workload(*workload)
    settings = replace(defaults, **settings)
    return make_plan(Case(workload, System(name="test"), devices=devices, sms=sms, io=io, settings=settings))


def to_bits(values):
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def to_floats(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
}


class Rig:
    def __init__(self, plan, **options):
        import cupy

        self.cupy, self.driver, self.plan = cupy, get_driver(), plan
        self.random = np.random.default_rng(0)
        self.layers = [self._random_layer(layer) for layer in plan.workload.layers]
        parameters = make_parameters(
            self.driver, plan.workload, [self._given(*layer) for layer in self.layers]
        )
        self.executor = load_plan(self.driver, plan, parameters, StageOptions(**options))
        self.stages, self.home = self.executor.stages, home_stream(self.driver, 0)
        self.arrays = {b: as_cupy(self.driver, m).view(np.uint16) for b, m in self.executor.buffers.items()}
        self.streams = {n: self.executor.devices.stream(op.device, op.stream) for n, op in plan.tiled.items()}
        self._events = {stream: self.driver.event(0) for stream in (self.home, *self.streams.values())}

    def _random_layer(self, layer):
        shape = (layer.projections, layer.outputs, layer.inputs)
        weights = to_bits(self.random.standard_normal(shape) / np.sqrt(layer.inputs))
        return weights, self.random.standard_normal(shape[:2], np.float32) * layer.bias

    def _given(self, bits, biases):
        weights, biases = to_floats(bits), biases if biases.any() else [None, None]
        gate = {"gate": weights[0], "gate_bias": biases[0]} if len(weights) == 2 else {}
        return LayerWeights(weights[-1], bias=biases[-1], **gate)

    def random_input(self, tokens=None):
        workload = self.plan.workload
        return to_bits(self.random.standard_normal((tokens or workload.tokens, workload.dims[0])))

    def reference(self, bits):
        values = to_floats(bits)
        for layer, (weights, biases) in zip(self.plan.workload.layers, self.layers, strict=True):
            products = [values @ to_floats(w).T + bias for w, bias in zip(weights, biases, strict=True)]
            values = ACTIVATIONS[layer.activation](*products)
        return values

    def bind(self, tokens):
        run = self.executor.bind(tokens)
        named = zip((step.launch.operation.name for step in run.steps), run.work, strict=True)
        return {name: launches[0] for name, launches in named if name in self.plan.tiled}

    def enqueue(self, launches):
        """Forks from the home stream, and joins it again."""
        self.driver.record(self.home, self._events[self.home])
        for name, launch in launches.items():
            self.driver.wait_event(self.streams[name], self._events[self.home])
            launch()
        for stream in {self.streams[name] for name in launches}:
            self.driver.record(stream, self._events[stream])
            self.driver.wait_event(self.home, self._events[stream])

    def run(self, bits, enqueue=None):
        """Every output region's bits, all rows, after a run on poisoned buffers."""
        launches = self.bind(len(bits))
        self.executor.buffers.poison()
        for region in self.plan.inputs:
            self.arrays[region.buffer][: len(bits)].set(bits)
        self.cupy.cuda.Device().synchronize()
        (enqueue or self.enqueue)(launches)
        self.driver.wait(self.home, 20)
        self.stages.check()
        return {region: self.arrays[region.buffer].get() for region in self.plan.outputs}

    def assert_right(self, tokens=None, enqueue=None):
        bits = self.random_input(tokens)
        reference = self.reference(bits)
        for region, output in self.run(bits, enqueue).items():
            rows = slice(*region.share.rows(len(bits)))
            wanted = reference[rows, slice(*region.columns)]
            error = np.linalg.norm(to_floats(output[rows]) - wanted, axis=1)
            assert np.all(error <= 2e-2 * np.linalg.norm(wanted, axis=1)), "a row is wrong"
            assert np.all(output[len(bits) :] == POISON), "rows past the last token were written"


@pytest.fixture
def pipeline_plan():
    return plan_pipeline


@pytest.fixture
def rig():
    return Rig
