"""How a prepared pipeline orders and keeps its runs, against the stand-in."""

import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.execution import pipeline as pipeline_module
from ctaflow.runtime.execution.loading import load
from ctaflow.runtime.execution.pipeline import Pipeline
from ctaflow.sim.errors import HardwareError, InputError
from ctaflow.sim.graph.workload import Workload

from .stand_in import NcclFailure, StandIn
from .support import error, expected, make_case, random_weights

CHAIN = Workload(48, (32, 32, 32))


def prepared(driver, sms=None, **options):
    case = make_case(CHAIN, "microbatch", 2, sms, chunk_rows=24, handoff="copy")
    return Pipeline(*load(driver, case, random_weights(CHAIN)), **options)


def callers_stream(driver):
    return SimpleNamespace(ptr=driver.stream(0).handle)


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("sms", [None, 64])
def test_a_run_never_overwrites_what_the_last_still_reads(sms, graph):
    driver = StandIn(2)
    pipeline, first, second = (
        prepared(driver, sms, graph=graph),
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


def test_after_a_stall_nccl_is_aborted_and_a_new_pipeline_runs():
    driver, case = StandIn(2), make_case(CHAIN, "tp")
    old = Pipeline(*load(driver, case, None))
    driver.rescues.pop()()
    assert sorted(rank for name, rank in driver.calls if name == "abort") == [0, 1]
    with pytest.raises(HardwareError, match="prepare the case again"):
        old.launch(stream=callers_stream(driver))
    Pipeline(*load(driver, case, None)).launch(stream=callers_stream(driver))
    assert driver.work[-1].name == "ncclAllReduce"


def test_after_an_error_nccl_is_aborted_and_a_new_pipeline_runs(monkeypatch):
    driver, case = StandIn(2), make_case(CHAIN, "tp")
    old = Pipeline(*load(driver, case, None))
    with monkeypatch.context() as patch:
        patch.setattr(driver.library("nccl"), "group_end", Mock(side_effect=NcclFailure("system error")))
        with pytest.raises(HardwareError, match="all_reduce failed: system error"):
            old.launch(stream=callers_stream(driver))
    assert sorted(rank for name, rank in driver.calls if name == "abort") == [0, 1]
    Pipeline(*load(driver, case, None)).launch(stream=callers_stream(driver))
    assert driver.calls.count(("communicators", (0, 1))) == 2 and driver.work[-1].name == "ncclAllReduce"


def test_an_interrupted_launch_resets_the_protocol(monkeypatch):
    driver, resets = StandIn(2), []
    case, executor = load(driver, make_case(CHAIN, "pipeline", split="layers", kernel="plain"), None)
    pipeline = Pipeline(case, executor, graph=False)
    monkeypatch.setattr(executor.stages, "reset", lambda: resets.append(True))
    monkeypatch.setattr(driver, "submit", Mock(side_effect=[None, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        pipeline.launch(stream=callers_stream(driver))
    assert resets == [True]


@pytest.mark.parametrize("tokens", [48, 2])
def test_a_replicated_input_leaves_the_first_gpu_once(tokens):
    driver = StandIn(4)
    pipeline = Pipeline(*load(driver, make_case(CHAIN, "tp", 4, io="replicated"), random_weights(CHAIN)))
    source, target = (Matrix.over(driver.allocate(0, tokens * 64), tokens, 32) for _ in range(2))
    driver.view(source)[...] = np.random.default_rng(0).standard_normal((tokens, 32))
    pipeline._bound(tokens)
    driver.copy = Mock(wraps=driver.copy)
    pipeline._call(source, target, callers_stream(driver))
    copies = [call.args[1:] for call in driver.copy.call_args_list]
    assert sum(to.rows for to, read in copies if to.memory.gpu and not read.memory.gpu) == tokens
    wanted = expected(CHAIN, random_weights(CHAIN), driver.view(source))
    assert error(driver.view(target), wanted) < 0.02 and driver.races() == []
