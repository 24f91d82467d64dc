"""Executes plans with NumPy, in any order that their dependencies allow, and checks what they compute."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctaflow.sim import Case, Settings, System, UserKernel, Workload
from ctaflow.sim.strategies import STRATEGIES, candidates, make_plan

from ...interpreter import Interpreter, reference


def normed(values):
    return values / np.sqrt(1 + (values**2).mean(axis=1, keepdims=True))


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
        kernels=[
            UserKernel(name="norm", after_layer=layer, cta_us=0.01, tile_rows=8, reference=normed)
            for layer in users
        ],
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
    x = np.random.default_rng(seed).standard_normal((tokens, case.workload.dims[0]))
    machine = Interpreter(plan, x).run(seed)

    want = reference(case.workload.graph, x)["output"]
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
        np.testing.assert_array_equal(machine.view(region, rows), x[slice(*rows)])
    used = {(op.device, weight) for op in plan.operations.values() for weight in op.weights}
    held = sum(weight.size for _, weight in used if weight.kind == "matrix")
    copies = {"context": case.devices}.get(strategy, 1)
    assert held == copies * sum(layer.weights for layer in case.workload.layers), "no weight is held twice"
