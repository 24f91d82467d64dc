"""A checkpoint's quantisation is either represented or refused, and never replaced by another in silence."""

import json
from dataclasses import replace

import pytest

from ctaflow.sim import Case, Settings, Workload, load_model, load_system, predict
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.cells import case_from_cells, cells_from_case
from ctaflow.sim.inputs.models.config import read_config

LLAMA, DEEPSEEK, QWEN, MAVERICK, QWEN3_5 = (
    dict(read_config(name).settings) | {"quantization_config": None}
    for name in ("llama-3.1-8b", "deepseek-v3", "qwen3-30b-a3b", "llama-4-maverick", "qwen3.5-35b-a3b")
)
FP8 = {"quant_method": "fp8"}
QUARK_FP4 = {"dtype": "fp4", "group_size": 32}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(bits, kind="float", strategy="channel", inputs=True, targets=("Linear",), **more):
    side = {"num_bits": bits, "type": kind, "strategy": strategy, **more}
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
    ("statement", "dtype", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, "w4a16", 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, "w8a16", 8 + 24 / 32),
        ({"quant_algo": "W4A16_AWQ", "group_size": 64, "has_zero_point": False}, "w4a16", 4.25),
        ({"quant_algo": "W4A16_NVFP4"}, "w4a16", 4.5),
        ({"quant_algo": "W4A8_NVFP4_FP8"}, "w4a8", 4.5),
        ({"quant_algo": "W4A8_AWQ", "has_zero_point": False}, "w4a8", 4.125),
        ({"quant_algo": "MXFP8"}, "fp8_block", 8.25),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "w4a16", 4.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "w8a16", 8),
        ({"bits": 3, "group_size": 64}, "w4a16", 3.25),
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, "w4a16", 4.25),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "nv_fp", "act_bits": 4}, "fp4", 4.5),
        ({"quant_method": "auto-round", "bits": 8, "data_type": "mx_fp", "act_bits": 8}, "fp8_block", 8.25),
        ({"quant_algo": "FP8_BLOCK_SCALES"}, "fp8_block", 8),
        (compressed(4, "int", inputs=False, group_size=32), "w4a16", 4.5),
        (compressed(4, inputs=False, group_size=16), "w4a16", 4.5),
        (compressed(4, group_size=32), "fp4", 4.25),
        (compressed(8, inputs=False), "w8a16", 8),
        (compressed(8, "int"), "fp8", 8),
        ({"global_quant_config": dict.fromkeys(("weight", "input_tensors"), QUARK_FP4)}, "fp4", 4.25),
    ],
)
def test_weights_take_the_bits_that_their_scheme_stores(decoder_of, stating, statement, dtype, bits):
    decoder, _ = decoder_of(stating(statement))
    graph = Workload(scope="layer", decoder=decoder, dtype=decoder.dtype).graph
    assert decoder.dtype == dtype
    assert 8 * graph.weight_bytes / graph.parameters == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize(
    ("statement", "dtype"),
    [
        (NVFP4 | {"kv_cache_quant_algo": "FP8"}, "fp4"),
        (NVFP4 | {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "bf16"),
        (compressed(8) | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "fp8"),
        (FP8 | {"kv_cache_scheme": "FP8"}, "fp8"),
        (FP8 | {"kv_cache_scheme": "static"}, "fp8"),
        (FP8 | {"export": {"kv_cache_group": ["*k_proj", "*v_proj"]}}, "fp8"),
        (
            {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}},
            "bf16",
        ),
    ],
)
def test_an_fp8_cache_is_read(decoder_of, stating, statement, dtype):
    decoder, _ = decoder_of(stating(statement))
    assert (decoder.dtype, decoder.kv_dtype) == (dtype, "fp8")


@pytest.mark.parametrize(
    ("statement", "cause", "setting"),
    [
        ({"quant_method": "aqlm"}, "aqlm", "dtype"),
        (compressed(4, "int"), "unknown", "dtype"),
        ({"quant_algo": "MIXED_PRECISION"}, "unknown", "dtype"),
        (compressed(8, targets=["no_such_module"]), "unknown", "dtype"),
        (NVFP4 | {"kv_cache_quant_algo": "NVFP4"}, "a KV cache of 4 bits", "kv_dtype"),
    ],
)
def test_any_other_is_refused_unless_the_caller_chooses_a_type(
    decoder_of, stating, statement, cause, setting
):
    with pytest.raises(InputError, match=f"config.json: .*{cause}.*--{setting.replace('_', '-')}$"):
        decoder_of(stating(statement))
    _, notes = decoder_of(stating(statement), chosen=[setting])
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
    decoder, _ = decoder_of(QWEN | {"quantization_config": statement})
    for layer in decoder.layers:
        assert layer.types.of("mlp.experts.down_proj").dtype == decoder.dtype != "bf16"
        assert (layer.types.of("self_attn.v_proj").dtype == "bf16") == only_experts


def excluding(*patterns):
    return NVFP4 | {"exclude_modules": patterns}


@pytest.mark.parametrize(
    ("model", "statement", "types"),
    [
        (LLAMA, excluding("down_proj"), {"0.mlp.down_proj": "bf16", "0.mlp.up_proj": "fp4"}),
        (LLAMA, excluding("model.layers.1"), {"1.mlp.up_proj": "bf16", "11.mlp.up_proj": "fp4"}),
        (
            MAVERICK,
            excluding("re:.*self_attn", "re:.*shared_expert", r"re:.*feed_forward\.(gate|up|down)_proj"),
            {"0.mlp.up_proj": "bf16", "1.mlp.shared_experts.up_proj": "bf16", "1.mlp.experts.up_proj": "fp4"},
        ),
        (
            QWEN3_5,
            {
                "quant_method": "gptq",
                "bits": 4,
                "dynamic": {"-:.*attn.*": {}, "+:.*shared_expert.*": {"bits": 8}},
            },
            {"0.linear_attn.in_proj_v": "bf16", "3.self_attn.q_gate_proj": "bf16"}
            | {"0.mlp.shared_experts.up_proj": "w8a16", "0.mlp.experts.up_proj": "w4a16"},
        ),
        (
            QWEN3_5,
            excluding("*.in_proj_ba", "model.language_model.layers.0.linear_attn.in_proj_qkv"),
            {
                "0.linear_attn.in_proj_k": "bf16",
                "1.linear_attn.in_proj_k": "fp4",
                "1.linear_attn.in_proj_a": "bf16",
            },
        ),
        (
            DEEPSEEK,
            {"quant_method": "w4afp8"},
            {"3.mlp.experts.up_proj": "w4a8", "3.mlp.shared_experts.up_proj": "fp8_block"},
        ),
        (
            QWEN,
            {
                "quant_method": "auto-round",
                "bits": 4,
                "extra_config": {"model.layers.2.self_attn.o_proj": {"bits": 16}},
            },
            {"2.self_attn.o_proj": "bf16", "3.self_attn.o_proj": "w4a16"},
        ),
    ],
)
def test_each_module_gets_its_own_type(decoder_of, model, statement, types):
    decoder, notes = decoder_of(model | {"quantization_config": statement})
    places = {name: name.split(".", 1) for name in types}
    assert {name: decoder.layers[int(n)].types.of(own).dtype for name, (n, own) in places.items()} == types
    assert "module by module" in " ".join(notes)


LLAMA_70B = dict(read_config("llama-3.1-70b").settings)
LOW_RANK = [
    f"model.layers.*.self_attn.{each}" for each in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
]
MIXED = {"model.layers.*.mlp": {"quant_algo": "NVFP4"}, "model.layers.*.self_attn": {"quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("model", "statement", "weights_gb"),
    [
        (DEEPSEEK, excluding("lm_head", *LOW_RANK), 386.4),
        (LLAMA_70B, {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, 48.0),
    ],
)
def test_the_size_of_a_mixed_checkpoint_is_the_same_on_any_gpu(write, model, statement, weights_gb):
    workload = load_model(
        write(json.dumps(model | {"quantization_config": statement}), "config.json"), scope="model"
    )
    for system in ("hgx-b200", "hgx-h200"):
        assert round(Case(workload, load_system(system)).workload.graph.weight_bytes / 1e9, 1) == weights_gb


def test_an_fp4_checkpoint_is_multiplied_in_bf16_only_where_the_gpu_needs_that():
    published = load_model("gpt-oss-120b", 2048, scope="model")
    case = Case(published, load_system("hgx-h100"), devices=1, settings=Settings("single"))
    assert case.workload.dtype == "w4a16" and "multiplied in BF16" in " ".join(case.workload.notes)
    assert case.workload.graph.weight_bytes == pytest.approx(65_248_815_744, rel=1e-4)
    assert case.workload.graph.weight_bytes == replace(published, dtype="w4a16").graph.weight_bytes
    assert predict(case, engine="analytic").fits
    assert replace(case, system=load_system("hgx-b200")).workload == published
    assert case_from_cells(cells_from_case(case)).workload == case.workload
    with pytest.raises(InputError, match="no tensor cores for fp4"):
        replace(case, workload=load_model("llama-3.1-8b", scope="model", dtype="fp4"))


def test_the_type_of_the_cache_can_be_chosen():
    for kv_dtype, size in (("bf16", 327680), ("fp8", 163840)):
        case = case_from_cells({"model": "llama-3.3-70b-fp8", "scope": "model", "kv_dtype": kv_dtype})
        assert case.workload.graph.cache_bytes_per_token == size
        assert case_from_cells(cells_from_case(case)) == case
    assert case_from_cells({"kv_dtype": "fp8"}) == case_from_cells({})


@pytest.mark.parametrize("pattern", ["re:(", "re:(.*)*x", "re:" + ".*" * 20 + "x"])
def test_a_pattern_that_is_invalid_or_might_never_end_is_refused(decoder_of, pattern):
    with pytest.raises(InputError, match="json: the quantisation's pattern"):
        decoder_of(LLAMA | {"quantization_config": FP8 | {"ignore": [pattern]}})


def test_a_chosen_type_stays_in_the_cells_of_a_case(write):
    path = write(json.dumps(LLAMA | {"quantization_config": {"quant_method": "aqlm"}}), "config.json")
    case = case_from_cells({"model": path, "scope": "model", "dtype": "bf16"})
    assert case.workload == load_model(path, scope="model", dtype="bf16")
    assert case_from_cells(cells_from_case(case)) == case


@pytest.mark.parametrize("beside", [False, True])
def test_modelopt_overrules_the_statement_that_a_checkpoint_came_with(decoder_of, write, beside):
    anew = excluding("*self_attn*")
    if beside:
        write(json.dumps({"quantization": anew}), "hf_quant_config.json")
    config = {"text_config": dict(read_config("kimi-k2.5").settings)}
    decoder, _ = decoder_of(config | ({} if beside else {"quantization_config": anew}))
    modules = ("mlp.experts.up_proj", "mlp.shared_experts.up_proj", "self_attn.o_proj")
    assert [decoder.layers[1].types.of(each).dtype for each in modules] == ["fp4", "fp4", "bf16"]


@pytest.mark.parametrize(
    "pattern",
    [
        "language_model.layers.1.self_attn*",
        "thinker.model.layers.1.self_attn.o_proj",
        "layers.*.self_attn.o_proj",
        r"re:.*layers\.([0-9])+\.self_attn",
    ],
)
def test_an_exclusion_holds_however_it_spells_the_path_to_the_layers(decoder_of, pattern):
    types = decoder_of(LLAMA | {"quantization_config": excluding(pattern)})[0].layers[1].types
    assert (types.of("self_attn.o_proj").dtype, types.of("mlp.up_proj").dtype) == ("bf16", "fp4")


@pytest.mark.parametrize(
    ("statement", "noted"),
    [
        ({"quant_method": "gptq", "lm_head": True}, True),
        ({"quant_method": "gptq", "lm_head": False}, False),
        ({"quantized_layers": MIXED | {"lm_head": {"quant_algo": "FP8"}}}, True),
        (compressed(8, targets=["Linear", "re:.*lm_head"]), True),
        (excluding("lm_head"), False),
    ],
)
def test_quantised_logits_get_a_note(decoder_of, statement, noted):
    _, notes = decoder_of(LLAMA | {"quantization_config": statement})
    assert any("lm_head" in note for note in notes) == noted


def test_models_that_share_a_folder_each_take_the_file_with_their_own_name(write):
    write(json.dumps({"quantization": NVFP4}), "narrow_hf_quant_config.json")
    paths = (write(json.dumps(LLAMA), f"{prefix}config.json") for prefix in ("narrow_", "wide_", ""))
    assert [load_model(path, scope="model").dtype for path in paths] == ["fp4", "bf16", "bf16"]


def test_kimi_k2_5_is_read_from_a_config_with_no_nest(decoder_of):
    config = dict(read_config("kimi-k2.5").settings)
    assert decoder_of(config | {"model_type": "kimi_k25"})[0].layers == decoder_of(config)[0].layers
