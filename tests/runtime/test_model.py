"""A prepared model against the stand-in: its checkpoint, its prompt and what it returns."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from ctaflow.runtime import prepare, prepare_model
from ctaflow.runtime.execution.loading import planned
from ctaflow.runtime.execution.step_sizes import for_any_step
from ctaflow.sim import Case, Settings, Workload, load_model, load_system
from ctaflow.sim.errors import InputError
from ctaflow.sim.planner import resolve

from ..decoders import small_decoder
from ..interpreter import random_weights, reference
from .stand_in import StandIn
from .support import BF16, error, make_case

WORKLOAD = small_decoder(50, hidden=72, width=40, head_dim=16, qkv_bias=True)


def state_dict():
    return {name: random_weights(weight).astype(BF16) for name, weight in WORKLOAD.graph.weights.items()}


def merged(state):
    """As Phi stores it."""
    for name in [name for name in state if "q_proj" in name or "gate_proj" in name]:
        own, others = ("q_proj", ("k_proj", "v_proj")) if "q_proj" in name else ("gate_proj", ("up_proj",))
        parts = [state.pop(name.replace(own, part)) for part in (own, *others)]
        state[name.replace("q_proj", "qkv_proj").replace("gate_proj", "gate_up_proj")] = np.concatenate(parts)
    return state


def sharded(state, folder):
    homes = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(state)}
    for file in set(homes.values()):
        save_file({name: state[name] for name in state if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.fixture
def prepared(model_on_stand_in):
    return lambda weights, strategy="tp": model_on_stand_in(make_case(WORKLOAD, strategy, 3, 32), weights)


@pytest.mark.parametrize("strategy", ["tp", "tp_async", "context", "microbatch"])
@pytest.mark.parametrize(
    "layout", [dict, merged, lambda state: {f"language_model.{k}": v for k, v in state.items()}]
)
def test_a_sharded_checkpoint_gives_the_logits_and_the_cache_at_any_length(
    prepared, layout, strategy, tmp_path
):
    model, state = prepared(sharded(layout(state_dict()), tmp_path), strategy), state_dict()
    for tokens in (50, 17, 1):
        ids = np.random.default_rng(tokens).integers(96, size=(tokens, 1))
        wanted = reference(
            WORKLOAD.graph, ids, lambda weight: state[weight.name][weight.slices].astype(float)
        )
        logits, keys, values = model(ids.T.tolist())
        assert error(logits, wanted["logits"][0]) < 3e-2
        for got, name in ((keys, "k_proj"), (values, "v_proj")):
            whole = wanted[f"model.layers.1.self_attn.{name} cache"]
            assert error(got[1], whole.reshape(tokens, 2, 16).swapaxes(0, 1)) < 3e-2


LONGER = replace(WORKLOAD, tokens=300, requests=2)
LAYOUTS = [
    ("single", {}),
    ("tp", {}),
    ("tp_overlap", {"chunk_rows": 128}),
    ("tp_async", {}),
    ("context", {}),
    ("dp_attention", {}),
    ("microbatch", {"split": "contiguous", "chunk_rows": 128, "handoff": "copy"}),
]


def prompt(tokens):
    return np.random.default_rng(tokens).integers(96, size=tokens)


def assert_is_prefill_of(prefill, ids):
    state = state_dict()
    wanted = reference(WORKLOAD.graph, ids[:, None], lambda w: state[w.name][w.slices].astype(float))
    assert error(prefill.logits, wanted["logits"][0]) < 3e-2
    for got, name in ((prefill.keys, "k_proj"), (prefill.values, "v_proj")):
        whole = wanted[f"model.layers.1.self_attn.{name} cache"]
        assert error(got[1], whole.reshape(len(ids), 2, 16).swapaxes(0, 1)) < 3e-2


@pytest.mark.parametrize("sms", [None, 32], ids=["ranks", "partitions"])
@pytest.mark.parametrize(("strategy", "settings"), LAYOUTS)
def test_pasts_and_batches_give_what_cold_prompts_give(model_on_stand_in, strategy, settings, sms):
    model = model_on_stand_in(make_case(LONGER, strategy, 2, sms, **settings), state_dict())
    prompts, cuts = [prompt(tokens) for tokens in (300, 7, 150)], (131, 0, 149)
    first, last = model.batch([prompts[0][:131], prompts[2][:149]])
    assert_is_prefill_of(model(prompts[0][131:], past=first), prompts[0])
    results = model.batch(
        [ids[cut:] for ids, cut in zip(prompts, cuts, strict=True)], pasts=[first, None, last]
    )
    for result, ids in zip(
        [*results, first, last], [*prompts, prompts[0][:131], prompts[2][:149]], strict=True
    ):
        assert_is_prefill_of(result, ids)


def test_a_batch_that_is_too_large_takes_several_steps(prepared):
    prompts = [prompt(tokens) for tokens in (50, 49, 48, 3)]
    for result, ids in zip(prepared(state_dict()).batch(prompts), prompts, strict=True):
        assert_is_prefill_of(result, ids)


def test_a_new_length_prepares_nothing(model_on_stand_in):
    model = model_on_stand_in(make_case(LONGER, "microbatch", 2, 32, chunk_rows=128))
    driver = model._driver
    built = len(driver.library("cudnn").built)
    driver.launches.clear()
    model(prompt(77)), model.batch([prompt(200), prompt(33)])
    assert [name for name, *_ in driver.launches] == ["copy_pieces"] * 2
    assert len(driver.library("cudnn").built) == built


def test_each_size_of_step_gets_settings_of_its_own():
    case = Case(
        replace(load_model("llama-3.1-8b", 1536, scope="model"), blocks=4),
        load_system("hgx-h200"),
        devices=2,
        sms=32,
    )
    given = Settings("pipeline", split="interleaved")
    loading = planned(StandIn(), resolve(replace(case, settings=given), "analytic"))
    job = for_any_step(loading, given, rows=1536, past_rows=0).job
    chunks = {
        size: plan.phases[1].chunk_rows
        for plan, own in zip(job.plans, job.limits.sizes, strict=True)
        for size in own
    }
    assert sorted(chunks) == list(range(128, 1537, 64))
    assert chunks[256] == 128 < chunks[1536]
    (smallest,) = (plan for plan, own in zip(job.plans, job.limits.sizes, strict=True) if 128 in own)
    assert all(op.splitter for op in smallest.tiled.values())


@pytest.mark.parametrize(("strategy", "settings"), [("tp_tiles", {}), ("pipeline", {"split": "contiguous"})])
def test_each_doubling_of_one_launch_gets_a_plan_as_in_a_pool(model_on_stand_in, strategy, settings):
    case = make_case(replace(LONGER, tokens=600), strategy, 2, 32, band=5, tile=(128, 256, 64), **settings)
    job = for_any_step(planned(StandIn(), case), case.settings, rows=600, past_rows=0).job
    assert [sizes[-1] for sizes in job.limits.sizes] == [640, 512, 256, 128]
    assert all(sizes[-1] < 2 * sizes[0] for sizes in job.limits.sizes)
    assert len({frozenset(w for op in plan.tiled.values() for w in op.weights) for plan in job.plans}) == 1
    model = model_on_stand_in(case, state_dict())
    for tokens in (600, 100, 300, 200):  # Only the GPU tests can check the values of our kernels.
        assert model(prompt(tokens)).keys[1].shape[1] == tokens


def test_short_steps_between_whole_blocks_get_fitted_tiles():
    workload = replace(load_model("llama-3.1-8b", 384, scope="model"), blocks=8)
    case = Case(workload, load_system("hgx-h200"), devices=1, settings=Settings("pipeline"))
    job = for_any_step(planned(StandIn(), case), case.settings, rows=384, past_rows=0).job
    heights = {
        size: {op.tile_shape[0] for op in plan.tiled.values()}
        for plan, own in zip(job.plans, job.limits.sizes, strict=True)
        for size in own
    }
    assert heights[128] == heights[256] == heights[384] == {128}
    fitted = {size: own - {128} for size, own in heights.items() if own != {128}}
    assert any(256 < size < 320 for size in fitted)
    assert all(size % height == 0 for size, own in fitted.items() for height in own)


def test_a_given_fitted_tile_runs_the_sizes_that_it_fills():
    workload, tile = replace(load_model("llama-3.1-8b", 512, scope="model"), blocks=8), (104, 256, 64)
    given = Settings("pipeline", tile=tile, first_tile=tile)
    job = for_any_step(
        planned(StandIn(), Case(workload, load_system("hgx-h200"), devices=1, settings=given)), given, 512, 0
    ).job
    heights = {
        size: min(op.tile_shape[0] for op in plan.tiled.values())
        for plan, own in zip(job.plans, job.limits.sizes, strict=True)
        for size in own
    }
    assert (heights[128], heights[416], heights[512]) == (128, 104, 128)


def test_given_settings_have_half_blocks_only_in_steps_of_one_launch():
    case = make_case(
        replace(LONGER, tokens=900), "pipeline", 2, 32, band=3, tile=(128, 256, 64), split="interleaved"
    )
    loading = planned(StandIn(), case)
    sizes = for_any_step(loading, loading.case.settings, rows=900, past_rows=0).job.limits.sizes
    assert sizes == [[512, 640, 768, 896, 1024], [128, 192, 256, 320, 384]]


def test_a_bad_past_or_batch_is_refused(prepared):
    model = prepared(None)
    past = model([1] * 30)
    for call, message in (
        (lambda: model([1] * 21, past=past), "51 tokens, 30 of them in the past, are more than the 50"),
        (lambda: model([1], past=[1, 2]), "must be a Prefill"),
        (lambda: model([1], past=past._replace(keys=past.keys[:1])), "has 1 layers"),
        (lambda: model.batch([[1], [2]], pasts=[past]), "each of the 2 prompts"),
        (lambda: model([1], past={"logits": 0}), "must be a Prefill"),
        (lambda: model.batch([[1]], pasts=iter([past])), "must be a list"),
        (lambda: model.batch("Hello"), "tokenizer"),
        (lambda: model.batch([1, 2]), "list of prompts"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert model.batch([]) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model.layers.1.mlp.up_proj.weight_scale": np.ones(1)},
            "up_proj.weight_scale, which the run would ignore",
        ),
        ({"model.norm.weight": None}, "lacks 1 of the model's tensors, such as model.norm.weight"),
        ({"lm_head.weight": np.ones((72, 96))}, "lm_head.weight .* transpose it"),
        ({"lm_head.weight": np.ones((96, 72), np.int8)}, "dequantise"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused_by_name(prepared, change, message, tmp_path):
    state = {name: array for name, array in (state_dict() | change).items() if array is not None}
    for weights in (state, sharded(state, tmp_path)):
        with pytest.raises(InputError, match=message):
            prepared(weights)


def test_a_missing_shard_is_named(prepared, tmp_path):
    (sharded(state_dict(), tmp_path) / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-1\.safetensors, which is missing"):
        prepared(tmp_path)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("Hello", "tokenizer"),
        ([], "shape"),
        ([[1, 2], [3, 4]], "one prompt"),
        ([[1, 2], [3]], "one prompt"),
        ([1.0], "integers"),
        ([1, 96], "id 96 .* 0 to 95"),
        ([-1], "id -1"),
        ([1] * 51, "51 tokens are more than the 50"),
    ],
)
def test_a_bad_prompt_is_refused(prepared, ids, message):
    with pytest.raises(InputError, match=message):
        prepared(None)(ids)


def test_each_scope_is_pointed_to_its_own_function():
    with pytest.raises(InputError, match="use prepare_model"):
        prepare(make_case(WORKLOAD, "tp"))
    with pytest.raises(InputError, match="use prepare"):
        prepare_model(make_case(Workload(), "tp"))
