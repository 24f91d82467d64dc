"""Reading one MLP block from checkpoints that the tests write."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from ctaflow.runtime import load_weights
from ctaflow.runtime.weights.checkpoints.layouts import LAYOUTS
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.models import load_model
from ctaflow.sim.inputs.models.families import FAMILIES

OUTER, INNER = 16, 40
SIZES = {"hidden_size": OUTER, "intermediate_size": INNER}
_NORMAL = np.random.default_rng(0).standard_normal
GATE, UP = _NORMAL((2, INNER, OUTER)).astype(ml_dtypes.bfloat16)
DOWN = _NORMAL((OUTER, INNER)).astype(ml_dtypes.bfloat16)
SCALE, SHIFT, DOWN_BIAS = _NORMAL((3, OUTER)).astype(np.float32)
UP_BIAS = _NORMAL(INNER).astype(np.float16)

NORM = {"post_attention_layernorm.weight": SCALE}
LLAMA = {"mlp.gate_proj.weight": GATE, "mlp.up_proj.weight": UP, "mlp.down_proj.weight": DOWN, **NORM}


def plain(up, down, norm):
    arrays = {up: (UP, UP_BIAS), down: (DOWN, DOWN_BIAS), norm: (SCALE, SHIFT)}
    return {
        f"{name}.{part}": pair[i]
        for name, pair in arrays.items()
        for i, part in enumerate(("weight", "bias"))
    }


def write(folder, config, tensors, prefix="model.layers.3."):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {prefix + name: np.ascontiguousarray(t) for name, t in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def load(folder, layer=3, **options):
    return load_weights(folder, layer, load_model(folder), **options)


def assert_gated(weights):
    first, second = weights.layers
    assert (first.gate == GATE).all() and (first.weight == UP).all() and (second.weight == DOWN).all()


def test_every_layout_is_of_a_family_whose_config_is_read():
    assert LAYOUTS.keys() <= FAMILIES.keys()


@pytest.mark.parametrize(
    ("family", "tensors"),
    [
        ("llama", LLAMA),
        (
            "phi3",
            {"mlp.gate_up_proj.weight": np.concatenate([GATE, UP]), "mlp.down_proj.weight": DOWN, **NORM},
        ),
    ],
)
def test_gated_families(tmp_path, family, tensors):
    weights = load(write(tmp_path, {"model_type": family, "rms_norm_eps": 0.25, **SIZES}, tensors))
    assert_gated(weights)
    assert (weights.norms[0].scale == SCALE).all() and weights.norms[0].epsilon == 0.25


@pytest.mark.parametrize(
    ("family", "prefix", "tensors"),
    [
        ("gpt2", "h.3.", {name: t.T for name, t in plain("mlp.c_fc", "mlp.c_proj", "ln_2").items()}),
        ("gpt_bigcode", "transformer.h.3.", plain("mlp.c_fc", "mlp.c_proj", "ln_2")),
        (
            "gpt_neox",
            "gpt_neox.layers.3.",
            plain("mlp.dense_h_to_4h", "mlp.dense_4h_to_h", "post_attention_layernorm"),
        ),
        ("opt", "model.decoder.layers.3.", plain("fc1", "fc2", "final_layer_norm")),
    ],
)
def test_plain_families(tmp_path, family, prefix, tensors):
    weights = load(write(tmp_path, {"model_type": family, **SIZES}, tensors, prefix))
    (first, second), (norm,) = weights.layers, weights.norms
    got = (first.weight, first.bias, second.weight, second.bias, norm.scale, norm.shift)
    assert all((a == b).all() for a, b in zip(got, (UP, UP_BIAS, DOWN, DOWN_BIAS, SCALE, SHIFT), strict=True))


def test_gemma_stores_its_scale_less_one(tmp_path):
    weights = load(write(tmp_path, {"model_type": "gemma", **SIZES}, LLAMA))
    assert (weights.norms[0].scale == SCALE + 1).all()


def test_a_nested_language_model_is_told_from_its_vision_tower(tmp_path):
    tensors = {f"language_model.model.layers.3.{name}": t for name, t in LLAMA.items()}
    tensors |= {f"vision_tower.encoder.layers.3.{name}": 0 * t for name, t in LLAMA.items()}
    config = {"model_type": "llava", "text_config": {"model_type": "llama", **SIZES}}
    assert_gated(load(write(tmp_path, config, tensors, "")))


def numbered(*names):
    matrices = zip(names, (GATE, UP, DOWN), strict=True)
    return {f"{name.format(e)}.weight": t if e else 0 * t for name, t in matrices for e in (0, 1)}


@pytest.mark.parametrize(
    "experts",
    [
        numbered(*(f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))),
        numbered(*(f"block_sparse_moe.experts.{{}}.w{part}" for part in (1, 3, 2))),
        {
            "mlp.experts.gate_up_proj": np.stack([np.concatenate([UP, UP]), np.concatenate([GATE, UP])]),
            "mlp.experts.down_proj": np.stack([-DOWN, DOWN]),
        },
    ],
)
def test_one_expert(tmp_path, experts):
    write(tmp_path, {"model_type": "mixtral", "num_local_experts": 2, **SIZES}, experts | NORM)
    assert_gated(load(tmp_path, expert=1))
    with pytest.raises(InputError, match=r"experts?[. ]2"):
        load(tmp_path, expert=2)


def test_only_the_shards_of_the_layer_are_needed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES}))
    index = {f"model.layers.4.{name}": "absent.safetensors" for name in LLAMA}
    for shard, (name, tensor) in enumerate(LLAMA.items()):
        index[f"model.layers.3.{name}"] = f"{shard}.safetensors"
        save_file({f"model.layers.3.{name}": tensor}, tmp_path / f"{shard}.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert_gated(load(tmp_path))
    with pytest.raises(InputError, match=r"absent\.safetensors, which is missing"):
        load(tmp_path, 4)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gpt_oss"}, {}, "can't be read"),
        ({"model_type": "gemma2"}, {}, "second norm.*bare MLP"),
        ({"model_type": "granite", "residual_multiplier": 0.22}, {}, "scales the MLP's output"),
        ({"hidden_act": "relu2"}, {}, "activation is 'relu2'"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantised"),
        ({}, {"mlp.up_proj.weight": UP.astype(np.int8)}, "holds I8; dequantise"),
        ({}, {"mlp.up_proj.weight_scale": SCALE}, "quantised or adapted"),
        ({}, {"mlp.up_proj.bias": UP_BIAS}, "up_proj.bias, which the run would ignore"),
        ({"intermediate_size": 48}, {}, r"shape \(16, 40\).* needs \(16, 48\)"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, config, tensors, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, {"model_type": "llama", **SIZES, **config}, LLAMA | tensors))


def test_the_bare_mlp_of_another_kind_of_block_loads(tmp_path):
    write(tmp_path, {"model_type": "gemma2", **SIZES}, LLAMA)
    assert_gated(load_weights(tmp_path, 3, replace(load_model(tmp_path), norm="none", residual=False)))


def test_missing_and_damaged_files_are_named(tmp_path):
    file = write(tmp_path, {"model_type": "llama", **SIZES}, LLAMA) / "model.safetensors"
    with pytest.raises(InputError, match="no layer 7: it holds 3 to 3"):
        load(tmp_path, 7)
    with pytest.raises(InputError, match="has no experts"):
        load(tmp_path, expert=0)
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(InputError, match="not a whole safetensors file"):
        load(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled checkpoints"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("[1]")
    with pytest.raises(InputError, match="no weight_map"):
        load(tmp_path)
