import json
import sys
from pathlib import Path

import huggingface_hub
import pytest

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.models import load_model
from ctaflow.sim.inputs.models.config import read_config

EXAMPLES = Path(__file__).parents[3] / "examples"
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "hidden_act": "silu"}

# model_type | the config's keys | outer and inner width, activation, norm, and bias if any
FAMILIES = """
mistral | hidden_size=4096 intermediate_size=14336 hidden_act="silu" | 4096 14336 swiglu rms
mixtral | hidden_size=4096 intermediate_size=14336 num_local_experts=8 | 4096 14336 swiglu rms
llama | hidden_size=4096 intermediate_size=11008 mlp_bias=true | 4096 11008 swiglu rms bias
llama4_text | hidden_size=5120 intermediate_size=8192 intermediate_size_mlp=16384 num_local_experts=16 | 5120 8192 swiglu rms
qwen | hidden_size=5120 intermediate_size=27392 | 5120 13696 swiglu rms
qwen2 | hidden_size=3584 intermediate_size=18944 | 3584 18944 swiglu rms
qwen2_moe | hidden_size=2048 intermediate_size=5632 moe_intermediate_size=1408 num_experts=60 | 2048 1408 swiglu rms
qwen3_moe | hidden_size=2048 moe_intermediate_size=512 num_experts=256 | 2048 512 swiglu rms
deepseek_v3 | hidden_size=7168 intermediate_size=18432 moe_intermediate_size=2048 n_routed_experts=256 | 7168 2048 swiglu rms
deepseek_v2 | hidden_size=1280 intermediate_size=6848 moe_intermediate_size=896 n_routed_experts=null | 1280 6848 swiglu rms
gemma | hidden_size=3072 intermediate_size=24576 hidden_act="gelu" hidden_activation=null | 3072 24576 geglu rms
gemma2 | hidden_size=3584 intermediate_size=14336 hidden_activation="gelu_pytorch_tanh" | 3584 14336 geglu rms
gemma3n_text | hidden_size=2048 intermediate_size=[8192,8192,16384] | 2048 8192 geglu rms
recurrent_gemma | hidden_size=2560 intermediate_size=15360 | 2560 7680 geglu rms bias
phi | hidden_size=2560 intermediate_size=10240 hidden_act="gelu_new" | 2560 10240 gelu layer bias
phi3 | hidden_size=3072 intermediate_size=8192 hidden_act="silu" | 3072 8192 swiglu rms
gpt2 | n_embd=768 n_inner=null activation_function="gelu_new" | 768 3072 gelu layer bias
gpt2 | n_embd=768 activation_function="silu" | 768 3072 gelu layer bias
gptj | n_embd=4096 | 4096 16384 gelu layer bias
gpt_neo | hidden_size=2048 intermediate_size=null | 2048 8192 gelu layer bias
gpt_neox | hidden_size=6144 intermediate_size=24576 hidden_act="gelu_fast" | 6144 24576 gelu layer bias
gpt_bigcode | n_embd=6144 n_inner=24576 | 6144 24576 gelu layer bias
gpt_oss | hidden_size=2880 intermediate_size=2880 num_local_experts=32 | 2880 2880 swiglu rms bias
starcoder2 | hidden_size=3072 intermediate_size=12288 use_bias=false | 3072 12288 gelu layer
opt | hidden_size=768 ffn_dim=3072 activation_function="relu" | 768 3072 relu layer bias
bloom | n_embed=14336 | 14336 57344 gelu layer bias
falcon | hidden_size=4544 bias=false | 4544 18176 gelu layer
RefinedWebModel | hidden_size=2048 bias=true | 2048 8192 gelu layer bias
mpt | d_model=4096 expansion_ratio=4 no_bias=true | 4096 16384 gelu layer
mpt | d_model=512 no_bias=false ffn_config={"ffn_type":"mptglu","ffn_hidden_size":1024} | 512 1024 geglu layer bias
dbrx | d_model=6144 ffn_config={"ffn_hidden_size":10752,"moe_num_experts":16} | 6144 10752 swiglu layer
chatglm | hidden_size=4096 ffn_hidden_size=13696 add_bias_linear=false | 4096 13696 swiglu rms
chatglm | hidden_size=4096 inner_hidden_size=16384 | 4096 16384 gelu layer bias
glm4 | hidden_size=4096 intermediate_size=13696 | 4096 13696 swiglu rms
olmo | hidden_size=4096 intermediate_size=11008 | 4096 11008 swiglu layer
olmo | d_model=4096 mlp_hidden_size=22016 | 4096 11008 swiglu layer
cohere | hidden_size=8192 intermediate_size=22528 | 8192 22528 swiglu layer
granite | hidden_size=4096 intermediate_size=12800 | 4096 12800 swiglu rms
internlm2 | hidden_size=4096 intermediate_size=14336 bias=false | 4096 14336 swiglu rms
baichuan | hidden_size=5120 intermediate_size=13696 | 5120 13696 swiglu rms
nemotron | hidden_size=3072 intermediate_size=9216 hidden_act="relu2" | 3072 9216 relu layer
jais | n_embd=5120 n_inner=13656 activation_function="swiglu" | 5120 13656 swiglu layer bias
lfm2 | hidden_size=2048 block_ff_dim=12288 block_auto_adjust_ff_dim=true | 2048 8192 swiglu rms
bert | hidden_size=768 intermediate_size=3072 hidden_act="gelu" | 768 3072 gelu layer bias
modernbert | hidden_size=768 intermediate_size=1152 hidden_activation="gelu" | 768 1152 geglu layer
distilbert | dim=768 hidden_dim=3072 activation="gelu" | 768 3072 gelu layer bias
t5 | d_model=512 d_ff=2048 | 512 2048 relu rms
t5 | d_model=512 d_ff=1024 feed_forward_proj="gated-gelu" | 512 1024 geglu rms
mt5 | d_model=512 d_ff=1024 | 512 1024 geglu rms
vit | hidden_size=768 intermediate_size=3072 | 768 3072 gelu layer bias
dinov2 | hidden_size=384 mlp_ratio=4 use_swiglu_ffn=false | 384 1536 gelu layer bias
dinov2 | hidden_size=1536 mlp_ratio=4 use_swiglu_ffn=true hidden_act="gelu" | 1536 4096 swiglu layer bias
whisper | d_model=384 decoder_ffn_dim=1536 encoder_ffn_dim=1536 | 384 1536 gelu layer bias
llava | vision_config={"hidden_size":1024} text_config={"model_type":"llama"} | 4096 11008 swiglu rms
paligemma | hidden_size=8 text_config={"hidden_size":2048,"intermediate_size":16384} | 2048 16384 geglu rms
internvl_chat | llm_config={"architectures":["Qwen2ForCausalLM"],"hidden_size":896,"intermediate_size":4864} | 896 4864 swiglu rms
 | dim=4096 n_layers=32 n_heads=32 multiple_of=1024 ffn_dim_multiplier=1.3 | 4096 14336 swiglu rms
 | dim=4096 n_layers=32 n_heads=32 hidden_dim=14336 | 4096 14336 swiglu rms
 | dim=7168 n_layers=61 n_heads=128 inter_dim=18432 moe_inter_dim=2048 n_routed_experts=256 | 7168 2048 swiglu rms
 | dim=5120 n_layers=48 n_heads=40 multiple_of=2048 ffn_dim_multiplier=1.2 ffn_exp=4 moe_args={"num_experts":16} | 5120 8192 swiglu rms
 | hidden_size=2880 intermediate_size=2880 num_experts=32 experts_per_token=4 swiglu_limit=7 | 2880 2880 swiglu rms bias
nemotron_h | hidden_size=4096 moe_intermediate_size=2688 moe_latent_size=1024 n_routed_experts=512 | 1024 2688 relu rms
nemotron-nas | hidden_size=8192 block_configs=[{"ffn":{"ffn_mult":2.625}},{"ffn":{"ffn_mult":5.25}},{"ffn":{"ffn_mult":5.25}}] | 8192 28672 swiglu rms
nemotron-nas | hidden_size=8192 block_configs=[{"ffn":{"ffn_mult":1,"no_op":true}},{"ffn":{"ffn_mult":1.3125}}] | 8192 7168 swiglu rms
 | _class_name="FluxTransformer2DModel" num_attention_heads=24 attention_head_dim=128 | 3072 12288 gelu layer bias
 | _class_name="QwenImageTransformer2DModel" num_attention_heads=24 attention_head_dim=128 | 3072 12288 gelu layer bias
 | _class_name="WanTransformer3DModel" num_attention_heads=40 attention_head_dim=128 ffn_dim=13824 | 5120 13824 gelu layer bias
t2v | _class_name="WanModel" dim=1536 ffn_dim=8960 | 1536 8960 gelu layer bias
 | _class_name="Flux2Transformer2DModel" num_attention_heads=48 attention_head_dim=128 | 6144 18432 swiglu layer
 | _class_name="MochiTransformer3DModel" num_attention_heads=24 attention_head_dim=128 | 3072 8192 swiglu rms
 | _class_name="CosmosTransformer3DModel" num_attention_heads=32 attention_head_dim=128 mlp_ratio=4.0 | 4096 16384 gelu layer
 | _class_name="PixArtTransformer2DModel" num_attention_heads=16 attention_head_dim=72 activation_fn="geglu" | 1152 4608 geglu layer bias
"""  # noqa: E501


@pytest.fixture
def load(write):
    return lambda config, **options: load_model(write(json.dumps(config), "config.json"), **options)


@pytest.mark.parametrize("row", FAMILIES.strip("\n").splitlines())
def test_a_family(load, row):
    model_type, keys, expected = row.split("|")
    config = {key: json.loads(value) for key, value in (pair.split("=") for pair in keys.split())}
    outer, inner, activation, norm, *bias = expected.split()
    workload = load({"model_type": model_type, **config})
    assert workload.dims == (int(outer), int(inner), int(outer))
    assert (workload.activation, workload.norm, workload.bias) == (activation, norm, bool(bias))
    assert f"{outer}-{inner}-{outer}" in workload.notes[0]
    assert not any("assumed" in note for note in workload.notes)


@pytest.mark.parametrize(
    ("name", "dims"), [("llama_8b", (4096, 14336, 4096)), ("llama_70b", (8192, 28672, 8192))]
)
def test_the_examples(name, dims):
    workload = load_model(EXAMPLES / f"{name}.json", 512)
    assert (workload.tokens, workload.dims, workload.activation, workload.residual) == (
        512,
        dims,
        "swiglu",
        True,
    )
    assert "Attention is left out" in workload.notes[0]


def test_a_config_however_it_was_saved(write, resave):
    assert load_model(write(resave(json.dumps(LLAMA, indent=1) + "\n"))).dims == (4096, 11008, 4096)


def test_a_config_typed_by_hand(write):
    text = """{ // from the card
        'model_type': 'llama'; hidden_size: "4k", "rms_norm_eps": 0,00001,
        "url": "http://a/b", "Intermediate Size": 11008.0, "mlp_bias": True, # it's so
        \u201cname\u201d: \u201ca; b\u201d, "rope": None, /* last */
    }"""
    workload = load_model(path := write(text))
    assert (workload.dims, workload.bias) == ((4096, 11008, 4096), True)
    assert read_config(path).settings["url"] == "http://a/b"
    assert read_config(path).settings["rms_norm_eps"] == 1e-5
    assert read_config(path).settings["name"] == "a; b"


def test_a_number_past_the_range_of_a_float_matters_only_where_it_is_read(write):
    text = json.dumps(LLAMA)
    assert load_model(write(text.replace("{", '{"limit": [-1e999, 1.0E+400],'))).dims == (4096, 11008, 4096)
    with pytest.raises(InputError, match=r"intermediate_size.*inf"):
        load_model(write(text.replace("11008", "1e999")))


def test_the_vision_tower_is_not_the_language_model(load):
    vision = {"hidden_size": 1024, "intermediate_size": 4096}
    assert load({"model_type": "llava", "vision_config": vision, "text_config": LLAMA}).dims == (
        4096,
        11008,
        4096,
    )


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"moe_intermediate_size": 512, "num_experts": 256}, "one expert of 256"),
        ({"num_local_experts": 8}, "one expert of 8"),
        ({"model_type": "qwen"}, "halved"),
        ({"model_type": "gpt2", "intermediate_size": None, "hidden_act": "gelu"}, "rule makes it 16384"),
        ({"model_type": "nemotron", "hidden_act": "relu2"}, "'relu2' is timed as relu"),
        ({"model_type": "brand_new"}, "unknown, so its MLP is assumed to be gated"),
        ({"model_type": "gemma9", "hidden_act": "gelu"}, "assumed to be gated, like the families"),
        ({"model_type": "lama"}, "did you mean 'llama'"),
        ({"quantization_config": {"quant_method": "awq"}}, "(awq) is left out"),
        ({"text_config": {"model_type": "llama", "hidden_size": 4096}}, "intermediate_size = 11008"),
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, "(fp8_e4m3) is left out"),
        ({"dtype": "fp8"}, "(fp8) is left out"),
        ({"compression_config": {"format": "int-quantized"}}, "(int-quantized) is left out"),
        ({"quantization_bit": 4}, "(unnamed) is left out"),
        ({"text_config": LLAMA, "quantization_config": {"quant_algo": "NVFP4"}}, "(NVFP4) is left out"),
        ({"num_experts": 8, "moe_intermediate_size": 64}, "dense layers, of width 11008"),
        (
            {"num_local_experts": 128, "intermediate_size_mlp": 16384, "interleave_moe_layer_step": 2},
            "dense layers, of width 16384",
        ),
        ({"num_experts": 8, "moe_inter_dim": 64, "n_dense_layers": 3}, "dense layers, of width 11008"),
        ({"num_experts": 8, "moe_shared_expert_intermediate_size": 5376}, "shared expert, of width 5376"),
        ({"dtype": "fp8"}, "unless dtype fp8_block asks for it"),
        ({"n_experts": 128}, "not read, so check the shapes: n_experts"),
        ({"use_moe": True}, "not read, so check the shapes: use_moe"),
        ({"num_experts": 8, "expert_dim": 11008}, "not read, so check the shapes: expert_dim"),
        ({"moe_config": {"count": 8}}, "not read, so check the shapes: moe_config.count"),
    ],
)
def test_nothing_is_assumed_in_silence(load, changes, note):
    assert note in " ".join(load(LLAMA | changes).notes)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_experts": None, "moe_intermediate_size": 64, "num_experts_per_tok": 2, "use_moe": False},
        {"quantization_config": None, "torch_dtype": "float16", "num_quantizers": 8, "kv_cache_dtype": "fp8"},
        {"vision_config": {"expert_dim": 512}},
    ],
)
def test_a_key_that_changes_nothing_gets_no_note(load, changes):
    assert load(LLAMA | changes) == load(LLAMA)


def test_quantisation_is_found_beside_the_config_of_a_folder(write):
    write('{"quantization": {"quant_algo": "FP8"}}', "model/hf_quant_config.json")
    assert "(FP8) is left out" in load_model(write(json.dumps(LLAMA), "model/config.json").parent).notes[1]
    assert len(load_model(write(json.dumps(LLAMA), "model/another.json")).notes) == 1


def test_a_diffusers_pipeline_is_read_as_its_transformer(write):
    config = {"_class_name": "SD3Transformer2DModel", "num_attention_heads": 24, "attention_head_dim": 64}
    workload = load_model(write(json.dumps(config), "sd3/transformer/config.json").parents[1])
    assert (workload.dims, "timestep" in workload.notes[-1]) == ((1536, 6144, 1536), True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_class_name": "SanaTransformer2DModel", "attention_head_dim": 32}, "'SanaTransformer2DModel'"),
        ({"_class_name": "WanTransformer3DModel", "dim": 64}, "is missing"),
        ({"dim": 64, "n_layers": 1, "n_heads": 1, "ffn_width": 512}, "unknown key 'ffn_width'"),
    ],
)
def test_no_rule_stands_in_for_a_width_that_it_may_not_give(load, config, message):
    with pytest.raises(InputError, match=message):
        load(config)


def test_the_user_settles_an_unknown_family(load):
    config = LLAMA | {"model_type": "brand_new", "hidden_act": None}
    with pytest.raises(InputError, match="--activation"):
        load(config)
    workload = load(config, activation="geglu")
    assert workload.activation == "geglu"
    assert "swiglu" not in " ".join(workload.notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": None}, "intermediate_size is missing"),
        ({"hidden_size": None, "hiden_size": 64}, "Did you mean 'hidden_size'"),
        ({"model_type": "gpt2", "intermediate_size": None, "n_iner": 64}, "Did you mean 'n_inner'"),
        ({"num_experts": 8, "moe_intermediat_size": 64}, "Did you mean 'moe_intermediate_size'"),
        ({"hidden_size": 0}, "hidden_size must be"),
        ({"hidden_size": float("nan")}, "hidden_size must be"),
        ({"model_type": "mpt", "hidden_size": 10**400, "intermediate_size": None}, "hidden_size"),
        ({"hidden_size": 100}, "multiple of 8"),
        ({"Hidden_Size": 64}, "hidden_size is given twice"),
        ({"model_type": "mamba"}, "no MLP"),
        ({"num_experts": 8, "expert_dim": 512}, "unknown key expert_dim is 512"),
        ({"d_expert": 512}, "unknown key d_expert"),
        ({"moe_ffn_mult": 0.5}, "unknown key moe_ffn_mult"),
        ({"num_experts": 8, "moe_hidden_size": 512}, "unknown key moe_hidden_size"),
        ({"num_experts": 8, "moe_intermediate_size": 64, "routed_expert_size": 512}, "routed_expert_size"),
        ({"moe": {"num_experts": 8, "intermediate_size": 512}}, "unknown key moe.intermediate_size"),
        ({"layers": [{"experts": {"width": 512}}]}, "unknown key layers.experts.width"),
    ],
)
def test_a_fault_is_named_with_its_file(load, changes, message):
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        load(LLAMA | changes)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('"intermediate_size": "big"', "intermediate_size must be a whole number"),
        ('"intermediate_size": 5461', "intermediate_size gives a width of 5461.*5464"),
        ('"intermediate_size": 2097152', "the width from intermediate_size .* past the limit"),
        ('"intermediate_sise": 64', "unknown key 'intermediate_sise'"),
        ('"hidden_size": 128', "hidden_size is given twice"),
        ('"intermediate_size": 64, "mlp_bias": "some"', "mlp_bias must be true or false"),
        ('"ffn_config": {"ffn_hidden_size": -8}', "ffn_hidden_size must be"),
    ],
)
@pytest.mark.parametrize("title", ["", "A model of ours"])
def test_a_fault_is_named_with_its_line(write, title, entry, message):
    text = f"""{title}
    {{"model_type": "llava", "note": "a {{ and a \\": fool nobody",
      "text_config": {{
        "model_type": "llama", "hidden_size": 64, "rope": [{{"mlp_bias": 1}}, {{}}],
        {entry}
      }},
      "vision_config": {{"hidden_size": 8, "intermediate_size": 8}}
    }}"""
    with pytest.raises(InputError, match=f"config.json, line 5: {message}"):
        load_model(write(text, "config.json"))


def test_an_adapter_is_no_model(load):
    with pytest.raises(InputError, match="not that of an adapter"):
        load({"peft_type": "LORA", "r": 8})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1\n"b": 2}', "line 3"),
        (json.dumps(LLAMA)[:70], "not valid JSON"),
        ("[1]", "not a model's config"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=["syntax", "cut short", "array", "deep"],
)
def test_a_file_that_is_no_config(write, text, message):
    with pytest.raises(InputError, match=message):
        load_model(write(text))


def test_a_folder_is_read_and_its_code_is_not_run(write):
    config = write(json.dumps(LLAMA | {"auto_map": {"AutoConfig": "custom.Config"}}), "model/config.json")
    write("raise SystemExit", "model/custom.py")
    assert load_model(config.parent).dims == (4096, 11008, 4096)


def test_a_hub_name_fetches_the_config_alone(write, monkeypatch):
    requests = []

    def download(*request):
        requests.append(request)
        if request[0] != "lab/model":
            raise OSError("404 Client Error\nmore")
        return write(json.dumps(LLAMA))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_model("lab/model").model == "lab/model"
    with pytest.raises(InputError, match="404 Client Error"):
        load_model("lab/other")
    with pytest.raises(InputError, match="there is no model"):
        load_model("lab/missing.json")
    assert requests == [("lab/model", "config.json"), ("lab/other", "config.json")]


def test_a_hub_name_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="hub extra"):
        load_model("lab/third")
