"""A serving engine's host, which sets the pace of a short prompt."""

from dataclasses import replace

import numpy as np
import pytest

from ctaflow.sim import Case, Settings, Timing, load_model, load_system, predict
from ctaflow.sim.plan.serving import engine_launches
from ctaflow.sim.planner.search import best_trial
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import make_plan

ENGINES = pytest.mark.parametrize("engine", ["des", "analytic"])


def served(model, tokens, strategy="tp", changes=None, **settings):
    return Case(
        load_model(model, tokens, scope="model"),
        load_system("hgx-b200", changes or {}),
        devices=8,
        settings=Settings(strategy, **settings),
        timing=Timing(launch="served"),
    )


def launches(case):
    return engine_launches(best_trial(case, "analytic").stand_in, case.workload.rows)


def test_a_dense_layer_has_twelve_launches():
    """Those are four GEMMs, RoPE, the cache's write, attention, SwiGLU, two sums and two norms."""
    assert launches(served("llama-3.1-70b", 512)) == pytest.approx(80 * 12, abs=5)


@pytest.mark.parametrize(
    ("model", "strategy", "settings"),
    [
        ("gpt-oss-20b", "tp", {}),
        ("llama-3.2-1b", "tp_overlap", {"chunk_rows": 512}),
        ("llama-3.2-1b", "context", {"groups": 4}),
        ("qwen3-32b", "microbatch", {"split": "interleaved", "chunk_rows": 256, "groups": 4}),
        ("llama-3.1-70b", "pipeline", {"split": "interleaved", "band": 2}),
    ],
)
def test_a_sample_counts_the_launches_of_all_layers(model, strategy, settings):
    trial = best_trial(served(model, 1024, strategy, **settings), "analytic")
    whole = engine_launches(make_plan(trial.case), 1024)
    assert engine_launches(trial.stand_in, 1024) == pytest.approx(whole, rel=0.04)


def test_contiguous_stages_issue_a_lone_chunk_one_after_another():
    one, eight = (
        launches(served("llama-3.1-70b", tokens, "microbatch", split="contiguous", chunk_rows=256, groups=8))
        for tokens in (256, 2048)
    )
    assert eight / one == pytest.approx((8 + 7) / 8)


@ENGINES
def test_the_host_sets_the_time_of_a_short_prompt(engine):
    case = served("deepseek-v3", 600)
    launch, result = case.system.launch, predict(case, engine=engine)
    assert result.latency_us == pytest.approx(launch.engine_own_us(600) + launches(case) * launch.engine_us)
    assert sum(result.terms_us.values()) == pytest.approx(result.latency_us)
    assert next(iter(result.levers)) == "launch.engine_us"


@ENGINES
def test_a_long_prompt_only_gains_the_engines_own_time(engine):
    case = served("llama-3.1-70b", 16384)
    with_engine, queued = (predict(each, engine=engine) for each in (case, replace(case, timing=Timing())))
    added_us = with_engine.terms_us["launches"] - queued.terms_us["launches"]
    assert added_us == pytest.approx(case.system.launch.engine_own_us(16384), rel=1e-3)
    assert with_engine.evidence.band == queued.evidence.band


def test_arrays_of_tokens_give_each_length_its_own_chunks():
    trial, lengths = best_trial(served("llama-3.1-70b", 2048, chunk_rows=512), "analytic"), (300, 1025, 2048)
    cases = (replace(trial.case, workload=replace(trial.case.workload, tokens=each)) for each in lengths)
    together = trial.analyse(trial.case.system, tokens=np.array(lengths)).latency_us
    assert together == pytest.approx([Trial(case).latency_us("analytic") for case in cases])


@pytest.mark.parametrize("engine_us", [25, 80])
def test_the_band_covers_the_fastest_and_the_slowest_engine(engine_us):
    usual = predict(served("llama-3.1-70b", 300), engine="analytic")
    own = predict(served("llama-3.1-70b", 300, changes={"launch.engine_us": engine_us}), engine="analytic")
    assert 0.2 < abs(own.latency_us / usual.latency_us - 1) <= usual.evidence.band + 1e-9
    assert "Set launch.engine_us" in usual.evidence.summary
    assert "Set launch.engine_us" not in own.evidence.summary
