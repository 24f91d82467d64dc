"""FP8 on a real GPU, against float64 that quantises in the same places."""

import copy
import json

import pytest

from ctaflow.runtime import detect_preset, measure, prepare_model
from ctaflow.sim import Workload, load_model
from ctaflow.sim.hardware.kernels import block_tiles
from ctaflow.sim.strategies import STRATEGIES

from ..decoders import small_decoder
from .support import make_case

pytestmark = pytest.mark.gpu

each_type = pytest.mark.parametrize("dtype", ["fp8", "fp8_block"])
SETTINGS = {"pipeline": {"band": 2}, "hybrid": {"band": 2}, "microbatch": {"chunk_rows": 256}}
TOKENS = 901
QWEN_3 = {
    "num_hidden_layers": 4,
    "vocab_size": 2000,
    "hidden_size": 896,
    "intermediate_size": 2432,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
QUANTISATION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}


def case_on(workload, strategy, devices, **settings):
    sms, settings = 128 // devices if devices > 1 else None, SETTINGS.get(strategy, {}) | settings
    return make_case(workload, strategy, devices, sms, system=detect_preset(), **settings)


def checked(case, weights=None):
    return measure(case, weights=weights, samples=1, against_cublas=False)


@each_type
@pytest.mark.parametrize("tile", [*block_tiles(1), None], ids=str)
def test_one_gemm_is_exact_but_for_rounding(tile, dtype):
    workload = Workload(1101, (1664, 1408), bias=True, dtype=dtype)
    case = case_on(workload, "pipeline", 1, tile=tile) if tile else case_on(workload, "single", 1)
    assert 0 < checked(case).error < 6e-3


@each_type
@pytest.mark.parametrize(("activation", "tile"), [("swiglu", 0), ("gelu", 0), ("gelu", 1)])
def test_an_epilogue_quantises_as_the_reference_does(activation, tile, dtype):
    """Quantising in another place, or not at all, would leave an error of 3%."""
    workload = Workload(1101, (1024, 2432, 896), activation, dtype=dtype)
    assert 0 < checked(case_on(workload, "pipeline", 2, tile=block_tiles(1)[tile])).error < 0.015


@pytest.mark.parametrize("strategy", ["pipeline", "tp"])
def test_layers_with_fixed_scales(strategy):
    workload = small_decoder(TOKENS, hidden=512, width=1024, head_dim=128, dtype="fp8")
    assert checked(case_on(workload, strategy, 2)).verified


@each_type
def test_layers_in_wide_tiles(dtype):
    workload = small_decoder(TOKENS, hidden=512, width=1024, head_dim=128, head_norm=True, dtype=dtype)
    assert checked(case_on(workload, "pipeline", 8, split="interleaved", band=5)).verified


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A folder as Qwen 3 publishes them, its model in FP32, and one that also quantises activations."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from safetensors.torch import save_file

    torch.manual_seed(0)
    folder, config = tmp_path_factory.mktemp("qwen"), transformers.Qwen3Config(**QWEN_3)
    with torch.device("cuda"):
        model = transformers.Qwen3ForCausalLM(config).requires_grad_(False)
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    for name, weight in model.named_parameters():
        weight.copy_(tensors[name])  # Casting the whole model would round its rotary frequencies too.
        if name.endswith("proj.weight"):
            blocks = weight.view(len(weight) // 128, 128, -1, 128)
            blocks *= 2 ** torch.rand_like(blocks[:, :1, :, :1]).mul(2).sub(1)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            values = (blocks / scales).to(torch.float8_e4m3fn)
            blocks.copy_(values.float() * scales)
            tensors |= {name: values.view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    stated = {"quantization_config": QUANTISATION | {"weight_block_size": [128, 128]}}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | stated))
    quantising = copy.deepcopy(model)
    for name, module in quantising.named_modules():
        if name.endswith("proj"):
            module.register_forward_pre_hook(quantise_input)
    return folder, model, quantising


def quantise_input(_, inputs):
    """A hook for a linear layer of transformers."""
    import torch

    blocks = inputs[0].unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_with_block_scales_through_every_strategy(qwen, strategy, devices):
    """Any rounding tips some FP8 values, and that grows from layer to layer. So the first is held closest."""
    torch, (folder, exact, quantising) = pytest.importorskip("torch"), qwen
    case = case_on(load_model(folder, TOKENS, scope="model"), strategy, devices)
    assert case.workload.dtype == "fp8_block" and checked(case, folder).verified
    model = prepare_model(case, folder)
    for tokens in (TOKENS, 130):
        ids = torch.randint(2000, (1, tokens), generator=torch.Generator().manual_seed(0)).cuda()
        ours, theirs, logits = model(ids), quantising(ids), exact(ids).logits[0, -1]
        first = theirs.past_key_values.layers[0]
        pairs = (ours.keys[0], first.keys[0]), (ours.values[0], first.values[0])
        cache_errors = [float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs]
        logits_ratio = float((ours.logits - logits).norm() / (theirs.logits[0, -1] - logits).norm())
        print(f"{tokens} tokens: {logits_ratio=:.3f} {cache_errors=}")
        assert logits_ratio < 1.5 and max(cache_errors) < 0.02
