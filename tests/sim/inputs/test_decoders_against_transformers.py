"""Every family that is accepted, beside the model that transformers builds from the same config."""

import json
import re

import numpy as np
import pytest

from ctaflow.sim import Workload
from ctaflow.sim.graph.decoder_spec import ExpertMlp, GroupedHeads
from ctaflow.sim.inputs.models import load_model
from ctaflow.sim.inputs.models.families import FAMILIES

from .counting import parameters

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

DECODER_FAMILIES = {name: family for name, family in FAMILIES.items() if family.is_decoder}
MODEL_TYPES = dict.fromkeys(("kimi_k2", "kimi_k25"), "deepseek_v3") | {
    name: f"{name}_text" for name in DECODER_FAMILIES if re.search("gemma[34]|glm4v|llama4|qwen3_5|_vl", name)
}
NO_DEFAULT = {
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 2},
    "gemma4": {"hidden_size_per_layer_input": 0},
    "ministral": {"head_dim": 128},
    "qwen3_vl_moe": {"tie_word_embeddings": False},
}
"""What transformers can't build a model without, or takes from the multimodal model round it."""
SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 0.01,
    "rope_theta": 500,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
}
SWITCHES = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "use_qk_norm", "use_sliding_window"), True),
    "attention_out_bias": True,
    "attention_k_eq_v": True,
    "qkv_bias": False,
    "tie_word_embeddings": True,
    "sliding_window": 5,
    "attention_chunk_size": 6,
    "max_window_layers": 3,
    "no_rope_layer_interval": 3,
    "query_pre_attn_scalar": 20,
    "attention_multiplier": 0.1,
    "q_lora_rank": None,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "first_k_dense_replace": 2,
    "interleave_moe_layer_step": 2,
    "moe_layer_interval": 2,
    "moe_layer_end_index": 5,
}
UNCOUNTED = re.compile(r"sinks|router\.bias|e_score_correction|shared_experts.*bias")
"""A few values for each head or expert, which the description has no place for."""
RUN = ["cwm", "internlm3", "llama", "ministral", "mistral", "phi3", "qwen2", "qwen3", "seed_oss", "smollm3"]


def their_config(config, tmp_path):
    (tmp_path / "theirs.json").write_text(json.dumps(config))
    return transformers.AutoConfig.from_pretrained(tmp_path / "theirs.json")


def small(family, switched):
    """With `switched`, every key that the family's class has leaves its default."""
    config = {"model_type": MODEL_TYPES.get(family, family), **SMALL, **NO_DEFAULT.get(family, {})}
    known = transformers.AutoConfig.for_model(config["model_type"]).to_dict()
    config |= {key: value for key, value in SWITCHES.items() if key in known and switched}
    if DECODER_FAMILIES[family].latent_attention:
        config = config | {"num_key_value_heads": 4, "attention_bias": False}
        del config["head_dim"]
    if family in (
        "phi3",
        "qwen2_vl",
        "qwen2_5_vl",
        "olmoe",
        "glm4v",
        "helium",
    ):  # their heads must fill the width
        config["hidden_size"] = 128
    if DECODER_FAMILIES[family].has_indexer:
        config["q_lora_rank"] = 48
    if DECODER_FAMILIES[family].has_global_heads:
        config |= {"global_head_dim": 64, "num_global_key_value_heads": 1}
        del config["rope_theta"]
    if family == "qwen3_vl_moe":  # its class holds this key, but never reads it
        config.pop("sliding_window", None)
    return config


def check_structure(decoder, config):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    counted = sum(value.numel() for name, value in model.named_parameters() if not UNCOUNTED.search(name))
    logits = 0 if getattr(config, "tie_word_embeddings", False) else config.vocab_size * config.hidden_size
    weightless = [layer.attention for layer in decoder.layers if decoder.family == "llama4"]
    graph = Workload(scope="model", decoder=decoder, blocks=len(decoder.layers)).graph
    assert graph.parameters == parameters(decoder)
    assert parameters(decoder) - sum(2 * a.head_dim * a.head_norm for a in weightless) == counted + logits
    assert decoder.epsilon == config.rms_norm_eps
    kinds = getattr(config, "layer_types", None)
    for index, (ours, theirs) in enumerate(zip(decoder.layers, model.layers, strict=True)):
        top_k = {module.top_k for module in theirs.modules() if hasattr(module, "top_k")}
        assert top_k == ({ours.mlp.top_k} if isinstance(ours.mlp, ExpertMlp) else set())
        if not isinstance(heads := ours.attention, GroupedHeads):
            continue
        kind = kinds[index] if kinds else "sliding_attention"
        key = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(
            kind, ""
        )
        assert (heads.window, heads.chunked) == (getattr(config, key, None), kind == "chunked_attention")
        assert heads.scale == pytest.approx(theirs.self_attn.scaling)
        assert bool(heads.rope) == bool(getattr(theirs.self_attn, "use_rope", True))
        if heads.rope:
            check_rope(
                heads.rope,
                type(model.rotary_emb)(config),
                f"{kind}_" * decoder.family.startswith(("gemma3", "gemma4")),
            )


def check_rope(rope, rotary, prefix=""):
    theirs = getattr(rotary, f"{prefix}inv_freq").numpy()
    np.testing.assert_allclose(rope.frequencies, theirs, rtol=1e-5)
    assert rope.magnitude == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


@pytest.mark.parametrize("family", DECODER_FAMILIES)
def test_a_familys_defaults(decoder_of, tmp_path, family):
    config = {"model_type": MODEL_TYPES.get(family, family), **NO_DEFAULT.get(family, {})}
    if family in (
        "glm4_moe",
        "glm4v_moe",
    ):  # its own defaults give heads of 42, whose half can't turn in pairs
        config["head_dim"] = 128
    decoder, _ = decoder_of({"model_type": "multimodal", "text_config": config})
    check_structure(decoder, their_config(config, tmp_path))


@pytest.mark.parametrize("switched", [False, True], ids=["plain", "switched"])
@pytest.mark.parametrize("family", DECODER_FAMILIES)
def test_a_familys_layers_as_written_and_as_saved_again(decoder_of, tmp_path, family, switched):
    config = small(family, switched)
    theirs, (decoder, _) = their_config(config, tmp_path), decoder_of(config)
    check_structure(decoder, theirs)
    again, notes = decoder_of(json.loads(theirs.to_json_string()))
    assert again == decoder
    assert "speak of experts" not in " ".join(notes)


@pytest.mark.parametrize("switched", [False, True], ids=["plain", "switched"])
@pytest.mark.parametrize("family", DECODER_FAMILIES)
def test_the_mlp_scope_takes_one_of_the_decoders_mlps(write, tmp_path, family, switched):
    path = write(their_config(small(family, switched), tmp_path).to_json_string(), "config.json")
    block, decoder = load_model(path), load_model(path, scope="model").decoder
    mlps = [layer.mlp for layer in decoder.layers]
    mlp = next((each for each in mlps if isinstance(each, ExpertMlp)), mlps[0])
    assert block.dims == (decoder.hidden, mlp.width, decoder.hidden)
    assert (block.activation, block.bias) == (mlp.activation, mlp.bias)
    assert block.one_expert == isinstance(mlp, ExpertMlp)


def logits_from_the_description(decoder, weights, tokens):
    def normed(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + decoder.epsilon) * weights.pop(f"{name}.weight")

    def linear(x, names, bias):
        """Side by side, as Phi-3 stores them."""
        found = [name for name in names if f"{name}.weight" in weights]
        return np.hstack(
            [x @ weights.pop(f"{n}.weight").T + (weights.pop(f"{n}.bias") if bias else 0) for n in found]
        )

    x = weights.pop("model.embed_tokens.weight")[tokens]
    for index, layer in enumerate(decoder.layers):
        at, heads, mlp = f"model.layers.{index}", layer.attention, layer.mlp
        names = [f"{at}.self_attn.{name}_proj" for name in ("qkv", "q", "k", "v")]
        qkv = linear(normed(x, f"{at}.input_layernorm"), names, heads.qkv_bias)
        qkv = qkv.reshape(len(tokens), -1, heads.head_dim).transpose(1, 0, 2)
        q, k, v = np.split(qkv, [heads.heads, heads.heads + heads.kv_heads])
        if heads.head_norm:
            q, k = normed(q, f"{at}.self_attn.q_norm"), normed(k, f"{at}.self_attn.k_norm")
        x = x + linear(attended(heads, q, k, v), [f"{at}.self_attn.o_proj"], heads.output_bias)
        names = [f"{at}.mlp.{name}_proj" for name in ("gate_up", "gate", "up")]
        both = linear(normed(x, f"{at}.post_attention_layernorm"), names, mlp.bias)
        gate, up = np.split(both, [mlp.width], axis=1)
        x = x + linear(gate / (1 + np.exp(-gate)) * up, [f"{at}.mlp.down_proj"], mlp.bias)
    logits = linear(normed(x, "model.norm"), ["lm_head"], False)
    assert not weights
    return logits


def attended(heads, q, k, v):
    positions = np.arange(q.shape[1])
    if rope := heads.rope:
        turns = rope.magnitude * np.exp(1j * np.outer(positions, rope.frequencies))
        for x in (q, k):
            first, second, _ = np.split(x, [turns.shape[1], 2 * turns.shape[1]], axis=-1)
            turned = (first + 1j * second) * turns
            first[:], second[:] = turned.real, turned.imag
    k, v = (np.repeat(x, heads.heads // heads.kv_heads, axis=0) for x in (k, v))
    back = positions[:, None] - positions
    seen = (back >= 0) & (back < (heads.window or np.inf))
    scores = np.exp(heads.scale * q @ k.transpose(0, 2, 1)) * seen
    return np.hstack(scores / scores.sum(-1, keepdims=True) @ v)


def check_logits(decoder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for value in model.parameters():
        value.data = torch.randn_like(value) / (8 if value.ndim == 2 else 2)
    tokens = np.arange(1, 25)
    theirs = model(torch.tensor(tokens)[None], use_cache=False).logits[0].detach().numpy()
    weights = {name: value.double().numpy() for name, value in model.state_dict().items()}
    assert decoder.predicted_only == ()
    np.testing.assert_allclose(logits_from_the_description(decoder, weights, tokens), theirs, atol=1e-4)
    return model


@pytest.mark.parametrize("switched", [False, True], ids=["plain", "switched"])
@pytest.mark.parametrize("family", RUN)
def test_the_description_gives_the_same_logits(decoder_of, tmp_path, family, switched):
    config = small(family, switched)
    check_logits(decoder_of(config)[0], their_config(config, tmp_path))


ORIGINAL = {"original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1 + pair / 8 for pair in range(12)], "long_factor": [9.0] * 12}
SCALINGS = {
    "linear": ("llama", {"type": "linear", "factor": 4.0}),
    "dynamic": ("llama", {"type": "dynamic", "factor": 4.0}),
    "llama3": (
        "llama",
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    ),
    "yarn": ("qwen3", {"type": "yarn", "factor": 4.0, **ORIGINAL}),
    "yarn from the model's length": ("qwen2", {"rope_type": "yarn", "factor": 2.0}),
    "yarn, unrounded": (
        "llama",
        {"type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 8.0, **ORIGINAL},
    ),
    "yarn with mscale": (
        "llama",
        {"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, **ORIGINAL},
    ),
    "yarn with a magnitude": (
        "mistral",
        {"type": "yarn", "factor": 4.0, "attention_factor": 1.5, **ORIGINAL},
    ),
    "longrope": ("phi3", {"type": "longrope", **LONGROPE}),
    "longrope under its old name": ("phi3", {"type": "su", **LONGROPE}),
    "a share of each head": ("phi3", None),
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_scaling_in_both_spellings(decoder_of, tmp_path, scaling):
    family, table = SCALINGS[scaling]
    config = small(family, switched=False) | {"rope_scaling": table, "num_hidden_layers": 2}
    if family == "phi3":
        config |= {"partial_rotary_factor": 0.75, **ORIGINAL}
    theirs, (decoder, _) = their_config(config, tmp_path), decoder_of(config)
    saved = json.loads(theirs.to_json_string())
    assert "rope_parameters" in saved
    assert decoder_of(saved)[0] == decoder

    rope, rotary = decoder.layers[0].attention.rope, check_logits(decoder, theirs).model.rotary_emb
    longest = rope.longest or 100_000
    rotary(torch.zeros(1), torch.tensor([[longest - 1]]))
    check_rope(rope, rotary)
    rotary(torch.zeros(1), torch.tensor([[longest]]))
    assert np.allclose(rope.frequencies, rotary.inv_freq, rtol=1e-5, atol=0) == (rope.longest is None)


def test_gemma_3_scales_only_its_layers_without_a_window(decoder_of, tmp_path):
    config = small("gemma3", switched=True)
    config |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
    config |= {"sliding_window_pattern": 3}
    check_structure(decoder_of(config)[0], their_config(config, tmp_path))
