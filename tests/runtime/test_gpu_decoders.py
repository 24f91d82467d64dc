"""Checkpoints that transformers makes, through every strategy on a real GPU, against its own results."""

import functools
import random
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ctaflow.runtime import Model, detect_preset, measure, prepare_model
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.cuda.small_kernels import load_kernel
from ctaflow.runtime.execution import pipeline
from ctaflow.runtime.execution.loading import load
from ctaflow.runtime.execution.runs import StreamRun
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.launchers.stages.selfcheck import run_apart
from ctaflow.sim import load_model
from ctaflow.sim.hardware.kernels import HALF_TILE, PLAIN_TILE
from ctaflow.sim.strategies import STRATEGIES

from ..decoders import small_decoder
from .support import make_case
from .test_decoders import MIXTURES

pytestmark = pytest.mark.gpu

TOKENS, LENGTHS = 1100, (1100, 389, 1)
SHAPE = {
    "num_hidden_layers": 9,
    "vocab_size": 2000,
    "initializer_range": 0.03,
    "max_position_embeddings": 8192,
}
LLAMA_3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
FAMILIES = {
    "Llama": {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA_3_ROPE},
    },
    "Qwen3": {
        "hidden_size": 896,
        "intermediate_size": 2432,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "Qwen2": {
        "hidden_size": 896,
        "intermediate_size": 1000,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
    },
    "Mistral": {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "sliding_window": 200,
    },
    "Phi3": {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.75,
        "pad_token_id": 0,
        "eos_token_id": 1,
    },
}
SETTINGS = {"pipeline": {"band": 2}, "hybrid": {"band": 2}, "microbatch": {"chunk_rows": 256}}
DELAYS = ("CTAFLOW_DELAY_NS", 30_000)


class Checkpoint:
    """Random weights at a realistic scale, in shards, with norms and biases that differ from 1 and 0."""

    def __init__(self, family, folder):
        self.torch = torch = pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers")
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(**SHAPE, **FAMILIES[family])
        with torch.device("cuda"), torch.no_grad():
            made = getattr(transformers, f"{family}ForCausalLM")(config)
            for vector in (each for each in made.parameters() if each.ndim == 1):
                vector += 0.2 * torch.randn_like(vector)
        made.bfloat16().save_pretrained(folder, max_shard_size="30MB")
        self.folder = folder
        self._models = [
            type(made).from_pretrained(folder, dtype=dtype).cuda()
            for dtype in (torch.float32, torch.bfloat16)
        ]
        self._results = functools.cache(self._run)

    def ids(self, tokens):
        return self.torch.from_numpy(np.random.default_rng(tokens).integers(2000, size=(1, tokens))).cuda()

    def _run(self, tokens):
        from transformers import DynamicCache

        with self.torch.inference_mode():
            # A cache with no config keeps the keys that have left a window.
            outputs = [model(self.ids(tokens), past_key_values=DynamicCache()) for model in self._models]
        layers = [output.past_key_values.layers for output in outputs]
        return [
            (output.logits[0, -1], [each.keys[0] for each in own], [each.values[0] for each in own])
            for output, own in zip(outputs, layers, strict=True)
        ]

    def error_ratio(self, prefill, tokens):
        """Its distance from the FP32 result over the BF16 one's: in the logits or the cache, at worst."""

        def tensors(result):
            return [result[0], *result[1], *result[2]]

        triples = zip(tensors(prefill), *map(tensors, self._results(tokens)), strict=True)
        ratios = [
            ((ours - exact).norm() / (rounded - exact).norm()).item() for ours, exact, rounded in triples
        ]
        return np.max(ratios)

    def model(self, strategy, devices, *defines, system=None, **settings):
        workload, sms = (
            load_model(self.folder, TOKENS, scope="model"),
            128 // devices if devices > 1 else None,
        )
        settings = SETTINGS.get(strategy, {}) | settings
        case = make_case(workload, strategy, devices, sms, system=system or detect_preset(), **settings)
        return Model(*load(get_driver(), case, self.folder, StageOptions(defines=defines)))

    def worst_ratio(self, model, lengths=LENGTHS):
        ratios = []
        for tokens in lengths:
            model._executor.buffers.poison()
            ratios.append(self.error_ratio(model(self.ids(tokens)), tokens))
        return np.max(ratios)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: Checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize("devices", [1, 2, 4, 8])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_logits_and_cache_are_as_close_as_bf16_in_transformers(checkpoint, family, strategy, devices):
    made = checkpoint(family)
    assert made.worst_ratio(made.model(strategy, devices)) < 2


@pytest.mark.parametrize(("strategy", "settings"), MIXTURES)
def test_mixtures_with_tp(checkpoint, strategy, settings):
    made = checkpoint("Llama")
    assert made.worst_ratio(made.model(strategy, 4, **settings)) < 2


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("single", {}),
        ("tp", {}),
        ("tp", {"chunk_rows": 384}),
        ("tp_overlap", {"chunk_rows": 640}),
        ("microbatch", {"split": "interleaved", "handoff": "copy"}),
        ("microbatch", {"split": "contiguous", "handoff": "direct"}),
        ("microbatch", {"split": "balanced", "handoff": "copy"}),
        ("microbatch", {"split": "contiguous", "groups": 2}),
    ],
)
def test_baselines_on_our_kernels(checkpoint, strategy, settings):
    made = checkpoint("Qwen3")
    assert made.worst_ratio(made.model(strategy, 4, DELAYS, kernel="tuned", **settings)) < 2


@pytest.mark.parametrize("strategy", ["pipeline", "tp"])
@pytest.mark.parametrize("family", ["Qwen2", "Mistral", "Phi3"])
def test_biases_windows_and_merged_projections(checkpoint, family, strategy):
    made = checkpoint(family)
    assert made.worst_ratio(made.model(strategy, 2)) < 2


@pytest.mark.parametrize("tile", [PLAIN_TILE, HALF_TILE], ids=str)
@pytest.mark.parametrize("split", ["contiguous", "layers", "balanced"])
def test_every_split_and_tile_of_a_pipeline(checkpoint, split, tile):
    made = checkpoint("Qwen3")
    assert made.worst_ratio(made.model("pipeline", 4, DELAYS, split=split, tile=tile, band=1)) < 2


@pytest.mark.parametrize("family", FAMILIES)
def test_attentions_projections_in_wide_tiles(checkpoint, family):
    made = checkpoint(family)
    model = made.model("pipeline", 8, split="interleaved", tile=PLAIN_TILE, band=5)
    assert not any(str(HALF_TILE) in kernel.name for kernel in model._executor.stages.kernels.values())
    assert made.worst_ratio(model) < 2


@pytest.mark.parametrize("strategy", ["pipeline", "hybrid"])
def test_a_plan_for_blackwell_calls_cudnn_band_by_band(checkpoint, strategy):
    made = checkpoint("Llama")
    model = made.model(strategy, 4, system="hgx-b200")
    assert not any("attention" in kernel.name for kernel in model._executor.stages.kernels.values())
    assert made.worst_ratio(model) < 2


@pytest.fixture
def delayed_launches(monkeypatch):
    """Runs on streams, of which now and then one is held for up to 200 µs."""
    driver, draw, enqueue_step = get_driver(), random.Random(0), StreamRun.enqueue_step
    hold, closed = load_kernel(driver, 0, "harness.cu", "hold"), driver.upload(0, np.zeros(2, np.uint32))

    def delayed(run, position):
        if draw.random() < 0.02:
            arguments = np.uint64(closed.address), np.uint64(draw.randrange(200_000))
            driver.launch(run.steps[position].parts[0].stream, hold, 1, 1, arguments)()
        enqueue_step(run, position)

    monkeypatch.setattr(pipeline, "as_graphs", lambda plan, run: run)
    monkeypatch.setattr(StreamRun, "enqueue_step", delayed)


@pytest.mark.parametrize("devices", [1, 2, 4, 8])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_a_thousand_replays_of_each_strategy_with_random_delays(
    checkpoint, family, strategy, devices, delayed_launches
):
    """Two prompts take turns, so that a value left by the last run is as wrong as poison."""
    made = checkpoint(family)
    model, torch = made.model(strategy, devices, DELAYS), made.torch
    prompts = [made.ids(tokens).cpu() for tokens in LENGTHS[:2]]
    firsts = [model(ids) for ids in prompts]
    assert max(map(made.error_ratio, firsts, LENGTHS)) < 2
    for replay in range(125):
        if replay % 25 == 0:
            model._executor.buffers.poison()
        again, first = model(prompts[replay % 2]), firsts[replay % 2]
        assert torch.equal(again.logits, first.logits) and torch.equal(again.values[-1], first.values[-1]), (
            replay
        )


def test_the_check_fails_without_attentions_waits(checkpoint):
    made = checkpoint("Llama")
    assert made.worst_ratio(made.model("pipeline", 1, DELAYS), LENGTHS[:2]) < 2
    assert (
        not made.worst_ratio(
            made.model("pipeline", 1, DELAYS, ("CTAFLOW_NO_ATTENTION_WAITS", 1)), LENGTHS[:2]
        )
        < 2
    )


@pytest.mark.parametrize(
    "setting", [{"CUDA_LAUNCH_BLOCKING": "1"}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}], ids=str
)
def test_a_ring_ends_when_launches_are_serialised(setting):
    script = """
from ctaflow import runtime
from ctaflow.runtime.launchers.stages.selfcheck import PASSED
from ctaflow.sim import Case, Settings, load_model, load_system
from dataclasses import replace
workload = replace(load_model("llama-3.2-1b", 700, scope="layer"), blocks=6)
settings = Settings("pipeline", split="interleaved", band=1, tile=(128, 256, 64))
case = Case(workload, load_system(runtime.detect_preset()), devices=4, sms=32, settings=settings)
assert runtime.measure(case, samples=1, against_cublas=False).verified
print(PASSED)
"""
    assert run_apart(["-c", script], setting, 120) is None


def test_transformers_goes_on_from_the_cache(checkpoint):
    made = checkpoint("Qwen3")
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "prefill_then_generate.py")
    ids = example["generate"](str(made.folder), made.ids(300), 6)
    with made.torch.inference_mode():
        logits = made._models[0](ids[:, :-1]).logits[0, 299:]
    # Random weights leave near ties, which BF16 may break either way.
    assert ids.shape == (1, 306)
    assert (logits.max(1).values - logits.gather(1, ids[0, 300:, None])[:, 0]).max() < 0.1 * logits.std()


def test_a_list_of_ids_and_a_state_dict_give_cupy_arrays(checkpoint):
    made = checkpoint("Llama")
    case = make_case(load_model(made.folder, 200, scope="model"), "pipeline", 1, system=detect_preset())
    model = prepare_model(case, made._models[1].state_dict())
    ours, theirs = model(made.ids(77)[0].tolist()), model(made.ids(77))
    assert ours.keys[0].shape == (4, 77, 64)
    assert (ours.logits.view(np.int16).get() == theirs.logits.view(made.torch.int16).cpu().numpy()).all()
    assert made.error_ratio(theirs, 77) < 2


@pytest.mark.parametrize(
    "parts", [{"post_norms": True}, {"window": 300, "chunked": True}, {"head_dim": 80}], ids=str
)
def test_other_layers_are_checked_and_traced(parts):
    case = make_case(small_decoder(900, layers=3, **parts), "pipeline", 2, 64, system=detect_preset(), band=2)
    result = measure(case, trace=True, samples=1, against_cublas=False)
    assert result.verified and result.error > 0
    assert (result.trace.launches["end_us"] > result.trace.launches["start_us"]).all()


@pytest.mark.parametrize("strategy", ["pipeline", "tp_async"])
def test_a_share_of_eight_gpus_runs_on_one(strategy):
    case = make_case(small_decoder(900, layers=16, heads=8), strategy, 8, system=detect_preset())
    assert measure(replace(case, as_device=3), samples=1, against_cublas=False).latency_us > 0
