"""How a prepared pipeline orders and keeps its runs, against the stand-in."""

import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.execution import pipeline as pipeline_module
from ctaflow.runtime.execution.loading import planned
from ctaflow.runtime.execution.pipeline import Pipeline
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload

from .stand_in import StandIn
from .support import error, expected, make_case, random_weights

CHAIN = Workload(48, (32, 32, 32))


def prepared(driver, sms=64, **options):
    case = make_case(CHAIN, "microbatch", 2, sms, chunk_rows=24, handoff="copy")
    return Pipeline(planned(driver, case, random_weights(CHAIN)), **options)


def callers_stream(driver):
    return SimpleNamespace(ptr=driver.stream(0).handle)


@pytest.mark.parametrize("graph", [True, False])
def test_a_run_never_overwrites_what_the_last_still_reads(graph):
    driver = StandIn(2)
    pipeline, first, second = (
        prepared(driver, graph=graph),
        callers_stream(driver),
        callers_stream(driver),
    )
    for tokens, stream in ((48, first), (48, first), (30, second), (48, first)):
        pipeline.launch(tokens, stream=stream)
    assert len(driver.work) == 4 * 6 and driver.races() == []


@pytest.mark.parametrize("graph", [True, False])
def test_pipelines_share_cublas_handles_but_no_workspace(graph):
    driver, used = StandIn(), []
    first, second = prepared(driver, 64, graph=graph), prepared(driver, 64, graph=graph)
    for pipeline, tokens in ((first, 48), (second, 48), (first, 30)):
        driver.work.clear()
        pipeline.launch(tokens, stream=callers_stream(driver))
        used.append({work.workspace for work in driver.work if work.name == "cublas"})
    assert len(used[0]) == len(used[1]) == 2 and used[0].isdisjoint(used[1]) and used[2] == used[0]
    assert driver.calls.count(("cublasCreate", None)) == 2


def test_a_workspace_is_freed_with_its_pipeline():
    driver = StandIn()
    pipeline = prepared(driver, 64, graph=False)
    pipeline.launch(stream=callers_stream(driver))
    workspace = weakref.ref(driver.locate(driver.work[0].workspace)[0])
    del pipeline
    assert workspace() is None


def test_a_launch_on_one_gpu_is_one_replay_and_allocates_nothing():
    driver = StandIn()
    pipeline = prepared(driver, 64)
    driver.calls.clear()
    pipeline.launch(stream=callers_stream(driver))
    assert [name for name, _ in driver.calls if name != "work"] == ["replay"]


def test_old_token_counts_make_way_for_new_ones(monkeypatch):
    monkeypatch.setattr(pipeline_module, "_KEPT_TOKEN_COUNTS", 2)
    driver = StandIn()
    pipeline, stream = prepared(driver, 64), callers_stream(driver)
    for tokens in (1, 2, 3, 48, 1):
        pipeline.launch(tokens, stream=stream)
    assert [len(work.writes[0]) for work in driver.work[::3]] == [1, 2, 3, 24, 24, 1]


@pytest.mark.parametrize(
    ("tokens", "message"), [(49, "prepared for"), (0, "1 or more"), (2.5, "whole number")]
)
def test_a_bad_token_count_is_refused(tokens, message):
    with pytest.raises(InputError, match=message):
        prepared(StandIn(2)).launch(tokens)


def test_an_interrupted_launch_resets_the_protocol(monkeypatch):
    driver, resets = StandIn(2), []
    pipeline = Pipeline(
        planned(driver, make_case(CHAIN, "pipeline", 2, 64, split="layers", kernel="plain")), graph=False
    )
    (executor,) = pipeline._calls.host.subject.executors
    monkeypatch.setattr(executor.stages, "reset", lambda: resets.append(True))
    monkeypatch.setattr(driver, "submit", Mock(side_effect=[None, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        pipeline.launch(stream=callers_stream(driver))
    assert resets == [True]


@pytest.mark.parametrize("tokens", [48, 2])
def test_a_replicated_input_leaves_the_caller_once(node, tokens):
    pipeline = Pipeline(planned(node, make_case(CHAIN, "tp", 4, io="replicated"), random_weights(CHAIN)))
    source, target = (Matrix.over(node.allocate(0, tokens * 64), tokens, 32) for _ in range(2))
    node.view(source)[...] = np.random.default_rng(0).standard_normal((tokens, 32))
    pipeline._call(source, target, callers_stream(node))
    assert sum(shard.view.rows for shard in pipeline._bound(tokens).inputs if shard.device) == tokens
    assert error(node.view(target), expected(CHAIN, random_weights(CHAIN), node.view(source))) < 0.02
