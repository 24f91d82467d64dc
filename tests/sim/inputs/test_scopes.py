"""Which layers a scope times, and the note on a prompt that is longer than the config allows."""

from dataclasses import replace

import pytest

from ctaflow.sim import Case, Settings, load_model, load_system, predict
from ctaflow.sim.graph.experts import Experts

LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 4096,
}
ORIGINAL = "original_max_position_embeddings"


def layers_in_graph(workload):
    return [int(block[0].name.split(".")[2]) for block in workload.graph.blocks]


@pytest.mark.parametrize(
    ("name", "index", "kind"),
    [
        ("kimi-k2", 1, "latent attention and experts"),
        ("deepseek-v3", 3, "latent attention and experts"),
        ("glm-4.5", 3, "full attention and experts"),
        ("gemma-3-27b", 0, "sliding-window attention and a dense MLP"),
        ("gpt-oss-20b", 0, "sliding-window attention and experts"),
        ("llama-4-maverick", 0, "chunked attention and a dense MLP"),
    ],
)
def test_one_layer_is_of_the_commonest_kind_and_a_note_says_which(name, index, kind):
    workload = load_model(name, 1024, scope="layer")
    assert layers_in_graph(workload) == [index]
    assert any(isinstance(node, Experts) for node in workload.graph.blocks[0]) == kind.endswith("experts")
    assert f"Layer {index} is timed, which has {kind}, the commonest kind" in workload.notes[-1]


@pytest.mark.parametrize(("blocks", "first"), [(4, 3), (58, 3), (60, 1), (61, 0)])
def test_several_layers_start_at_the_commonest_kind_if_they_fit(blocks, first):
    workload = replace(load_model("deepseek-v3", 1024, scope="layer"), blocks=blocks)
    assert layers_in_graph(workload) == list(range(first, first + blocks))
    assert (f"Layers {first} to {first + blocks - 1} are timed" in workload.notes[-1]) == (blocks < 61)


def test_a_model_of_one_kind_and_a_whole_model_need_no_note():
    assert load_model("llama-3.1-8b", scope="layer").caveats == ()
    assert load_model("kimi-k2", scope="model").caveats == ()


def test_the_note_on_a_long_prompt_follows_the_tokens():
    short = load_model("llama-2-7b", 4096, scope="layer")
    long = replace(short, tokens=4097)
    assert (short.caveats, replace(long, tokens=4096).notes) == ((), short.notes)
    assert "the 4,096 tokens that the model's config allows" in long.notes[-1]
    case = Case(long, load_system("hgx-h200"), devices=1, settings=Settings("single"))
    assert long.notes[-1] in predict(case, engine="analytic").notes


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        (None, 4096),
        ({"type": "linear", "factor": 4}, 16384),
        ({"type": "dynamic", "factor": 2}, 8192),
        ({"type": "yarn", "factor": 4, ORIGINAL: 4096}, 16384),
        ({"type": "yarn", "factor": 4, ORIGINAL: 1024}, 4096),
        ({"type": "longrope", "factor": 4, ORIGINAL: 1024, "short_factor": [1] * 32}, 4096),
    ],
)
def test_the_limit_counts_rope_scaling_once(decoder_of, scaling, limit):
    assert decoder_of(LLAMA | {"rope_scaling": scaling})[0].max_tokens == limit


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gemma-3-27b", "gpt-oss-120b", "kimi-k2"])
def test_a_stated_limit_that_includes_its_scaling_stands(name):
    assert load_model(name, scope="model").decoder.max_tokens == 131072


def test_a_config_that_states_no_limit_has_none(decoder_of):
    config = {key: value for key, value in LLAMA.items() if key != "max_position_embeddings"}
    assert decoder_of(config)[0].max_tokens is None
