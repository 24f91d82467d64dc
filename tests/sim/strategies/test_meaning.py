"""Executes plans with NumPy, in any order that their dependencies allow, and checks what they compute."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.workload import UserKernel, Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.operations import Collective, Copy, Gemm, Norm, Pointwise, TiledGemm, UserStage
from ctaflow.sim.strategies import STRATEGIES, candidates, make_plan


def activate(values, activation):
    if activation in ("swiglu", "geglu"):
        gate, up = np.split(values, 2, axis=1)
        return np.tanh(gate) * up
    return values if activation == "none" else np.tanh(values)


def normed(values):
    return values / np.sqrt((values**2).mean(axis=1, keepdims=True))


class Machine:
    """Buffers start as NaN, so that a read ahead of its write spoils the output."""

    def __init__(self, plan, seed):
        self.plan, self.workload = plan, plan.workload
        rng = np.random.default_rng(seed)
        layers, tokens = self.workload.layers, self.workload.tokens
        self.weights = [rng.normal(size=(x.projections, x.outputs, x.inputs)) / x.inputs**0.5 for x in layers]
        self.biases = [rng.normal(size=(x.projections, x.outputs)) * x.bias for x in layers]
        self.input = rng.normal(size=(tokens, self.workload.dims[0]))
        self.memory = {buffer: np.full((tokens, buffer.columns.size), np.nan) for buffer in plan.buffers}
        for region in plan.inputs:
            self.store(region, Span(0, tokens), self.input)

    def view(self, region, rows):
        left = region.columns.start - region.buffer.columns.start
        return self.memory[region.buffer][slice(*rows), left : left + region.columns.size]

    def store(self, region, rows, values):
        own = region.share.rows(self.workload.tokens).overlap(rows)
        if own.size:
            self.view(region, own)[:] = values[own.start - rows.start : own.stop - rows.start]

    def bias(self, op, columns):
        return self.biases[op.layer][:, slice(*columns)].ravel() if op.bias else 0

    def result(self, op, rows):
        x = self.view(op.sources[0], rows).copy()
        if isinstance(op, Gemm):
            weights = self.weights[op.layer][:, slice(*op.columns), slice(*op.sources[0].columns)]
            x = x @ weights.reshape(op.n, op.k).T
            return activate(x + self.bias(op, op.columns), op.activation) if isinstance(op, TiledGemm) else x
        if isinstance(op, Pointwise):
            x = activate(x + self.bias(op, op.targets[0].columns), op.activation)
            return x + sum(self.view(region, rows) for region in op.sources[1:])
        if isinstance(op, Collective):
            total = np.zeros_like(x)
            for source in op.sources:
                own = source.share.rows(self.workload.tokens).overlap(rows)
                total[own.start - rows.start :][: own.size] += self.view(source, own)
            return total
        assert isinstance(op, Norm | UserStage | Copy)
        return x if isinstance(op, Copy) else normed(x)

    def run(self, seed):
        launches, waits, ends, latest = self.plan.launches(), [], {}, {}
        for index, launch in enumerate(launches):
            op = launch.operation
            streams = [(device, op.stream) for device in op.devices]
            fed_by = [latest[name] for name in self.plan.producers[op.name]]
            waits.append({*launch.after, *fed_by, *(ends[stream] for stream in streams if stream in ends)})
            ends |= dict.fromkeys(streams, index)
            latest[op.name] = index
        done, rng = set(), random.Random(seed)
        while len(done) < len(launches):
            ready = [index for index, needs in enumerate(waits) if index not in done and needs <= done]
            index = rng.choice([ready[-1], rng.choice(ready)])
            launch = launches[index]
            values = self.result(launch.operation, launch.rows)
            for target in launch.operation.targets:
                self.store(target, launch.rows, values)
            done.add(index)

    def reference(self):
        x, workload = self.input, self.workload
        for block in range(workload.blocks):
            y = x if workload.norm == "none" else normed(x)
            for position in range(workload.depth):
                index = block * workload.depth + position
                y = y @ self.weights[index].reshape(-1, y.shape[1]).T + self.biases[index].ravel()
                y = activate(y, workload.layers[index].activation)
                if any(kernel.after_layer == position for kernel in workload.kernels):
                    y = normed(y)
            x = x + y if workload.residual else y
        return x


@st.composite
def cases(draw, strategy):
    widths = st.sampled_from([8, 16, 24, 72, 136, 264, 520])
    dims = draw(st.lists(widths, min_size=2, max_size=6))
    block = draw(st.booleans())
    users = draw(st.sets(st.integers(0, len(dims) - 2), max_size=2)) if strategy == "pipeline" else ()
    workload = Workload(
        draw(st.sampled_from([1, 5, 130, 300])),
        (*dims[:-1], dims[0] if block else dims[-1]),
        draw(st.sampled_from(["none", "relu", "swiglu"])),
        bias=draw(st.booleans()),
        norm="rms" if block else "none",
        residual=block,
        blocks=draw(st.integers(1, 3)) if block else 1,
        kernels=[UserKernel(name="norm", after_layer=layer, cta_us=0.01, tile_rows=8) for layer in users],
    )
    case = Case(
        workload,
        System(name="test"),
        devices=draw(st.integers(1, 8)),
        sms=draw(st.sampled_from([None, 1, 3, 16])),
        io=draw(st.sampled_from(["native", "replicated", "sharded", "first"])),
        settings=Settings(strategy, split=draw(st.sampled_from(["layers", "balanced"]))),
    )
    return draw(st.randoms(use_true_random=False)).choice(candidates(case))


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=40)
@given(data=st.data(), seed=st.integers(0, 1000))
def test_a_plan_computes_the_workload_and_honours_io(strategy, data, seed):
    case = data.draw(cases(strategy))
    plan, tokens = make_plan(case), case.workload.tokens
    machine = Machine(plan, seed)
    machine.run(seed)

    want = machine.reference()
    seen = np.zeros(want.shape, bool)
    for region in plan.outputs:
        rows = region.share.rows(tokens)
        part = slice(*rows), slice(*region.columns)
        np.testing.assert_allclose(machine.view(region, rows), want[part], atol=1e-8)
        seen[part] = True
    assert seen.all()
    if case.io != "native":
        devices = [0] if case.io == "first" else list(range(case.devices))
        assert [region.device for region in plan.inputs] == devices
        assert [(r.device, r.share) for r in plan.outputs] == [(r.device, r.share) for r in plan.inputs]
    for region in plan.inputs:
        rows = region.share.rows(tokens)
        np.testing.assert_array_equal(machine.view(region, rows), machine.input[slice(*rows)])
    held = sum(op.n * op.k for op in plan.operations.values() if isinstance(op, Gemm))
    assert held == sum(layer.weights for layer in case.workload.layers), "no weight is held twice"
