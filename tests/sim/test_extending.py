"""A new operation and a new strategy, as docs/architecture.md adds them: no engine is touched."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from pytest import approx

from ctaflow.sim import Case, InputError, Settings, Workload, compare, predict
from ctaflow.sim.analytic import estimate
from ctaflow.sim.des import simulate
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.node import Node
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops import OPERATIONS
from ctaflow.sim.ops.operation import Kernel, Operation
from ctaflow.sim.plan.plan import Phase
from ctaflow.sim.strategies import STRATEGIES, Layout, Strategy, make_plan
from ctaflow.sim.strategies.rows import context_shares

from ..interpreter import Interpreter, reference


@dataclass(frozen=True, kw_only=True)
class Square(Node):
    def compute(self, inputs, fetch, rows):
        return [inputs[0] ** 2]


@dataclass(frozen=True, kw_only=True)
class SquareKernel(Kernel):
    pattern = required = (Square,)

    def work(self, site, rows, contention=1.0):
        return Work(cycles=1638.4 * rows.size, sms=site.device.sms)  # A microsecond a row.


class Squared(Workload):
    @property
    def graph(self):
        plain = super().graph
        square = Square(name="square", inputs=(plain.output,), outputs=(plain.output,))
        return Graph(((*plain.nodes, square),))


def data_parallel(case):
    return Layout(
        devices=case.devices, groups=case.devices, rows=context_shares(case.workload, case.devices, 1)
    )


def assert_computes_its_graph(case):
    plan, x = make_plan(case), np.random.default_rng(0).standard_normal((case.workload.tokens, 1024))
    run, wanted = Interpreter(plan, x).run(), reference(case.workload.graph, x)["output"]
    for region in plan.outputs:
        np.testing.assert_allclose(run.view(region), wanted[slice(*region.share.rows(len(x)))], atol=1e-9)


@pytest.fixture
def case(round_system):
    return Case(Squared(384, (1024,) * 3), round_system, settings=Settings("single"))


@pytest.mark.parametrize("engine", ["des", "analytic"])
def test_a_new_operation_is_priced_and_lowered(case, engine, request):
    OPERATIONS.append(SquareKernel)
    request.addfinalizer(OPERATIONS.pop)
    without = predict(replace(case, workload=Workload(384, (1024,) * 3)), engine=engine)
    assert predict(case, engine=engine).latency_us - without.latency_us == approx(384)
    assert_computes_its_graph(replace(case, settings=Settings("tp")))


@pytest.mark.parametrize("engine", ["des", "analytic"])
def test_a_new_strategy_is_ranked_and_lowered(case, engine, monkeypatch):
    monkeypatch.setitem(STRATEGIES, "data_parallel", Strategy("data_parallel", data_parallel))
    case = replace(case, workload=Workload(1024, (1024,) * 3), settings=Settings(), io="sharded")
    assert compare(case, engine=engine).results[0].strategy == "data_parallel"
    for io in ("native", "replicated", "sharded", "first"):
        assert_computes_its_graph(replace(case, io=io, settings=Settings("data_parallel")))


def test_a_node_that_no_operation_computes_has_no_default_cost(case):
    with pytest.raises(InputError, match=r"no operation .*computes 'square'"):
        predict(case)


@pytest.mark.parametrize("model", [simulate, estimate])
def test_an_engine_refuses_an_operation_of_no_kind_that_it_knows(planned, model):
    plan, system = planned(strategy="single", layers=1)
    (op,) = plan.operations.values()
    stranger = Operation(name=op.name, device=0, sources=op.sources, targets=op.targets)
    with pytest.raises(InputError, match="knows only"):
        model(replace(plan, phases=(Phase((stranger,)),)), system, Timing())
