"""A prepared pipeline as its callers use it, on a real GPU."""

import gc
import runpy
from pathlib import Path

import numpy as np
import pytest

from ctaflow.runtime import detect_preset, prepare
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.launchers.stages import Stages
from ctaflow.sim.errors import InputError, StallError
from ctaflow.sim.graph.workload import Workload

from .support import BF16, error, expected, make_case, random_weights

pytestmark = pytest.mark.gpu

BLOCK = Workload(600, (256, 712, 256), "swiglu", bias=True, norm="layer", residual=True)
WEIGHTS = random_weights(BLOCK)


@pytest.fixture
def cupy():
    return get_driver().cupy


def prepared(strategy="pipeline", sms=64, io="replicated", **options):
    return prepare(make_case(BLOCK, strategy, 2, sms, io=io, system=detect_preset()), WEIGHTS, **options)


def random_input(tokens):
    return np.random.default_rng(tokens).standard_normal((tokens, 256)).astype(BF16)


def assert_right_for_any_token_count(pipeline, cupy):
    inputs = [random_input(tokens) for tokens in (600, 1, 129, 600, 77, 129)]
    outputs = [pipeline(cupy.asarray(x)) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert error(y.get(), expected(BLOCK, WEIGHTS, x)) < 1e-2


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize(
    ("strategy", "io"),
    [("pipeline", "replicated"), ("pipeline", "sharded"), ("microbatch", "first"), ("tp", "sharded")],
)
def test_any_token_count_again_and_again(strategy, io, graph, cupy):
    assert_right_for_any_token_count(prepared(strategy, io=io, graph=graph), cupy)


def test_two_pipelines_overlap_on_their_own_streams(cupy):
    pipelines, inputs = [prepared("tp"), prepared("tp")], [random_input(77), random_input(129)]
    sources = [cupy.asarray(x) for x in inputs]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
    cupy.cuda.Device().synchronize()
    outputs = []
    for turn in (0, 1) * 20:
        with streams[turn]:
            outputs.append((turn, pipelines[turn](sources[turn])))
    for pipeline in pipelines:
        pipeline.synchronize()
    wanted = [expected(BLOCK, WEIGHTS, x) for x in inputs]
    assert all(error(y.get(), wanted[turn]) < 1e-2 for turn, y in outputs)


def test_launch_works_in_place(cupy):
    pipeline, x = prepared(io="sharded"), random_input(301)
    for shard in pipeline.inputs(301):
        shard.array.set(x[shard.rows, shard.columns])
    pipeline.launch(301)
    pipeline.synchronize()
    y = np.concatenate([shard.array.get() for shard in pipeline.outputs(301)])
    assert error(y, expected(BLOCK, WEIGHTS, x)) < 1e-2


def test_torch_tensors_follow_the_callers_streams():
    torch = pytest.importorskip("torch")
    pipeline, x = prepared(), random_input(600)
    source = torch.from_numpy(x.astype(np.float32)).cuda().bfloat16().view(3, 200, 256)
    inputs, outputs = [torch.zeros_like(source) for _ in range(4)], []
    torch.cuda.synchronize()
    for turn, late in enumerate(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(
                20_000_000 >> turn
            )  # The input comes late, and each turn's sooner than the last.
            late.copy_(source * 2**turn)
            outputs.append(pipeline(late).clone())
    torch.cuda.synchronize()
    for turn, y in enumerate(outputs):
        assert y.shape == source.shape and y.dtype == torch.bfloat16
        wanted = expected(BLOCK, WEIGHTS, x.astype(float) * 2**turn)
        assert error(y.float().cpu().numpy().reshape(600, 256), wanted) < 1e-2


def test_bad_tensors_are_refused_by_name(cupy):
    pipeline = prepared()
    for x, message in (
        (random_input(8), "on a GPU"),
        (cupy.asarray(np.zeros((8, 256), np.float32)), "not BF16"),
        (cupy.asarray(np.zeros((8, 128), BF16)), "256 wide"),
        (cupy.asarray(random_input(601)), "prepared for"),
    ):
        with pytest.raises(InputError, match=message):
            pipeline(x)
    assert pipeline(cupy.empty((0, 256), BF16)).shape == (0, 256)


def test_a_stall_gives_nan_and_an_error_and_then_the_pipeline_works_again(cupy, monkeypatch):
    bind, dead = Stages._bind, []

    def bind_with_a_mortal_producer(stages, tables, call):
        (launch,), is_first = bind(stages, tables, call), not tables.wiring.dependencies.in_edges
        return [lambda: (dead and is_first) or launch()]

    monkeypatch.setattr(Stages, "_bind", bind_with_a_mortal_producer)
    pipeline, x = prepared(graph=False, deadline_s=0.2), random_input(600)
    good = pipeline(cupy.asarray(x)).get()
    dead.append(True)
    assert np.isnan(pipeline(cupy.asarray(x)).get()).all()
    dead.clear()
    with pytest.raises(StallError, match="stalled at tile"):
        pipeline(cupy.asarray(x))
    assert (pipeline(cupy.asarray(x)).get() == good).all()


def test_the_example_stands_in_for_a_torch_module():
    pytest.importorskip("torch")
    runpy.run_path(Path(__file__).parents[2] / "examples" / "torch_llama_mlp.py", run_name="__main__")


def test_dropping_a_pipeline_in_flight_is_safe(cupy):
    x = random_input(600)
    y = prepared()(cupy.asarray(x))
    gc.collect()
    assert error(y.get(), expected(BLOCK, WEIGHTS, x)) < 1e-2
