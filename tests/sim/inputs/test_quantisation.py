"""A checkpoint's quantisation is either represented or refused, and never replaced by another in silence."""

import json

import pytest

from ctaflow.sim import load_model
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.cells import case_from_cells, cells_from_case
from ctaflow.sim.inputs.models.config import read_config

LLAMA, DEEPSEEK, QWEN, MAVERICK = (
    dict(read_config(name).settings) | {"quantization_config": None}
    for name in ("llama-3.1-8b", "deepseek-v3", "qwen3-30b-a3b", "llama-4-maverick")
)
FP8 = {"quant_method": "fp8"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(bits, kind="float", strategy="channel", inputs=True, targets=("Linear",)):
    side = {"num_bits": bits, "type": kind, "strategy": strategy}
    group = {"weights": side, "input_activations": side if inputs else None, "targets": targets}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.fixture(params=["inside", "outside the nest", "beside"])
def stating(request, write):
    """Returns Llama's config with a statement of quantisation in each place where one may stand."""

    def stating(statement):
        if request.param == "beside":
            write(json.dumps({"quantization": statement}), "hf_quant_config.json")
            return LLAMA
        return (LLAMA if request.param == "inside" else {"text_config": LLAMA}) | {
            "quantization_config": statement
        }

    return stating


@pytest.mark.parametrize(
    ("statement", "dtype"),
    [
        (FP8 | {"activation_scheme": "static", "weight_block_size": None}, "fp8"),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        ({"qformat_weight": "fp8_e4m3"}, "fp8"),
        (FP8 | {"weight_block_size": [128, 128]}, "fp8_block"),
        (NVFP4 | {"kv_cache_quant_algo": None}, "fp4"),
        (compressed(8) | {"kv_cache_scheme": None}, "fp8"),
        (compressed(8, strategy="block"), "fp8_block"),
        (compressed(4), "fp4"),
    ],
)
def test_a_type_of_ours_is_read(decoder_of, stating, statement, dtype):
    decoder, notes = decoder_of(stating(statement))
    assert decoder.dtype == dtype
    assert f"is read as {dtype}." in " ".join(notes)


@pytest.mark.parametrize(
    ("statement", "cause", "nearest"),
    [
        ({"quant_method": "awq", "bits": 4}, "widened", "bf16"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_NVFP4_FP8"}, "widened", "bf16"),
        ({"quant_method": "w4afp8"}, "widened", "bf16"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "widened", "bf16"),
        (compressed(4, "int", inputs=False), "widened", "bf16"),
        (compressed(8, "int"), "integer operands", "bf16"),
        ({"bits": 4, "group_size": 64}, "other than FP8 or FP4", "bf16"),
        ({"quant_algo": "MIXED_PRECISION"}, "different types", "bf16"),
        (NVFP4 | {"kv_cache_quant_algo": "FP8"}, "has a quantised KV cache", "fp4"),
        (NVFP4 | {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "has a quantised KV cache", "bf16"),
        (compressed(8) | {"kv_cache_scheme": {"num_bits": 8}}, "has a quantised KV cache", "fp8"),
        (FP8 | {"ignored_layers": ["self_attn"]}, "fp8 in only some", "fp8"),
    ],
)
def test_any_other_is_refused_unless_the_caller_chooses_a_type(
    decoder_of, stating, statement, cause, nearest
):
    with pytest.raises(InputError, match=f"config.json: .*{cause}.*--dtype {nearest}$"):
        decoder_of(stating(statement))
    decoder, notes = decoder_of(stating(statement), or_nearest=True)
    assert decoder.dtype == nearest
    assert any(cause in note and "left out of its time and its size" in note for note in notes)


@pytest.mark.parametrize("changes", [{"kv_cache_dtype": "auto"}, {"quantization": "none"}, {"quant_bits": 0}])
def test_quantisation_that_is_switched_off_changes_nothing(decoder_of, changes):
    assert decoder_of(LLAMA | changes) == decoder_of(LLAMA)


@pytest.mark.parametrize(
    ("statement", "only_experts"),
    [
        (FP8 | {"ignore": ["lm_head", "model.layers.0.mlp.gate", "model.layers.*.self_attn.q_norm"]}, False),
        (
            FP8 | {"ignore": ["gate", "re:visual.*self_attn", "visual.layers.0.self_attn", "re:.*gate$"]},
            False,
        ),
        (FP8 | {"ignore": ["re:.*self_attn.*"]}, True),
        (FP8 | {"ignore": ["model.layers.*.self_attn"]}, True),
        (FP8 | {"ignore": [f"language_model.model.layers.{n}.self_attn*" for n in range(48)]}, True),
        (FP8 | {"ignore": ["qkv_proj", "o_proj"]}, True),
        (compressed(4, targets=[r"re:.*block_sparse_moe\.experts\.\d+\.w[123]"]), True),
        ({"quant_method": "mxfp4"}, True),
    ],
)
def test_a_model_may_quantise_its_experts_alone(decoder_of, statement, only_experts):
    decoder, notes = decoder_of(QWEN | {"quantization_config": statement})
    assert decoder.only_experts_quantised == only_experts
    assert "another type" not in " ".join(notes)


@pytest.mark.parametrize(
    ("model", "excluded"),
    [
        (DEEPSEEK, ["*.q_a_proj", "*.q_b_proj", "*.kv_a_proj_with_mqa", "*.kv_b_proj"]),
        (MAVERICK, ["re:.*self_attn", "re:.*shared_expert", r"re:.*feed_forward\.(gate|up|down)_proj"]),
        (LLAMA, ["down_proj"]),
        (LLAMA, ["model.layers.0", "model.layers.31"]),
    ],
)
def test_other_choices_of_modules_are_refused(decoder_of, model, excluded):
    with pytest.raises(InputError, match="fp4 in only some of its linear layers"):
        decoder_of(model | {"quantization_config": NVFP4 | {"exclude_modules": excluded}})


def test_a_few_modules_of_another_type_get_a_note_with_their_share(decoder_of):
    _, notes = decoder_of(LLAMA | {"quantization_config": FP8 | {"ignore": ["model.layers.1"]}})
    assert any(note.startswith(f"{1 / 32:.1%} of its linear layers") for note in notes)


@pytest.mark.parametrize("pattern", ["re:(", "re:(.*)*x", "re:" + ".*" * 20 + "x"])
def test_a_pattern_that_is_invalid_or_might_never_end_is_refused(decoder_of, pattern):
    with pytest.raises(InputError, match="json: the quantisation's pattern"):
        decoder_of(LLAMA | {"quantization_config": FP8 | {"ignore": [pattern]}})


def test_a_chosen_type_stays_in_the_cells_of_a_case(write):
    path = write(json.dumps(LLAMA | {"quantization_config": {"quant_method": "awq"}}), "config.json")
    case = case_from_cells({"model": path, "scope": "model", "dtype": "bf16"})
    assert case.workload == load_model(path, scope="model", dtype="bf16")
    assert case_from_cells(cells_from_case(case)) == case
