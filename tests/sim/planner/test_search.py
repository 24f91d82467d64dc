from dataclasses import replace

import pytest

from ctaflow.sim import Case, Settings, Workload, load_model, load_system
from ctaflow.sim.planner import latency_us, resolve
from ctaflow.sim.planner.search import best_trial
from ctaflow.sim.strategies import candidates

from ...marks import sampled

H200 = load_system("hgx-h200")


@pytest.mark.parametrize(
    ("workload", "where", "strategy"),
    sampled(
        [
            (Workload(1024, (2048, 2048, 2048)), {"sms": 64}, "pipeline"),
            (Workload(1500, (1024, 3584, 1024), "swiglu"), {"devices": 3, "io": "replicated"}, "pipeline"),
            (Workload(2048, (1024,) * 5), {"devices": 4, "sms": 32}, "pipeline"),
            (Workload(512, (2048, 4096, 2048), "gelu"), {"devices": 4}, "hybrid"),
            (Workload(8192, (4096, 14336, 4096), "swiglu"), {"devices": 4, "io": "first"}, "microbatch"),
            (Workload(4096, (8192, 8192, 8192)), {"devices": 8}, "tp_overlap"),
        ],
        every=4,
    ),
)
def test_the_pick_is_within_one_percent_of_simulating_every_setting(workload, where, strategy):
    case = Case(workload, H200, settings=Settings(strategy), **where)
    assert latency_us(case) <= 1.01 * min(latency_us(each) for each in candidates(case))


@pytest.mark.exhaustive
def test_the_descent_escapes_a_small_tile_that_only_suits_a_poor_band():
    case = Case(Workload(1024, (4096,) * 9), H200, devices=8, sms=16, settings=Settings("pipeline"))
    assert latency_us(case, "analytic") == min(latency_us(each, "analytic") for each in candidates(case))


@pytest.mark.parametrize(
    ("model", "system", "tokens", "devices", "settings"),
    [
        ("llama-3.2-1b", "gb200-nvl72", 616, 16, Settings("pipeline", split="interleaved")),
        (
            "qwen3-32b",
            "gb200-nvl72",
            796,
            32,
            Settings("microbatch", split="interleaved", groups=32, kernel="tuned"),
        ),
        ("qwen3-32b", "hgx-h200", 9295, 4, Settings("tp_overlap", kernel="tuned", chunk_rows=4736)),
    ],
    ids=["a jagged line", "a ring that only narrow bands fill", "a prime number of rows of tiles"],
)
def test_a_decoders_screen_finds_the_best_of_all_its_settings(model, system, tokens, devices, settings):
    case = Case(
        load_model(model, tokens, scope="model"),
        load_system(system),
        devices=devices,
        settings=settings,
    )
    best_us = min(latency_us(each, "analytic") for each in candidates(case))
    assert latency_us(case, "analytic") == pytest.approx(best_us, rel=0.005)


def test_given_settings_are_kept_and_the_rest_filled_in():
    case = Case(Workload(1024, (1024,) * 3), H200, settings=Settings("pipeline", band=5, chunk_rows=64))
    settings = resolve(case).settings
    assert list(settings.given()) == ["strategy", "split", "kernel", "tile", "band", "release"]
    assert (settings.band, settings.kernel) == (5, "tuned")


def test_with_no_strategy_the_fastest_is_taken():
    case = Case(Workload(1024, (2048,) * 3), H200)
    names = ("single", "pipeline", "microbatch", "tp", "tp_overlap")
    assert latency_us(case) == min(latency_us(replace(case, settings=Settings(name))) for name in names)


@pytest.mark.parametrize("strategy", [None, "pipeline"])
def test_progress_rises_in_small_steps_to_a_total_that_never_changes(strategy):
    calls = []
    case = Case(Workload(1024, (2048,) * 3), H200, settings=Settings(strategy))
    best_trial(case, "des", lambda *call: calls.append(call))
    done, totals = zip(*calls, strict=True)
    assert list(done) == sorted(done)
    assert set(totals) == {done[-1]}
    assert len(set(done)) > 10


@pytest.mark.parametrize(
    ("model", "tokens", "split"),
    [("llama-3.1-70b", 8192, "contiguous"), ("llama-3.1-8b", 4096, "interleaved")],
)
def test_a_decoders_search_finds_a_tile_that_pays_only_at_another_band(model, tokens, split):
    workload = load_model(model, tokens, scope="model")
    case = Case(workload, H200, devices=8, settings=Settings("pipeline", split=split))
    least_us = min(latency_us(each, engine="analytic") for each in candidates(case))
    assert latency_us(case, engine="analytic") == pytest.approx(least_us)
