"""What other tools get wrong about the shipped models, from the config through to the plan."""

from dataclasses import replace

import pytest

from ctaflow.sim import Case, Settings, load_model, load_system, predict
from ctaflow.sim.graph.attention import Attention
from ctaflow.sim.graph.experts import Experts
from ctaflow.sim.strategies import candidates, make_plan

H200 = load_system("hgx-h200")


def layer(model, **changes):
    return replace(load_model(model, 1024, scope="layer"), **changes)


def tp_plan(workload, devices, **settings):
    return make_plan(
        candidates(Case(workload, H200, devices=devices, settings=Settings("tp", **settings)))[0]
    )


def shards(plan, kind):
    return [node for op in plan.operations.values() if (node := op.node(kind))]


def cache_bytes(plan):
    return sum(
        plan.workload.rows * buffer.region().row_bytes for buffer in {region.buffer for region in plan.cache}
    )


def test_kv_heads_are_repeated_and_never_divided():
    whole, sharded = (tp_plan(layer("qwen3-235b-a22b"), devices) for devices in (1, 8))
    assert [(node.heads, node.kv_heads) for node in shards(sharded, Attention)] == [(8, 1)] * 8
    assert cache_bytes(sharded) == 2 * cache_bytes(whole) == 2 * 1024 * (2 * 4 * 128) * 2


@pytest.mark.parametrize(
    ("model", "devices", "heads"),
    [
        ("qwen2.5-7b", 8, [(4, 1), (3, 1)] * 4),
        ("phi-4", 4, [(12, 3), (8, 2)] * 2),
        ("phi-4", 8, [(8, 2), (4, 1), (4, 1), (4, 1)] * 2),
    ],
)
def test_heads_that_the_ranks_do_not_divide_get_uneven_shards(model, devices, heads):
    found = shards(tp_plan(layer(model), devices), Attention)
    assert [(node.heads, node.kv_heads) for node in found] == heads


def test_latent_attention_caches_one_vector_on_every_rank():
    assert cache_bytes(tp_plan(layer("deepseek-v3"), 1)) == 1024 * 576 * 2
    assert cache_bytes(tp_plan(layer("deepseek-v3"), 8)) == 8 * 1024 * 576 * 2


def test_a_window_saves_work_only_in_the_layers_that_have_one():
    def flop(model, layers):
        return layer(model, blocks=layers, tokens=32768).flop

    assert flop("gpt-oss-20b", 2) > 2.5 * flop("gpt-oss-20b", 1)
    assert 5 * flop("gemma-3-27b", 1) == flop("gemma-3-27b", 5) < flop("gemma-3-27b", 6) / 1.22


def test_no_shard_of_an_expert_breaks_a_block_of_scales():
    plan = tp_plan(layer("qwen3-235b-a22b-fp8"), 8, expert_split="width")
    assert sorted(node.own_columns.size for node in shards(plan, Experts)) == [128] * 4 + [256] * 4


@pytest.mark.parametrize("scope", ["mlp", "layer"])
@pytest.mark.parametrize(
    ("model", "dtype", "devices", "noted"),
    [
        ("qwen3-235b-a22b-fp8", "fp8", 8, True),
        ("qwen3-235b-a22b-fp8", "fp8", 4, False),
        ("qwen3-235b-a22b-fp8", "fp8_block", 8, False),
        ("qwen3-235b-a22b-fp8", "bf16", 8, False),
        ("qwen3-235b-a22b", "fp8", 8, False),
    ],
)
def test_a_shard_that_breaks_the_published_blocks_gets_a_note(scope, model, dtype, devices, noted):
    workload = replace(load_model(model, 1024, scope=scope), dtype=dtype)
    case = Case(workload, H200, devices=devices, settings=Settings("tp", expert_split="width"))
    notes = " ".join(predict(case, engine="analytic").notes)
    assert ("A shard of 192 breaks the blocks of 128" in notes) == noted
