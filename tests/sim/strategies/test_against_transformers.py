"""Every strategy's plans, executed with NumPy on the weights of transformers' models, against those."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ctaflow.sim import Case, Settings, System, load_model
from ctaflow.sim.strategies import STRATEGIES, candidates, make_plan

from ...interpreter import Interpreter

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 328, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA_3_ROPE | {"original_max_position_embeddings": 64}, "rope_theta": 5e5},
    "mistral": {"sliding_window": 40},
    "qwen2": {"sliding_window": 40, "use_sliding_window": False, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128},
    "phi3": {"partial_rotary_factor": 0.75},
}
LATENT = {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 3, "rope_interleave": False}
WITH_A_PAST = {"llama": FAMILIES["llama"], "mistral": FAMILIES["mistral"], "deepseek_v3": LATENT}


def weights_of(model):
    """By our names. Phi stores the projections of one input as one matrix."""
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    for name, value in list(weights.items()):
        if "gate_up" in name:
            weights |= zip(
                (name.replace("gate_up", n) for n in ("gate", "up")), np.split(value, 2), strict=True
            )
        elif "qkv" in name:
            queries, rest = np.split(value, [model.config.hidden_size])
            weights |= zip(
                (name.replace("qkv", n) for n in "qkv"), (queries, *np.split(rest, 2)), strict=True
            )
    return weights


class Expected:
    def __init__(self, model, config, ids):
        self.ids, self.weights = np.array(ids)[:, None], weights_of(model)
        self.workload = load_model(config, len(ids), scope="model")
        with torch.no_grad():
            result = model(torch.tensor([ids]), use_cache=True, logits_to_keep=1)
        self.logits = result.logits[0].numpy()
        sides = (side for layer in result.past_key_values.layers for side in (layer.keys, layer.values))
        self.cache = [side[0].transpose(0, 1).flatten(1).numpy() for side in sides]

    def check(self, strategy, tolerance):
        """On four devices, in more than one chunk or band. Returns our logits."""
        settings = Settings(strategy, chunk_rows=128, band=1)
        case = candidates(Case(self.workload, System(name="test"), devices=4, settings=settings))[0]
        run = Interpreter(
            make_plan(case), self.ids, lambda w: self.weights[w.name][w.slices], np.float32
        ).run()
        graph = self.workload.graph
        for tensor, theirs in zip((graph.output, *graph.cache), (self.logits, *self.cache), strict=True):
            ours = run.whole(tensor)[-len(theirs) :]  # They drop the rows that have left a window.
            np.testing.assert_allclose(ours, theirs, atol=tolerance, err_msg=tensor.name)
        return run.whole(graph.output)


def random_model(folder, family, fields):
    config = folder / "config.json"
    config.write_text(json.dumps({"model_type": family, **SMALL, **fields}))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config))
    for value in model.parameters():
        value.data = torch.randn_like(value) / (16 if value.ndim == 2 else 1)
    return model.eval(), config


@pytest.fixture(scope="module", params=FAMILIES)
def small(request, tmp_path_factory):
    model, config = random_model(
        tmp_path_factory.mktemp(request.param), request.param, FAMILIES[request.param]
    )
    return Expected(model, config, torch.randint(96, (150,)).tolist())


class ExpectedBatch:
    """Three requests that continue from transformers' own cache of their first tokens."""

    def __init__(self, model, config, tokens=130, cached=70, requests=3):
        self.weights, ids = weights_of(model), torch.randint(96, (requests, tokens))
        self.workload = replace(load_model(config, tokens, scope="model"), cached=cached, requests=requests)
        self.new_ids = ids[:, cached:].reshape(-1, 1).numpy()
        with torch.no_grad():
            # A cache made with no config keeps the tokens that have left a window.
            model(ids[:, :cached], None, None, cache := transformers.DynamicCache())
            sides = (side for layer in cache.layers for side in (layer.keys, layer.values))
            names = (tensor.name for tensor in self.workload.graph.cache)
            self.past = {
                n: side.transpose(1, 2).flatten(2).numpy() for n, side in zip(names, sides, strict=True)
            }
            self.logits = model(ids[:, cached:], None, None, cache, logits_to_keep=1).logits[:, 0].numpy()


@pytest.fixture(scope="module", params=WITH_A_PAST)
def batch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return ExpectedBatch(*random_model(folder, request.param, WITH_A_PAST[request.param]))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_requests_with_a_past_give_the_same_logits(batch, strategy):
    groups = 2 if strategy in ("microbatch", "context", "dp_attention") else None
    settings = Settings(strategy, groups=groups, chunk_rows=128, band=1)
    plan = make_plan(candidates(Case(batch.workload, System(name="test"), devices=4, settings=settings))[0])
    run = Interpreter(
        plan, batch.new_ids, lambda w: batch.weights[w.name][w.slices], np.float32, batch.past
    ).run()
    np.testing.assert_allclose(run.whole(batch.workload.graph.output), batch.logits, atol=5e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_small_model_gives_the_same_logits_and_cache(small, strategy):
    small.check(strategy, tolerance=5e-4)


@pytest.mark.exhaustive
def test_a_real_model_gives_the_same_next_token():
    hub = pytest.importorskip("huggingface_hub")
    try:
        config = hub.hf_hub_download(REAL_MODEL, "config.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    except OSError as reason:
        pytest.skip(f"needs {REAL_MODEL} from the hub: {reason}")
    filler = " ".join(f"Day {day} was quiet, and nothing happened." for day in range(12))
    ids = tokenizer(f"The password is lantern. {filler} The password is")["input_ids"]
    assert len(ids) > 128
    expected = Expected(model, config, ids)
    assert tokenizer.decode(expected.logits.argmax()) == " lantern", "the token depends on the first band"
    for strategy in STRATEGIES:
        assert expected.check(strategy, tolerance=2e-3).argmax() == expected.logits.argmax(), strategy
