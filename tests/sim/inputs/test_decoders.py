import json
import sys
from dataclasses import replace

import pytest

from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.graph.decoder_spec import DenseMlp, ExpertMlp, LatentHeads
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.models import load_model, read_decoder
from ctaflow.sim.inputs.models.config import SHIPPED_MODELS, read_config

from .counting import parameters

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
LLAMA = {"model_type": "llama", **SIZES}
EXPERTS = {"model_type": "qwen3_moe", **SIZES}
GEMMA_4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
BILLIONS = {
    "deepseek-v3": 671.03,
    "deepseek-v3.2": 671.88,
    "gemma-3-27b": 27.01,
    "gemma-4-31b": 30.70,
    **dict.fromkeys(("glm-5", "glm-5-fp8"), 743.91),
    "kimi-k2.5": 1026.41,
    "llama-3.3-70b-fp8": 70.55,
    "minimax-m2.5": 228.69,
    "qwen3-next-80b-a3b": 79.67,
    "qwen3.5-27b": 26.90,
    "qwen3.5-35b-a3b": 34.66,
    **dict.fromkeys(("qwen3.5-397b-a17b", "qwen3.5-397b-a17b-fp8"), 396.35),
    "glm-4.5": 352.80,
    "gpt-oss-120b": 116.83,
    "gpt-oss-20b": 20.91,
    "kimi-k2": 1026.41,
    "llama-2-70b": 68.98,
    "llama-2-7b": 6.74,
    "llama-3.1-405b": 405.85,
    "llama-3.1-70b": 70.55,
    "llama-3.1-8b": 8.03,
    "llama-3.2-1b": 1.24,
    "llama-3.2-3b": 3.21,
    "llama-3.3-70b": 70.55,
    "llama-4-maverick": 400.71,
    "mistral-7b": 7.25,
    "mixtral-8x7b": 46.70,
    "phi-4": 14.66,
    "qwen2.5-72b": 72.71,
    "qwen2.5-7b": 7.62,
    "qwen3-235b-a22b": 235.09,
    "qwen3-235b-a22b-fp8": 235.09,
    "qwen3-30b-a3b": 30.53,
    "qwen3-32b": 32.76,
    "qwen3-32b-fp8": 32.76,
    "qwen3-8b": 8.19,
}
"""The parameters of each language model, less any layers that draft further tokens."""


def shipped(name):
    return read_decoder(name)[0]


def windowed(decoder):
    return [index for index, layer in enumerate(decoder.layers) if layer.attention.window]


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_a_shipped_model_is_whole_and_needs_no_hub(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    decoder, notes = read_decoder(name.upper())
    assert round(parameters(decoder) / 1e9, 2) == BILLIONS[name]
    assert "defaults" not in " ".join(notes)
    assert load_model(name).dims == (decoder.hidden, decoder.layers[-1].mlp.width, decoder.hidden)


def test_a_path_wins_over_a_shipped_name(write, tmp_path, monkeypatch):
    write(json.dumps(LLAMA), "phi-4/config.json")
    table = write("model\nphi-4\nqwen3-8b\n", "cases.csv")
    assert [row.case.workload.dims[0] for row in read_cases(table).rows] == [512, 4096]
    monkeypatch.chdir(tmp_path)
    assert shipped("phi-4").hidden == 512


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("DeepSeek-R1", "deepseek-v3"),
        ("Llama-3.3-70B-Instruct-FP8", "llama-3.3-70b-fp8"),
        ("qwen3.5-397b-fp8", "qwen3.5-397b-a17b-fp8"),
        ("gemma_4_31B_it", "gemma-4-31b"),
        ("Kimi-K2-Thinking", "kimi-k2.5"),
    ],
)
def test_a_name_as_people_type_it_finds_the_shipped_config(typed, name):
    assert read_config(typed).path.stem == name


@pytest.mark.parametrize(
    ("name", "count", "kv_bytes", "weights_gb"),
    [
        ("gemma-4-31b", 30_697_345_280, 4 * (50 * 16 * 256 + 10 * 4 * 512), 61.4),
        ("qwen3.5-27b", 26_895_998_464, 65536, 53.8),
        ("minimax-m2.5", 228_689_748_992, 253952, 230.0),
        ("deepseek-v3.2", 671_877_929_216, 61 * (2 * 576 + 128 + 4), 674.0),
        ("kimi-k2.5", 1_026_408_209_408, 61 * 2 * 576, 594.2),
    ],
)
def test_the_sizes_of_todays_models(name, count, kv_bytes, weights_gb):
    graph = load_model(name, scope="model").graph
    assert (graph.parameters, graph.cache_bytes_per_token) == (count, kv_bytes)
    assert round(graph.weight_bytes / 1e9, 1) == weights_gb


@pytest.mark.parametrize("name", ["llama-31-70b", "Llama-3.1-70B-Instrct", "meta-llama/Llama-3.1-70B"])
def test_a_near_miss_gets_the_shipped_name(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"Did you mean 'llama-3\.1-70b'"):
        read_config(name)


def test_a_heads_size_is_not_the_width_over_the_heads():
    assert [shipped(name).layers[0].attention.head_dim for name in ("qwen3-32b", "gpt-oss-120b")] == [128, 64]


def test_latent_attention_and_leading_dense_layers():
    layers = shipped("deepseek-v3").layers
    sizes = {"plain_dim": 128, "rope_dim": 64, "value_dim": 128, "rope": layers[0].attention.rope}
    assert {layer.attention for layer in layers} == {
        LatentHeads(heads=128, query_rank=1536, kv_rank=512, **sizes)
    }
    experts = ExpertMlp(experts=256, top_k=8, width=2048, activation="swiglu", shared_width=2048)
    assert [layer.mlp for layer in layers] == [DenseMlp(width=18432, activation="swiglu")] * 3 + [
        experts
    ] * 58


def test_windows_are_where_the_family_puts_them(decoder_of):
    assert windowed(shipped("gemma-3-27b")) == [layer for layer in range(62) if layer % 6 != 5]
    assert windowed(shipped("gpt-oss-120b")) == list(range(0, 36, 2))
    qwen = {
        "model_type": "qwen2",
        **SIZES,
        "num_key_value_heads": 2,
        "sliding_window": 9,
        "max_window_layers": 2,
    }
    assert windowed(decoder_of(qwen)[0]) == []
    assert windowed(decoder_of(qwen | {"use_sliding_window": True})[0]) == [2, 3]


def test_llama_4_alternates_its_mlps_and_has_chunks():
    decoder = shipped("llama-4-maverick")
    dense, sparse = decoder.layers[:2]
    assert (dense.mlp.width, sparse.mlp.width, sparse.mlp.shared_width) == (16384, 8192, 8192)
    assert windowed(decoder) == [layer for layer in range(48) if layer % 4 != 3]
    assert (dense.attention.chunked, decoder.layers[3].attention.rope) == (True, None)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({}, []),
        ({"hidden_act": "relu"}, ["the activation relu"]),
        ({"model_type": "granite", "embedding_multiplier": 1.0, "logits_scaling": 8}, ["scaled logits"]),
        (
            {"model_type": "gemma2", "attn_logit_softcapping": None},
            ["embedding", "add 1", "logit soft-capping"],
        ),
        ({"model_type": "glm4"}, ["neighbouring"]),
        ({"model_type": "gpt_oss"}, ["sinks", "clamped"]),
    ],
)
def test_what_a_run_would_get_wrong_is_named(decoder_of, changes, parts):
    named = decoder_of(LLAMA | changes)[0].predicted_only
    assert all(part in name for part, name in zip(parts, named, strict=True))


META = {"dim": 4096, "n_layers": 32, "n_heads": 32, "norm_eps": 1e-5}
MISTRAL = META | {"head_dim": 128, "hidden_dim": 14336, "n_kv_heads": 8, "rope_theta": 1e6}
OWN_FORMATS = {
    "llama-2-7b": META | {"multiple_of": 256, "vocab_size": -1},
    "llama-3.1-8b": META
    | {"n_kv_heads": 8, "vocab_size": 128256, "ffn_dim_multiplier": 1.3, "multiple_of": 1024}
    | {"rope_theta": 5e5, "use_scaled_rope": True},
    "llama-4-maverick": {"dim": 5120, "n_layers": 48, "n_heads": 40, "n_kv_heads": 8, "ffn_exp": 4.0}
    | {"ffn_dim_multiplier": 1.2, "multiple_of": 2048, "nope_layer_interval": 4}
    | {"moe_args": {"num_experts": 128, "top_k": 1, "auto_scale_F": True, "interleave_moe_layer_step": 2}},
    "mistral-7b": MISTRAL | {"vocab_size": 32768},
    "mixtral-8x7b": MISTRAL | {"vocab_size": 32000, "moe": {"num_experts": 8, "num_experts_per_tok": 2}},
    "deepseek-v3": {"dim": 7168, "n_layers": 61, "n_heads": 128, "inter_dim": 18432, "moe_inter_dim": 2048}
    | {"n_dense_layers": 3, "n_routed_experts": 256, "n_activated_experts": 8, "n_expert_groups": 8}
    | {"norm_eps": 1e-6, "dtype": "fp8"},
    "gpt-oss-20b": {"num_hidden_layers": 24, "num_experts": 32, "experts_per_token": 4, "swiglu_limit": 7.0}
    | {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "quantization": "mxfp4"},
}


@pytest.mark.parametrize("name", OWN_FORMATS)
def test_a_makers_own_format_gives_the_same_decoder(decoder_of, name):
    decoder, notes = decoder_of(OWN_FORMATS[name])
    assert decoder == replace(shipped(name), max_tokens=None), "these formats state no longest prompt"
    assert "speak of experts" not in " ".join(notes)


def test_mistrals_list_of_windows_repeats(decoder_of):
    decoder, _ = decoder_of(MISTRAL | {"n_layers": 6, "sliding_window": [None, 512, 512]})
    assert [layer.attention.window for layer in decoder.layers] == [None, 512, 512] * 2


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"model_type": "kimi_linear", "linear_attn_config": {"head_dim": 128}}, "linear attention"),
        ({"layer_types": ["linear_attention"] * 4}, "linear attention"),
        ({"model_type": "jamba", "mamba_d_state": 16}, "state-space"),
        ({"model_type": "mamba2"}, "state-space"),
        (
            {"model_type": "qwen4", "mamba_ssm_dtype": "float32", "linear_num_key_heads": 16},
            "has linear att",
        ),
        (
            {"model_type": "gemma4_text", "use_bidirectional_attention": "vision"},
            "an embedding for each layer",
        ),
        (GEMMA_4 | {"num_kv_shared_layers": 2}, "share their KV cache"),
        (GEMMA_4 | {"enable_moe_block": True}, "experts beside a dense MLP"),
        (GEMMA_4 | {"per_layer_config": {"1": {"intermediate_size": 64}}}, "differ in intermediate_size"),
        ({"global_head_dim": 512}, "heads that differ"),
        ({"model_type": "glm_moe_dsa", "index_topk_freq": 4}, "an earlier layer's indexer"),
        (
            {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"] * 2},
            "an earlier layer's indexer",
        ),
        ({"intermediate_size": [512, 512, 1024, 1024]}, "layers of different shapes"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "sparse attention"),
        ({"model_type": None, "_class_name": "FluxTransformer2DModel"}, "diffusion transformer"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "an encoder"),
        ({"model_type": "gpt_neox", "use_parallel_residual": True}, "in parallel"),
        ({"model_type": "gpt2"}, "'gpt2'.*layer norms"),
        ({"model_type": "olmo2"}, "norms only after"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "isn't causal"),
        ({"model_type": "paligemma", "text_config": LLAMA}, "isn't causal"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "Eagle3"),
        ({"auto_map": {"AutoModelForCausalLM": "code.LoopedForCausalLM"}}, "code of its own, Looped"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer 0 is 'sliding_attention'"),
        ({"num_local_experts": 8}, "num_local_experts"),
        (EXPERTS | {"n_shared_experts": 1}, "n_shared_experts"),
        (EXPERTS | {"moe_latent_size": 64}, "narrower width"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(decoder_of, changes, part):
    with pytest.raises(InputError, match=f"config.json.*{part}.*--scope mlp"):
        decoder_of(LLAMA | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": None}, "num_hidden_layers is missing"),
        ({"num_key_value_head": 2}, "Did you mean 'num_key_value_heads'"),
        ({"num_key_value_heads": 3}, "8 attention heads can't share"),
        ({"Num_Hidden_Layers": 8}, "num_hidden_layers is given twice"),
        ({"intermediate_size": 100}, "multiple of 8"),
        ({"rms_norm_eps": -1}, "rms_norm_eps must be a positive"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral' is not modelled"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be"),
        ({"partial_rotary_factor": 0.5}, "can't rotate 32 of a head's 64"),
        ({"layer_types": ["full_attention"]}, "an entry for each layer"),
        (EXPERTS | {"num_experts": 4}, "num_experts_per_tok is 8, past the limit of 4"),
        (EXPERTS | {"expert_dim": 64}, "unknown key expert_dim"),
    ],
)
def test_a_fault_is_named(decoder_of, changes, message):
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        decoder_of(LLAMA | changes)


def test_too_many_layers_are_refused_before_any_is_built(decoder_of):
    with pytest.raises(LimitError):
        decoder_of(LLAMA | {"num_hidden_layers": 10**9})


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({}, "4 layers of width 512, with 8 heads of 64 on 8 KV heads, an MLP of 1024"),
        ({}, "defaults: vocab_size = 32000"),
        ({"model_type": "mistral"}, "sliding_window = 4096"),
        ({"sliding_window": 64}, "sliding_window is left out"),
        ({"torch_dtype": "float16"}, "timed as BF16"),
        ({"num_nextn_predict_layers": 1}, "draft"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "in place of its own head"),
        ({"model_type": "llava", "text_config": LLAMA}, "Only the language model"),
        (EXPERTS | {"moe_style": "new"}, "check the shapes: moe_style"),
    ],
)
def test_nothing_is_assumed_in_silence(decoder_of, changes, note):
    assert note in " ".join(decoder_of(LLAMA | changes)[1])


def test_a_config_however_it_was_saved(write, resave):
    text = read_config("gpt-oss-20b").path.read_text()
    assert read_decoder(write(resave(text)))[0] == shipped("gpt-oss-20b")


def test_numbers_and_flags_as_text(decoder_of):
    config = dict(read_config("qwen3-30b-a3b").settings) | {"tie_word_embeddings": False}
    assert decoder_of({key: str(value) for key, value in config.items()})[0] == shipped("qwen3-30b-a3b")


def test_deepseek_v3_2_under_the_model_type_of_v3_keeps_its_indexer(decoder_of):
    config = dict(read_config("deepseek-v3.2").settings)
    relabelled = config | {"model_type": "deepseek_v3", "architectures": ["DeepseekV32ForCausalLM"]}
    assert decoder_of(relabelled)[0] == decoder_of(config)[0]
