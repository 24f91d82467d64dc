"""A prepared model against the stand-in: its checkpoint, its prompt and what it returns."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from ctaflow.runtime import prepare, prepare_model
from ctaflow.sim import Workload
from ctaflow.sim.errors import InputError

from ..decoders import small_decoder
from ..interpreter import random_weights, reference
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
    return lambda weights, strategy="tp": model_on_stand_in(make_case(WORKLOAD, strategy, 3), weights)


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
