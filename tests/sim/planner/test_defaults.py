"""Answers that must be right with every setting left open, on the shipped models."""

from dataclasses import replace

import pytest

from ctaflow.sim import compare, limits, predict
from ctaflow.sim.analytic import floor_us
from ctaflow.sim.inputs.cells import case_from_cells
from ctaflow.sim.planner import latency_us, resolve
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import candidates


def case_of(model, tokens, **cells):
    return case_from_cells(
        {"system": "hgx-h200", "devices": 8, "scope": "model", "model": model, "tokens": tokens} | cells
    )


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (case_of("mixtral-8x7b", "32k", devices=4, strategy="pipeline", split="interleaved"), "band"),
        (case_of("llama-4-maverick", "128k", strategy="pipeline", split="interleaved"), "band"),
        (
            case_of("llama-4-maverick", "128k", strategy="microbatch", groups=8, split="interleaved"),
            "chunk_rows",
        ),
    ],
    ids=["mixtral", "maverick", "maverick in chunks"],
)
def test_a_search_goes_on_for_as_long_as_the_time_falls(case, size):
    best = resolve(case, "analytic")
    assert getattr(best.settings, size) > {"band": 16, "chunk_rows": 4096}[size]
    others = candidates(replace(best, settings=replace(best.settings, **{size: None})))
    fastest_us = min(latency_us(each, "analytic") for each in others)
    assert latency_us(best, "analytic") <= 1.001 * fastest_us


def test_context_searches_how_its_experts_are_sharded():
    case = case_of("qwen3-30b-a3b", "2k", strategy="context", groups=8)
    replicated = Trial(candidates(case)[0])
    assert not replicated.layout.exchanges_tokens
    best = predict(case, engine="analytic")
    assert best.case.settings.expert_split == "expert"
    assert best.latency_us < 0.8 * replicated.latency_us("analytic")
    assert predict(case_of("deepseek-v3", "2k", strategy="context"), engine="analytic").fits


@pytest.mark.parametrize("tokens", [16383, 16385, 16391])
def test_context_is_as_well_balanced_at_any_length(tokens):
    ragged_us, round_us = (
        latency_us(case_of("llama-3.1-8b", each, strategy="context", groups=8), "analytic")
        for each in (tokens, 16384)
    )
    assert ragged_us == pytest.approx(round_us, rel=0.02)


def test_a_search_tries_only_chunks_that_the_given_tiles_can_fill():
    cells = {"tokens": 4096, "strategy": "microbatch", "kernel": "tuned", "first_tile": "256x128x64"}
    assert resolve(case_from_cells(cells | {"system": "hgx-h200"}), "analytic").settings.chunk_rows % 256 == 0


def test_every_strategy_may_use_the_same_share_of_memory():
    case = case_of("llama-3.1-70b", "8k")
    results = {
        r.strategy: r for r in compare(case, strategies=["single", "context"], engine="analytic").results
    }
    single, context = results["single"], results["context"]
    assert max(single.memory_bytes) < case.system.gpu.memory_gb * 1e9 and not single.fits
    assert context.fits and context.layout.size > 1
    assert not predict(case_of("llama-3.1-70b", "8k", strategy="context", groups=8), engine="analytic").fits


def test_block_scales_leave_no_rank_without_experts():
    def predicted(dtype):
        cells = {"system": "gb200-nvl72", "devices": 16, "strategy": "tp_overlap", "dtype": dtype}
        return predict(case_of("glm-4.5", 3000, **cells), engine="analytic")

    narrow = predicted("fp8_block")
    assert narrow.latency_us < predicted("bf16").latency_us
    assert min(narrow.memory_bytes) > 0.99 * max(narrow.memory_bytes)


def test_the_floor_has_the_weights_of_the_experts_that_get_tokens():
    assert floor_us(case_of("deepseek-v3", 128)) == pytest.approx(17_400, rel=0.03)
    assert floor_us(case_of("deepseek-v3", 1)) < 1_200


def test_the_floor_has_the_cached_keys_and_values():
    cold, warm = (case_of("llama-3.1-8b", cached + 1, cached=cached, devices=1) for cached in (0, 100_000))
    cache_bytes = 100_000 * cold.workload.graph.cache_bytes_per_token
    assert floor_us(warm) - floor_us(cold) == pytest.approx(cache_bytes / cold.system.gpu.hbm_gb_s / 1e3)


def test_memory_has_the_past_of_only_a_groups_own_requests():
    def fullest(cached):
        case = case_of(
            "llama-3.1-8b", cached + 64, cached=cached, requests=16, strategy="dp_attention", groups=8
        )
        return max(Trial(case).memory_bytes), case.workload.graph.cache_bytes_per_token

    (cold, _), (warm, token_bytes) = fullest(0), fullest(10_000)
    assert warm - cold == 2 * 10_000 * token_bytes


@pytest.mark.parametrize(
    ("cells", "layout"),
    [
        ({"strategy": "microbatch", "groups": 2, "split": "contiguous"}, "TP4 × PP2"),
        ({"strategy": "microbatch", "split": "contiguous"}, "PP8"),
        ({"strategy": "tp"}, "TP8"),
    ],
)
def test_chunked_layouts_keep_their_settings(cells, layout):
    result = predict(case_of("llama-3.1-70b", "32k", chunk_rows=2048, **cells), engine="analytic")
    assert (str(result.layout), result.layout.chunk_rows, result.deployed) == (layout, 2048, True)
    assert not any("no effect" in note for note in result.notes)


@pytest.mark.parametrize(("model", "tokens"), [("llama-3.1-70b", "128k"), ("gemma-3-27b", "32k")])
def test_long_prompts_are_within_the_simulators_limits(model, tokens):
    trial = Trial(resolve(case_of(model, tokens, strategy="pipeline"), "analytic"))
    assert trial.probe_cost < limits.SIMULATION_FACTOR * limits.MAX_CTAS / 4
