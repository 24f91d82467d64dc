"""Real checkpoints: GPT-2's block through the pipeline, and each family against transformers' own layers."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from ctaflow.runtime import detect_preset, load_weights, measure, prepare
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.sim.inputs.models import load_model

from ..support import BF16, error, expected, gelu, make_case

LAYER = 5
FOLDER_VARIABLE = "CTAFLOW_TEST_GPT2"


@pytest.fixture
def gpt2():
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder)
    hub = pytest.importorskip("huggingface_hub")
    try:
        for file in ("model.safetensors", "config.json"):
            path = hub.hf_hub_download("openai-community/gpt2", file)
    except OSError as reason:
        pytest.skip(f"needs GPT-2 from the hub, or its folder in {FOLDER_VARIABLE}: {reason}")
    return Path(path).parent


def gpt2_mlp(folder, x):
    """Straight from the file, in float64, and without the residual, which would hide an error."""
    with safe_open(folder / "model.safetensors", "numpy") as file:
        (scale, shift), (up, up_bias), (down, down_bias) = (
            [file.get_tensor(f"h.{LAYER}.{name}.{part}").astype(float) for part in ("weight", "bias")]
            for name in ("ln_2", "mlp.c_fc", "mlp.c_proj")
        )
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + shift
    return gelu(normed @ up + up_bias) @ down + down_bias


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["pipeline", "tp"])
def test_gpt2s_block_gives_the_references_output(gpt2, strategy):
    workload, cupy = load_model(gpt2, 1000), get_driver().cupy
    case = make_case(workload, strategy, 2, 64, system=detect_preset())
    weights = load_weights(gpt2, LAYER, workload)
    x = np.random.default_rng(0).standard_normal((1000, 768)).astype(BF16)
    added = prepare(case, weights)(cupy.asarray(x)).get().astype(float) - x.astype(float)
    assert error(added, gpt2_mlp(gpt2, x.astype(float))) < 1e-2
    assert measure(case, weights=weights, samples=1, against_cublas=False).error < 1e-2


SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
_LLAMA = {"intermediate_size": 96, "num_key_value_heads": 4, "head_dim": 16}
_EXPERTS = {"intermediate_size": 96, "num_key_value_heads": 4, "moe_intermediate_size": 96}
_GROUPS = {
    """cohere cohere2 ernie4_5 gemma glm gpt_neox granite llama ministral mistral phi phi3 qwen2 qwen3
    qwen3_5_text seed_oss smollm3 stablelm starcoder2""": _LLAMA,
    "deepseek_v2 deepseek_v3 glm4_moe": _EXPERTS | {"first_k_dense_replace": 2},
    "mixtral olmoe qwen3_moe": _EXPERTS | _LLAMA | {"num_experts": 1, "num_experts_per_tok": 1},
    "qwen2_moe qwen3_next": _EXPERTS | _LLAMA | {"mlp_only_layers": [0, 1]},
    "bloom falcon gpt2 gpt_bigcode mpt": {},
    "codegen gptj": {"rotary_dim": 8},
    "opt xglm": {"ffn_dim": 96},
    "gpt_neo": {"attention_types": [[["global"], 2]], "num_layers": 2},
}
SETTINGS = {family: settings for families, settings in _GROUPS.items() for family in families.split()}


@pytest.mark.parametrize("family", SETTINGS)
def test_a_block_matches_that_of_transformers(tmp_path, family):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **SETTINGS[family])
    model = transformers.AutoModel.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # With attention at zero, a layer is its MLP block.
        parameter.data = torch.randn_like(parameter) / 4 * (not re.search(r"(attn|attention)\.", name))
    model.save_pretrained(tmp_path)
    seen = []
    layer = next(module for name, module in model.named_modules() if name.endswith(".1"))
    layer.register_forward_hook(lambda _, given, made: seen.extend([given[0], made[0]]))
    model(torch.arange(1, 20)[None], use_cache=False)
    x, y = (tensor.detach().numpy().reshape(19, 64).astype(float) for tensor in seen)
    workload = load_model(tmp_path)
    assert error(expected(workload, load_weights(tmp_path, 1, workload), x) - x, y - x) < 1e-3
