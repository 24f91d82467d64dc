"""Checkpoints as users leave them give the logits that transformers gives for the same folder."""

import json
import shutil

import numpy as np
import pytest

from ctaflow.runtime import load_weights
from ctaflow.runtime.weights.parameters import make_parameters
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.quantise import fetch_widened
from ctaflow.sim.inputs.models import load_model

from ..stand_in import StandIn
from ..support import error, make_case

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

IDS = list(range(3, 40))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"


def make_model(seed=0, width=64, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width // 2, "head_dim": width // 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=96, num_hidden_layers=2, initializer_range=width**-0.5, **sizes | heads | settings
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def edit_tensors(file, change):
    """`change` gives tensors to add, and None for those to remove."""
    tensors = safetensors.load_file(file) | change
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    safetensors.save_file(kept, file, {"format": "pt"})


def edit_json(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0, -1].double().numpy()


@pytest.fixture
def our_logits(model_on_stand_in):
    def run(folder, weights=None, strategy="tp"):
        case = make_case(load_model(folder, len(IDS), scope="model"), strategy, 2)
        return model_on_stand_in(case, weights or folder)(IDS).logits

    return run


@pytest.mark.parametrize("strategy", ["tp", "microbatch"])
@pytest.mark.parametrize("stored", ["the embedding", "the head", "equal ones", "different ones"])
def test_tied_embeddings(tmp_path, our_logits, stored, strategy):
    model = make_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    table = model.lm_head.weight.detach()
    change = {
        "the embedding": {},
        "the head": {EMBEDDING: None, HEAD: table},
        "equal ones": {HEAD: table},
        "different ones": {HEAD: table.flip(0)},
    }[stored]
    edit_tensors(tmp_path / "model.safetensors", change)
    for weights in (tmp_path, safetensors.load_file(tmp_path / "model.safetensors")):
        assert error(our_logits(tmp_path, weights, strategy), their_logits(tmp_path)) < 0.03


def test_an_untied_model_does_not_borrow_its_embedding_for_a_missing_head(tmp_path, our_logits):
    make_model().save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {HEAD: None})
    with pytest.raises(InputError, match=r"lacks 1 .* lm_head\.weight"):
        our_logits(tmp_path)


@pytest.mark.parametrize("old_shards", ["kept", "deleted"])
def test_a_single_file_overrules_the_index_of_an_earlier_save(tmp_path, our_logits, old_shards):
    folder, new = tmp_path / "old", make_model(seed=1)
    make_model().save_pretrained(folder, max_shard_size="60KB")
    new.save_pretrained(tmp_path / "new")
    for shard in folder.glob("model-*") if old_shards == "deleted" else ():
        shard.unlink()
    shutil.copy(tmp_path / "new" / "model.safetensors", folder)
    assert (folder / INDEX).exists()
    assert error(our_logits(folder), their_logits(folder)) < 0.03
    down = load_weights(folder, 1, load_model(folder)).layers[1].weight
    assert (down.astype(float) == new.model.layers[1].mlp.down_proj.weight.detach().double().numpy()).all()


@pytest.mark.parametrize("fault", ["an unlisted head", "a listed head that is gone", "wrong shards"])
def test_the_shards_overrule_their_index(tmp_path, our_logits, fault):
    model = make_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    homes = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    if fault == "an unlisted head":
        edit_tensors(tmp_path / homes[EMBEDDING], {HEAD: -model.lm_head.weight.detach()})
    elif fault == "wrong shards":
        homes = dict(zip(homes, reversed(homes.values()), strict=True))
    else:
        homes[HEAD] = homes[EMBEDDING]
    edit_json(tmp_path / INDEX, lambda index: index | {"weight_map": homes})
    assert error(our_logits(tmp_path), their_logits(tmp_path)) < 0.03


def test_another_file_is_read_if_the_config_or_the_caller_names_it(tmp_path, our_logits):
    make_model().save_pretrained(tmp_path)
    safetensors.save_file(make_model(seed=1).state_dict(), tmp_path / "tuned.safetensors", {"format": "pt"})
    named_by_caller = our_logits(tmp_path, tmp_path / "tuned.safetensors")
    edit_json(tmp_path / "config.json", lambda config: config | {"transformers_weights": "tuned.safetensors"})
    for ours in (named_by_caller, our_logits(tmp_path)):
        assert error(ours, their_logits(tmp_path)) < 0.03


def test_an_adapter_is_not_ignored(tmp_path, our_logits):
    make_model().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match="PEFT adapter"):
        our_logits(tmp_path)


def test_weights_that_are_stored_twice_are_refused(tmp_path, our_logits):
    make_model().save_pretrained(tmp_path)
    edit_tensors(
        tmp_path / "model.safetensors", {"model.layers.1.mlp.gate_up_proj.weight": torch.ones(192, 64)}
    )
    with pytest.raises(InputError, match=r"same weights in .*gate_up_proj"):
        our_logits(tmp_path)


def save_compressed(folder, **changes):
    """Saves a model in compressed-tensors' FP8_BLOCK scheme, with scales that differ from block to block."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors import quantization

    # Larger heads would go to our own attention kernel, which the stand-in doesn't compute.
    model = make_model(width=256, head_dim=32, num_attention_heads=8, num_key_value_heads=8)
    scheme = quantization.preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data = (1 + 3 * torch.rand_like(parameter)) / 1500
        elif name.endswith("zero_point"):
            parameter.data = torch.zeros_like(parameter)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def test_block_scales_of_compressed_tensors(tmp_path, our_logits):
    save_compressed(tmp_path)
    workload = load_model(tmp_path, scope="model")
    assert workload.dtype == "fp8_block"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        logits = theirs(torch.tensor([IDS])).logits[0, -1].double().numpy()  # This also decompresses it.
    parameters, state = make_parameters(StandIn(), workload, tmp_path), theirs.state_dict()
    matrices = [weight for name, weight in workload.graph.weights.items() if name.endswith("proj.weight")]
    assert len(matrices) == 14
    for matrix in matrices:
        ours = fetch_widened(matrix, lambda weight: parameters.vector([weight]))
        assert np.allclose(ours, state[matrix.name].float().numpy(), rtol=2**-7, atol=0)
    # Both round their activations to FP8, and BF16 rounding before that tips some values differently.
    assert error(our_logits(tmp_path), logits) < 0.15


def test_blocks_of_another_size_are_refused(tmp_path, our_logits):
    save_compressed(tmp_path, block_structure=[64, 128])
    with pytest.raises(InputError, match="each block of 128 x 128"):
        our_logits(tmp_path)
