"""Checkpoints that transformers makes, through every strategy on a real GPU, against its own results."""

import functools
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ctaflow.runtime import detect_preset, measure, prepare_model
from ctaflow.runtime.execution import step_sizes
from ctaflow.runtime.launchers.stages.selfcheck import run_apart
from ctaflow.sim import Case, InputError, Settings, load_model, load_system
from ctaflow.sim.hardware.kernels import HALF_TILE, PLAIN_TILE
from ctaflow.sim.strategies import STRATEGIES

from ..decoders import small_decoder
from .checkpoint import DELAYS, FAMILIES, LENGTHS, Checkpoint, delay_launches, kernel_names
from .support import make_case
from .test_decoders import MIXTURES

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: Checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("family", "devices"), [("Llama", 1), ("Qwen3", 2), ("Llama", 4), ("Qwen3", 8)])
def test_logits_and_cache_are_as_close_as_bf16_in_transformers(checkpoint, family, strategy, devices):
    made = checkpoint(family)
    model = made.model(strategy, devices, DELAYS)
    assert made.worst_ratio(model) < 2
    assert made.worst_ratio_with_pasts(model) < 2
    model._calls.host.call(delay_launches)
    made.assert_replays_agree(model, 40)


def test_steps_on_fitted_tiles(checkpoint, monkeypatch):
    """So small a model gains too little from them, so it is given some."""

    def fitted_steps(workers, case, *_):
        own = Settings("pipeline", split="interleaved", kernel="tuned", band=9)
        return [
            step_sizes._of_rows(case, replace(own, tile=tile), size)
            for tile, sizes in (((104, 256, 64), [208, 416]), ((160, 128, 64), [160, 480, 1120]))
            for size in sizes
        ]

    monkeypatch.setattr(step_sizes, "_between_blocks", fitted_steps)
    made = checkpoint("Llama")
    model = made.model("pipeline", 1, DELAYS, band=None)
    assert made.worst_ratio(model) < 2 and made.worst_ratio_with_pasts(model) < 2
    made.assert_replays_agree(model, 40)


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
    model = made.model(strategy, 2)
    assert made.worst_ratio(model) < 2 and made.worst_ratio_with_pasts(model) < 2


@pytest.mark.parametrize("tile", [PLAIN_TILE, HALF_TILE], ids=str)
@pytest.mark.parametrize("split", ["contiguous", "layers", "balanced"])
def test_every_split_and_tile_of_a_pipeline(checkpoint, split, tile):
    made = checkpoint("Qwen3")
    assert made.worst_ratio(made.model("pipeline", 4, DELAYS, split=split, tile=tile, band=1)) < 2


@pytest.mark.parametrize("family", FAMILIES)
def test_attentions_projections_in_wide_tiles(checkpoint, family):
    made = checkpoint(family)
    model = made.model("pipeline", 8, split="interleaved", tile=PLAIN_TILE, band=5)
    assert not any(str(HALF_TILE) in name for name in kernel_names(model))
    assert made.worst_ratio(model) < 2


@pytest.mark.parametrize("strategy", ["pipeline", "hybrid"])
def test_a_plan_for_blackwell_calls_cudnn_band_by_band(checkpoint, strategy):
    made = checkpoint("Llama")
    model = made.model(strategy, 4, system="hgx-b200")
    assert not any("attention" in name for name in kernel_names(model))
    assert made.worst_ratio(model) < 2 and made.worst_ratio_with_pasts(model) < 2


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


def test_a_past_may_be_cut_short_or_laid_out_by_heads(checkpoint):
    made = checkpoint("Llama")
    model, ids = made.model("pipeline", 1), made.ids(389)
    whole = model(ids)
    for arrange in (lambda heads: heads[:, :300], lambda heads: heads[:, :300].contiguous()):
        past = whole._replace(keys=tuple(map(arrange, whole.keys)), values=tuple(map(arrange, whole.values)))
        assert made.error_ratio(model(ids[:, 300:], past=past), 389) < 2
    with pytest.raises(InputError, match="must be BF16 arrays of the shape"):
        model(ids, past=whole._replace(keys=tuple(each.float() for each in whole.keys)))
    listed = ids[0].tolist()
    assert model(listed[300:], past=model(listed[:300])).keys[0].shape == (4, 389, 64)


def test_a_model_whose_settings_change_with_the_length(checkpoint):
    made = checkpoint("Llama")
    case = Case(load_model(made.folder, 1100, scope="model"), load_system(detect_preset()), devices=4, sms=32)
    model = prepare_model(replace(case, settings=Settings("pipeline")), made.folder)
    assert len(model._calls.host.subject.executors) > 1
    assert made.worst_ratio(model) < 2 and made.worst_ratio_with_pasts(model) < 2


@pytest.mark.parametrize("batch", [{"cached": 700}, {"requests": 5}, {"cached": 333, "requests": 3}], ids=str)
@pytest.mark.parametrize("parts", [{}, {"window": 300, "chunked": True}, {"window": 200}], ids=str)
def test_pasts_and_batches_are_measured_and_checked(parts, batch):
    workload = replace(small_decoder(900, **parts), **batch)
    for strategy, settings in (("pipeline", {"band": 2}), ("microbatch", {"chunk_rows": 512}))[
        : 2 - ("chunked" in parts)
    ]:
        case = make_case(workload, strategy, 2, 64, system=detect_preset(), **settings)
        assert measure(case, samples=1, against_cublas=False).verified, strategy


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
