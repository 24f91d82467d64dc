"""Jumping over the layers that repeat, against running them all.

As a script, with a range of seeds, it prints both models' errors on random cases of the shipped models.
The names of any presets that follow the seeds replace the usual ones.
"""

import random
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from statistics import fmean

import pytest

from ctaflow.sim import Case, CtaflowError, Settings, Timing, load_model, load_system, predict
from ctaflow.sim.analytic import estimate
from ctaflow.sim.des import simulate
from ctaflow.sim.hardware.kernels import PLAIN_TILE
from ctaflow.sim.inputs.cells import command_line
from ctaflow.sim.plan.memory import memory_bytes
from ctaflow.sim.planner.screening import screen
from ctaflow.sim.planner.search import best_trial, omission
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import STRATEGIES, make_plan, open_options, with_values

MODELS = (
    *("llama-3.2-1b", "llama-3.2-3b", "llama-3.1-8b", "llama-3.1-70b"),
    *("qwen2.5-7b", "qwen3-32b", "phi-4", "mistral-7b", "gemma-3-27b"),
    *("qwen3-30b-a3b", "mixtral-8x7b", "gpt-oss-20b", "deepseek-v3"),
)
SYSTEMS = ("hgx-h200", "hgx-h200", "hgx-h100", "hgx-b200", "gb200-nvl72")
MOST_CTAS, MOST_LAUNCHES, MOST_OPERATIONS = 400_000, 30_000, 12_000

preset = cache(load_system)


def case_of(model, tokens, devices, strategy, *, system="hgx-h200", where=None, **settings):
    workload = load_model(model, tokens, scope="model")
    return Case(
        workload, preset(system), devices=devices, settings=Settings(strategy, **settings), **where or {}
    )


def random_case(rng, systems):
    system = rng.choice(systems)
    devices, sms = (
        rng.choice([12, 16, 24, 32, 72] if system == "gb200-nvl72" else [2, 3, 4, 5, 6, 8, 8]),
        None,
    )
    if rng.random() < 0.1:
        devices, sms = rng.choice([(2, 64), (4, 32), (8, 16)])
    strategy = rng.choice([*STRATEGIES, *["pipeline"] * 6, *["microbatch", "hybrid"] * 2])
    tokens = rng.choice([512, 2048, 4096, 8192, 16384, rng.randint(100, 12000)])
    where = {
        "sms": sms,
        "io": rng.choice([None, None, None, "replicated", "sharded", "first"]),
        "timing": rng.choice([Timing(), Timing(), Timing(duty="looped"), Timing(launch="eager")]),
    }
    case = case_of(rng.choice(MODELS), tokens, devices, strategy, system=system, where=where)
    if rng.random() < 0.25:
        cached, requests = rng.choice([0, 4000, 30000]), rng.choice([1, 3, 8])
        batch = {"tokens": cached + tokens // requests, "cached": cached, "requests": requests}
        case = replace(case, workload=replace(case.workload, **batch))
    case = replace(case, settings=Settings(strategy, kernel="tuned" if rng.random() < 0.15 else None))
    if omission(case, strategy):
        return random_case(rng, systems)
    # The first values of a setting are those near the planner's guess.
    return with_values(case, {name: rng.choice(values[:7]) for name, values in open_options(case).items()})


def drawn(seed, systems=SYSTEMS):
    """A case in which the simulator may jump, and that is small enough to simulate whole."""
    rng = random.Random(seed)
    while True:
        with suppress(CtaflowError):
            trial = Trial(random_case(rng, systems))
            plan = trial.plans[-1]
            scale = plan.fold * trial.case.workload.blocks / plan.workload.blocks
            sizes = (
                plan.ctas / MOST_CTAS,
                plan.launch_count / MOST_LAUNCHES,
                len(plan.operations) / MOST_OPERATIONS,
            )
            if max(sizes) * scale <= 1 and len(trial._samples) > 1:
                return trial


def whole_us(case):
    """Every layer on every rank."""
    return simulate(make_plan(case), case.system, case.timing).latency_us


def true_us(trial):
    """A trial that has run every layer on every rank need not do so again."""
    own_us = trial.latency_us("des")
    is_whole = trial._samples[-1] in trial._simulated and trial.plans[0].fold == 1
    return own_us if is_whole else whole_us(trial.case)


def error(trial):
    return trial.latency_us("des") / true_us(trial) - 1


@pytest.fixture
def nothing_is_cheap(monkeypatch):
    """These models are so small that the simulator would otherwise run them whole."""
    monkeypatch.setattr("ctaflow.sim.planner.trial._CHEAP", 0)
    monkeypatch.setattr("ctaflow.sim.planner.trial._AFFORDABLE", 0)


def small(tokens, devices, strategy, *, layers=19, windows=(None,), **settings):
    case = case_of("llama-3.2-1b", tokens, devices, strategy, system="gb200-nvl72", **settings)
    decoder = case.workload.decoder
    layer = replace(decoder.layers[0], mlp=replace(decoder.layers[0].mlp, width=1024))
    kinds = tuple(replace(layer, attention=replace(layer.attention, window=each)) for each in windows)
    return replace(
        case, workload=replace(case.workload, blocks=layers, decoder=replace(decoder, layers=kinds))
    )


BANDS = {"tile": PLAIN_TILE, "band": 2}
CHUNKS = {"chunk_rows": 512, "handoff": "copy"}
FP8_CACHE = case_of("llama-3.2-1b", 1024, 2, "pipeline", split="interleaved", **BANDS)
CASES = {
    "tp": small(2048, 4, "tp"),
    "tp with overlap": small(2048, 4, "tp_overlap", chunk_rows=1024),
    "async TP": small(16383, 4, "tp_async"),
    "a full ring": small(3072, 3, "pipeline", split="interleaved", layers=31, **BANDS),
    "a ring with few bands": small(512, 4, "pipeline", split="interleaved", layers=27, **BANDS),
    "a wide ring": small(512, 12, "pipeline", split="interleaved", layers=80, **BANDS),
    "a ring of groups": small(2048, 8, "hybrid", split="interleaved", groups=4, **BANDS),
    "contiguous": small(4096, 8, "microbatch", split="contiguous", layers=32, **CHUNKS),
    "context over TP groups": small(4096, 4, "context", groups=2, layers=30),
    "stages within layers": small(2048, 12, "microbatch", split="layers", layers=40, **CHUNKS),
    "layers that differ": small(
        8192, 3, "microbatch", split="interleaved", layers=31, windows=(256, None), **CHUNKS
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_jump_is_within_half_a_percent(case, nothing_is_cheap):
    trial = Trial(case)
    assert abs(error(trial)) < 0.005
    assert trial.simulated_layers < case.workload.blocks


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_memory_of_a_sample_is_that_of_the_whole_plan(case):
    sampled, whole = Trial(case).memory_bytes, memory_bytes(make_plan(case))
    assert sampled == pytest.approx(whole, rel=0.05) and max(sampled) >= 0.999 * max(whole)


@pytest.mark.parametrize(
    "name", ["tp", "tp with overlap", "async TP", "a ring of groups", "context over TP groups"]
)
def test_one_rank_of_each_group_takes_as_long_as_all_of_them(name):
    case = replace(CASES[name], workload=replace(CASES[name].workload, blocks=3))
    trial = Trial(case)
    assert trial.plans[0].fold > 1
    assert trial.latency_us("des") == pytest.approx(whole_us(case), rel=1e-3)


@pytest.mark.parametrize("strategy", ["tp_async", "tp_tiles"])
def test_ranks_that_send_to_one_another_share_the_uplinks_of_a_pcie_tree(strategy):
    workload = load_model("llama-3.2-1b", 512, scope="layer")
    trial = best_trial(
        Case(workload, preset("pcie-l40s"), devices=8, settings=Settings(strategy)), "analytic"
    )
    assert trial.latency_us("des") == pytest.approx(whole_us(trial.case), rel=1e-3)


def test_a_latency_is_the_same_with_its_terms_and_without():
    """In this case, counting the launches lets more of the bands' work overlap."""
    case = case_of(
        "llama-3.2-1b",
        504,
        4,
        "pipeline",
        system="h100-direct",
        split="balanced",
        band=3,
        tile=(128, 128, 64),
        first_tile=PLAIN_TILE,
    )
    trial = Trial(replace(case, workload=replace(case.workload, cached=500, requests=3)))
    assert trial.latency_us("analytic") == pytest.approx(trial.analyse(case.system).latency_us)


def test_a_rank_of_async_tp_that_gets_no_rows_is_modelled_alone_and_in_an_array():
    """Five rows leave the last of four ranks with none, so that its copies are exposed."""
    short = small(5, 4, "tp_async", layers=3)
    assert Trial(short).latency_us("des") == pytest.approx(whole_us(short), rel=1e-3)
    in_an_array = Trial(small(2048, 4, "tp_async", layers=3)).analyse(short.system, tokens=5)
    assert in_an_array.latency_us == pytest.approx(Trial(short).latency_us("analytic"), rel=1e-3)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_analytical_sample_is_within_7_percent(case):
    """A sample's residual has a kernel of its own, which contiguous layers fuse. Tiny layers show that."""
    whole = estimate(make_plan(case), case.system, case.timing)
    assert Trial(case).latency_us("analytic") == pytest.approx(whole.latency_us, rel=0.07)


@pytest.mark.parametrize(
    "case",
    [
        case_of("llama-3.1-70b", 8192, 32, "tp_overlap", system="gb200-nvl72", chunk_rows=2816),
        case_of("gemma-3-27b", 16384, 8, "tp_overlap", chunk_rows=5504),
    ],
    ids=["the sums fall behind", "norms beside the sums take SMs"],
)
def test_the_models_agree_on_overlapped_sums(case):
    assert Trial(case).latency_us("analytic") == pytest.approx(Trial(case).latency_us("des"), rel=0.03)


TILED_SUMS = {
    "a reader of several waves": case_of("llama-3.1-8b", 4096, 8, "tp_tiles", tile=PLAIN_TILE, band=2),
    "early rows stay ahead": case_of("llama-3.2-3b", 1024, 8, "tp_tiles", tile=PLAIN_TILE, band=8),
    "narrow bands": case_of(
        "llama-3.1-70b", 512, 8, "hybrid", split="interleaved", groups=2, **BANDS | {"band": 1}
    ),
    "a turn of several layers": case_of(
        "llama-3.1-70b", 256, 4, "hybrid", system="hgx-b200", split="contiguous", groups=2, **BANDS
    ),
}


@pytest.mark.parametrize("case", TILED_SUMS.values(), ids=TILED_SUMS)
def test_the_models_agree_on_sums_by_tiles(case):
    trial = Trial(case)
    assert trial.latency_us("analytic") == pytest.approx(trial.probe().latency_us, rel=0.1)


def test_the_planner_finds_the_settings_in_which_early_rows_get_ahead():
    case = case_of("llama-3.1-8b", 512, 4, "tp_tiles")
    best_us = min(trial.probe().latency_us for trial in screen(case, lambda *_: None))
    assert best_trial(case, "des").probe().latency_us == best_us


@pytest.mark.parametrize(
    "case",
    [
        case_of("llama-3.2-1b", 8192, 5, "tp_async"),
        case_of("llama-3.2-3b", 2048, 4, "context", system="pcie-l40s", where={"io": "first"}, groups=4),
    ],
    ids=["unequal shards don't form convoys", "a sent input delays one layer only"],
)
def test_the_models_agree_on_what_holds_up_a_layer(case):
    trial = Trial(case)
    assert trial.latency_us("analytic") == pytest.approx(trial.latency_us("des"), rel=0.04)


def test_the_models_agree_that_cudnn_drains_a_stream():
    trial = Trial(replace(FP8_CACHE, workload=replace(FP8_CACHE.workload, kv_dtype="fp8")))
    assert trial.latency_us("analytic") == pytest.approx(trial.latency_us("des"), rel=0.06)


def test_the_last_gemm_of_a_contiguous_turn_counts_though_it_delivers_the_output():
    workload = replace(load_model("qwen3-32b", 512, scope="layer"), blocks=9)
    settings = Settings("pipeline", split="contiguous", kernel="tuned", tile=PLAIN_TILE, band=4)
    case = Case(workload, preset("hgx-h200"), devices=3, io="sharded", settings=settings)
    whole = estimate(make_plan(case), case.system, case.timing)
    assert Trial(case).latency_us("analytic") == pytest.approx(whole.latency_us, rel=0.07)


@pytest.mark.parametrize(
    ("model", "tokens", "band", "split", "where"),
    [
        ("phi-4", 128, 1, "interleaved", {"devices": 1}),
        ("llama-3.2-3b", 384, 3, "interleaved", {"devices": 1}),
        ("qwen3-32b", 512, 1, "balanced", {"devices": 4, "as_device": 3}),
    ],
    ids=["GEMMs split along K", "attention's short tiles end early", "narrow bands run side by side"],
)
def test_the_models_agree_on_short_steps(model, tokens, band, split, where):
    workload = replace(load_model(model, tokens, scope="layer"), blocks=8)
    settings = Settings(
        "pipeline", split=split, kernel="tuned", tile=(128, 128, 64), first_tile=PLAIN_TILE, band=band
    )
    trial = Trial(Case(workload, preset("hgx-h200"), settings=settings, **where))
    assert trial.latency_us("analytic") == pytest.approx(trial.latency_us("des"), rel=0.08)


@pytest.mark.parametrize(
    "case",
    [
        small(1, 8, "hybrid", where={"io": "sharded"}, groups=2, split="interleaved", **BANDS),
        small(1, 6, "tp_async"),
        small(1, 3, "tp_async", kernel="tuned", **BANDS),
        small(1, 4, "tp_async", where={"sms": 32}),
    ],
    ids=["a ring", "shares of the rows", "shares on our kernels", "partitions"],
)
def test_a_step_may_have_fewer_rows_than_ranks(case):
    assert predict(case, engine="analytic").latency_us == pytest.approx(predict(case).latency_us, rel=0.1)


TILES = {"kernel": "tuned", "tile": PLAIN_TILE}
HALF_TILES = {"kernel": "tuned", "tile": (128, 128, 64), "first_tile": PLAIN_TILE}
MECHANISMS = {
    "a reader waits for the last wave": case_of(
        "llama-3.1-70b",
        1536,
        16,
        "hybrid",
        system="gb200-nvl72",
        groups=2,
        split="interleaved",
        band=6,
        **TILES,
    ),
    "a sum holds SMs beside its reader in every group": case_of(
        "llama-3.1-70b",
        5429,
        16,
        "hybrid",
        system="gb200-nvl72",
        groups=2,
        split="interleaved",
        band=12,
        **HALF_TILES,
    ),
    "fitted tiles keep all rows together": case_of(
        "llama-3.2-3b",
        416,
        8,
        "tp_tiles",
        kernel="tuned",
        tile=(104, 128, 64),
        first_tile=(104, 256, 64),
        band=1,
    ),
    "CTAs that leave early still wait for their stores": case_of(
        "qwen2.5-7b", 1024, 4, "pipeline", system="hgx-h100", split="layers", band=2, **HALF_TILES
    ),
    "split tiles start their first rounds early": case_of(
        "qwen3-32b", 512, 8, "pipeline", split="balanced", band=4, **TILES
    ),
    "early rows send their stores early": case_of(
        "llama-3.2-1b", 512, 8, "pipeline", split="layers", band=3, **TILES
    ),
    "laps load a GPU together": case_of(
        "llama-3.1-70b",
        8192,
        4,
        "microbatch",
        system="hgx-h100",
        where={"sms": 32},
        split="interleaved",
        groups=4,
        chunk_rows=1536,
        handoff="direct",
    ),
    "a short last band hops on its own": case_of(
        "mistral-7b", 1654, 16, "hybrid", system="gb200-nvl72", groups=4, split="interleaved", band=4, **TILES
    ),
    "a first wave has to cross the link": case_of(
        "mistral-7b", 512, 32, "pipeline", system="gb200-nvl72", split="layers", band=3, **TILES
    ),
    "little fills a last wave ahead of cuDNN": case_of(
        "qwen2.5-7b", 8192, 3, "pipeline", system="hgx-b200", split="interleaved", band=12, **TILES
    ),
    "little hides a sum ahead of cuDNN": case_of(
        "llama-3.1-70b",
        8192,
        72,
        "hybrid",
        system="gb200-nvl72",
        groups=9,
        split="interleaved",
        band=4,
        **TILES,
    ),
    "a reader starts on other devices' columns": case_of(
        "gemma-3-27b", 512, 3, "pipeline", system="hgx-h100", split="balanced", band=1, **TILES
    ),
    "split tiles have less of a head start": case_of(
        "llama-3.2-1b", 512, 3, "pipeline", split="layers", band=4, **TILES
    ),
    "narrow launches fit beside the last band": case_of(
        "llama-3.2-1b", 4096, 5, "pipeline", split="interleaved", band=1, **HALF_TILES
    ),
    "the next band slows a last wave": case_of(
        "llama-3.2-1b", 512, 2, "pipeline", system="hgx-h100", split="interleaved", band=1, **TILES
    ),
    "partitions can't outrun their HBM": case_of(
        "qwen2.5-7b",
        512,
        2,
        "pipeline",
        system="hgx-h100",
        where={"sms": 64},
        split="interleaved",
        band=1,
        **HALF_TILES,
    ),
    "bands side by side share clock cycles": case_of(
        "llama-3.2-1b",
        512,
        8,
        "pipeline",
        where={"timing": Timing(duty="looped")},
        split="layers",
        band=1,
        **TILES,
    ),
    "no row gets ahead behind cuDNN": case_of(
        "qwen2.5-7b", 512, 8, "pipeline", system="hgx-b200", split="layers", band=4, **HALF_TILES
    ),
    "experts mostly meet experts": case_of(
        "qwen3-30b-a3b",
        2048,
        8,
        "microbatch",
        where={"sms": 16},
        split="interleaved",
        groups=8,
        chunk_rows=128,
        handoff="direct",
    ),
    "the input's residual is sent just once": case_of(
        "llama-3.2-1b", 16384, 8, "tp_overlap", system="pcie-l40s", where={"io": "first"}, chunk_rows=1408
    ),
    "experts get the HBM that attention leaves": case_of(
        "qwen3-30b-a3b",
        512,
        2,
        "pipeline",
        system="gb200-nvl72",
        where={"sms": 64},
        split="layers",
        band=3,
        **TILES,
    ),
    "chunks meet on an uplink": case_of(
        "llama-3.2-1b", 2221, 8, "pipeline", system="pcie-rtx-pro-6000", split="layers", band=12, **TILES
    ),
    "a copy sends only the shared rows": case_of(
        "llama-3.1-8b", 2048, 8, "context", system="pcie-l40s", where={"io": "sharded"}, groups=2
    ),
    "waits fade out group by group": case_of(
        "qwen2.5-7b", 11996, 48, "context", system="gb200-nvl72", where={"io": "replicated"}, groups=12
    ),
    "the next group starts on a sum's first rows": case_of(
        "phi-4", 2048, 8, "hybrid", system="hgx-h100", groups=4, split="interleaved", band=8, **TILES
    ),
    "a sum and its GEMM hold SMs beside their reader": case_of(
        "qwen3-32b", 3766, 16, "tp_tiles", system="gb200-nvl72", band=8, kernel="tuned", tile=(128, 128, 64)
    ),
    "three bands hold SMs at once": case_of(
        "llama-3.2-1b", 2259, 8, "hybrid", groups=2, split="interleaved", band=2, **TILES
    ),
    "ahead of cuDNN a band gains whole waves": case_of(
        "qwen3-32b", 948, 2, "pipeline", system="hgx-b200", split="balanced", band=4, **HALF_TILES
    ),
    "an eager host falls behind": case_of(
        "llama-3.1-70b",
        510,
        8,
        "context",
        system="hgx-h100",
        where={"io": "sharded", "timing": Timing(launch="eager")},
        groups=2,
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", MECHANISMS.values(), ids=MECHANISMS)
def test_the_analytical_model_has_the_simulators_mechanisms(case):
    trial = Trial(case)
    assert trial.latency_us("analytic") == pytest.approx(trial.latency_us("des"), rel=0.08)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        case_of(
            "phi-4",
            2048,
            8,
            "pipeline",
            system="hgx-h100",
            where={"io": "sharded", "timing": Timing(duty="looped")},
            split="layers",
            band=4,
            **HALF_TILES,
        ),
        case_of("gpt-oss-20b", 11065, 5, "pipeline", split="interleaved", band=1, **TILES),
        case_of("phi-4", 2048, 6, "pipeline", split="interleaved", band=1, **TILES),
        case_of(
            "phi-4", 16384, 2, "context", system="hgx-b200", where={"sms": 64, "io": "sharded"}, groups=2
        ),
        case_of(
            "llama-3.2-3b",
            4096,
            12,
            "pipeline",
            system="gb200-nvl72",
            where={"timing": Timing(launch="eager")},
            split="layers",
            band=8,
            **HALF_TILES,
        ),
    ],
    ids=[
        "the first band catches up with the last",
        "experts wait for whole launches",
        "final laps end early",
        "partitions drift apart",
        "early bands run ahead",
    ],
)
def test_a_sample_that_looks_steady_does_not_mislead(case):
    assert abs(error(Trial(case))) < 0.005


def test_no_sample_is_shallower_than_one_that_left_a_doubt():
    trial = Trial(case_of("phi-4", 2048, 8, "pipeline", split="layers", band=4, **TILES))
    layers = [sample.layers for sample in trial._samples]
    assert layers[0] == 12 and layers == sorted(layers)


def test_tied_embeddings_count_once():
    case = case_of("llama-3.2-1b", 16, 1, "single")
    assert case.workload.decoder.tied
    assert Trial(case).gpu_bytes == pytest.approx(case.workload.graph.weight_bytes, rel=0.01)


def test_the_hungriest_stage_sets_the_throttling_though_it_is_not_the_last():
    case = case_of("qwen3-32b", 30256, 8, "microbatch", split="balanced", **CHUNKS)
    assert abs(error(Trial(replace(case, workload=replace(case.workload, cached=30000, requests=8))))) < 0.005


def test_a_gpu_that_runs_ahead_does_not_throttle_the_others():
    """It is busy all the time, but only until it has done its smaller share."""
    case = case_of("llama-3.1-70b", 16384, 4, "context", system="hgx-b200", groups=4)
    assert abs(error(Trial(case))) < 0.005


def test_a_cheap_stack_whose_pace_wanders_is_simulated_whole():
    trial = Trial(case_of("llama-3.2-1b", 8192, 8, "context", groups=4))
    assert trial.latency_us("des") == pytest.approx(whole_us(trial.case), rel=0.005)
    assert trial.simulated_layers == trial.case.workload.blocks


def test_chunks_that_take_some_layers_to_settle_get_them():
    where = {"io": "first"}
    case = case_of("qwen2.5-7b", 4096, 8, "tp_overlap", system="hgx-b200", where=where, chunk_rows=1024)
    assert abs(error(Trial(case))) < 0.005


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        case_of("qwen2.5-7b", 16384, 4, "context", where={"sms": 32, "io": "sharded"}, groups=4),
        case_of("llama-3.1-8b", 8192, 5, "tp_async"),
        case_of("llama-3.1-8b", 8192, 16, "context", system="gb200-nvl72", groups=16),
    ],
    ids=["partitions", "uneven heads", "keys sent onward"],
)
def test_both_models_follow_devices_that_drift_apart(case):
    expected_us = true_us(trial := Trial(case))
    assert trial.latency_us("des") == pytest.approx(expected_us, rel=0.005)
    assert trial.latency_us("analytic") == pytest.approx(expected_us, rel=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        case_of(
            "qwen2.5-7b",
            9566,
            8,
            "microbatch",
            where={"io": "first"},
            split="interleaved",
            groups=2,
            chunk_rows=512,
        ),
        case_of(
            "gemma-3-27b",
            4096,
            2,
            "microbatch",
            where={"io": "sharded", "timing": Timing(launch="eager")},
            split="interleaved",
            groups=2,
            chunk_rows=1536,
            handoff="direct",
        ),
    ],
    ids=["the third lap is slower", "throttling adds to the doubt"],
)
def test_a_small_doubt_that_understates_the_error_still_gets_more_layers(case):
    assert abs(error(Trial(case))) < 0.005


@pytest.mark.exhaustive
def test_a_device_with_all_the_global_layers_sets_the_pace():
    case = case_of(
        "gemma-3-27b",
        16384,
        6,
        "microbatch",
        split="interleaved",
        chunk_rows=384,
        handoff="copy",
        where={"io": "first"},
    )
    assert abs(error(Trial(case))) < 0.005


@pytest.mark.parametrize(
    "native",
    [
        small(2048, 12, "pipeline", split="layers", layers=3, tile=PLAIN_TILE, band=1),
        small(8192, 16, "hybrid", split="interleaved", groups=4, layers=4, tile=PLAIN_TILE, band=6),
    ],
    ids=["stages", "groups"],
)
def test_a_sharded_input_does_not_hold_up_the_first_lap(native):
    """It does cost something: a launch that waits for a copy can't start beside the previous band."""
    sharded = replace(native, io="sharded")
    assert Trial(sharded).latency_us("des") < 1.25 * Trial(native).latency_us("des")


def test_chunks_that_start_a_lap_do_not_wait_for_one_another_to_come_round():
    case = small(512, 8, "microbatch", split="balanced", layers=8, chunk_rows=128, handoff="copy")
    case = replace(case, workload=replace(load_model("llama-3.1-70b", 512, scope="model"), blocks=8))
    one_chunk = replace(case, workload=replace(case.workload, tokens=128))
    assert whole_us(case) < 1.5 * whole_us(one_chunk)


def test_a_ring_of_dense_layers_and_experts_takes_skewed_routing():
    even = case_of("deepseek-v3", 4096, 8, "microbatch", split="interleaved", **CHUNKS)
    skewed = replace(even, workload=replace(even.workload, routing="skewed"))
    assert Trial(skewed).latency_us("analytic") != Trial(even).latency_us("analytic")


@pytest.mark.parametrize("engine", ["des", "analytic"])
def test_contiguous_layers_on_one_group_take_as_long_as_interleaved_ones(engine):
    workload = replace(load_model("llama-3.2-1b", 2048, scope="layer"), blocks=16)
    contiguous, interleaved = (
        predict(Case(workload, load_system("hgx-h200"), devices=1, settings=settings), engine=engine)
        for split in ("contiguous", "interleaved")
        for settings in [Settings("microbatch", split=split, chunk_rows=512)]
    )
    assert contiguous.latency_us == pytest.approx(interleaved.latency_us, rel=0.02)


def test_an_eager_host_that_issues_a_short_last_lap_sooner(nothing_is_cheap):
    settings = {"split": "interleaved", "where": {"timing": Timing(launch="eager")}}
    assert abs(error(Trial(small(2048, 6, "pipeline", layers=40, **settings, **BANDS)))) < 0.005


def stage_share(device, blocks=16):
    workload = replace(load_model("llama-3.2-3b", 512, scope="layer"), blocks=blocks)
    settings = Settings("pipeline", split="balanced", tile=(128, 128, 64), first_tile=PLAIN_TILE, band=1)
    return Trial(Case(workload, preset("hgx-h200"), devices=4, as_device=device, settings=settings))


def test_the_share_of_a_stage_that_ends_no_layer_is_simulated():
    shallow_us, deep_us = (stage_share(0, blocks).latency_us("des") for blocks in (8, 16))
    assert deep_us == pytest.approx(2 * shallow_us, rel=0.05)


def test_bands_that_start_together_share_weights_unless_they_drift_apart():
    case = stage_share(3).case
    near_us, far_us = (
        Trial(replace(case, system=case.system.varied({"gemm.drift": drift}))).latency_us("des")
        for drift in (0.01, 16.0)
    )
    assert near_us < 0.8 * far_us


def main(first, past, *systems):
    jumps, screens, jumped = [], [], 0
    for seed in range(int(first), int(past)):
        trial = drawn(seed, systems or SYSTEMS)
        case, expected_us = trial.case, true_us(trial)
        jumps.append(trial.latency_us("des") / expected_us - 1)
        screens.append(trial.latency_us("analytic") / expected_us - 1)
        jumped += trial.simulated_layers < case.workload.blocks
        layers = f"{trial.simulated_layers}/{case.workload.blocks} layers"
        print(seed, f"{jumps[-1]:+.2%} {screens[-1]:+.1%}", layers, command_line(case, "predict"), flush=True)
    print(f"The simulator jumped in {jumped} of {len(jumps)} cases.")
    for name, errors, target in (("simulator", jumps, 0.005), ("analytical model", screens, 0.1)):
        inside = sum(abs(each) <= target for each in errors)
        mean, worst = fmean(map(abs, errors)), max(errors, key=abs)
        print(f"The {name}: mean {mean:.2%}, worst {worst:+.2%}, {inside} within {target:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
