"""Cases and an independent NumPy model of a workload, for the runtime's tests."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from ctaflow.runtime import LayerWeights, Model, NormWeights, Weights
from ctaflow.runtime.execution.loading import host, planned
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.strategies import candidates

BF16 = ml_dtypes.bfloat16


def make_case(
    workload, strategy, devices=2, sms=None, *, io=None, system="hgx-h200", timing=None, **settings
):
    """With the first candidate's value for any setting that is not given, so that no search runs."""
    case = Case(workload, load_system(system), devices=devices, sms=sms, io=io)
    case = replace(case, settings=Settings(strategy, **settings), timing=timing or case.timing)
    return candidates(case)[0]


def load(driver, case, weights=None, options=None):
    """The planned case and its Executor, for a case that runs in one process."""
    loading = planned(driver, case, weights, options)
    assert not loading.in_ranks
    return loading.case, host(loading, lambda executors: executors[0])[0].subject


def model_of(driver, case, weights=None, options=None, **more):
    return Model(planned(driver, case, weights, options, **more), case.settings)


def random_weights(workload, seed=0):
    normal = np.random.default_rng(seed).standard_normal
    layers = []
    for layer in workload.layers:
        up, gate = (normal((2, layer.outputs, layer.inputs)) / layer.inputs**0.5).astype(BF16)
        bias, gate_bias = normal((2, layer.outputs)) / 2 if layer.bias else (None, None)
        gating = {"gate": gate, "gate_bias": gate_bias} if layer.projections == 2 else {}
        layers.append(LayerWeights(up, bias=bias, **gating))
    width, centred = workload.dims[0], workload.norm == "layer"
    norms = [
        NormWeights(1 + normal(width) / 4, shift=normal(width) / 4 if centred else None, epsilon=0.1)
        for _ in range(workload.blocks * (workload.norm != "none"))
    ]
    return Weights(layers, norms)


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


CURVES = {
    "none": lambda x: x,
    "relu": lambda x: x * (x > 0),
    "gelu": gelu,
    "geglu": gelu,
    "swiglu": lambda x: x / (1 + np.exp(-x)),
}


def expected(workload, weights, x):
    def linear(x, matrix, bias):
        return x @ matrix.astype(float).T + (0 if bias is None else bias)

    x = x.astype(float)
    layers = iter(zip(workload.layers, weights.layers, strict=True))
    for block in range(workload.blocks):
        y = x
        if weights.norms:
            norm = weights.norms[block]
            y = y - y.mean(-1, keepdims=True) * (workload.norm == "layer")
            y = y / np.sqrt((y**2).mean(-1, keepdims=True) + norm.epsilon) * norm.scale
            y = y + (0 if norm.shift is None else norm.shift)
        for layer, given in (next(layers) for _ in range(workload.depth)):
            curve, up = CURVES[layer.activation], linear(y, given.weight, given.bias)
            y = curve(up) if given.gate is None else curve(linear(y, given.gate, given.gate_bias)) * up
        x = x + y if workload.residual else y
    return x


def error(got, wanted):
    return np.linalg.norm(got.astype(float) - wanted) / np.linalg.norm(wanted)
