"""The NumPy references of the newer kinds of attention, beside transformers' own modules."""

from itertools import dropwhile, takewhile

import numpy as np
import pytest

from ctaflow.sim import Workload
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.elementwise import Add, Norm
from ctaflow.sim.graph.node import evaluate

from .test_decoders_against_transformers import small, their_config, torch, transformers

TOKENS = 70
LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
SPARSE = {
    "index_topk": 9,
    "index_n_heads": 16,
    "index_head_dim": 24,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 8,
}
SPARSE |= {"qk_nope_head_dim": 16, "v_head_dim": 24, "rms_norm_eps": 1e-6, "first_k_dense_replace": 8}
FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def as_qwen(weights, heads):
    """Cuts the merged projections into ours, and adds the 1 that Qwen's head norms leave out."""
    if "q_proj.weight" in weights:
        both = weights.pop("q_proj.weight").reshape(heads.heads, 2, heads.head_dim, -1)
        weights["q_proj.weight"], weights["q_gate_proj.weight"] = (np.vstack(both[:, i]) for i in (0, 1))
        return weights | {name: 1 + weights[name] for name in ("q_norm.weight", "k_norm.weight")}
    keys, group = heads.key_heads * heads.key_dim, heads.heads // heads.key_heads
    merged = {"in_proj_qkv.weight": ("in_proj_{}.weight", "qkv", 1, [keys, 2 * keys])}
    merged["conv1d.weight"] = ("conv1d.{}", "qkv", 1, [keys, 2 * keys])
    edges = np.cumsum([heads.key_dim, heads.key_dim, group * heads.value_dim])
    merged["in_proj_qkvz.weight"] = ("in_proj_{}.weight", "qkvz", heads.key_heads, edges)
    merged["in_proj_ba.weight"] = ("in_proj_{}.weight", "ba", heads.key_heads, [group])
    for name in merged.keys() & weights.keys():
        (ours, parts, groups, cuts), whole = merged[name], weights.pop(name)
        pieces = np.split(whole.reshape(groups, len(whole) // groups, -1), cuts, axis=1)
        weights |= {ours.format(part): np.vstack(piece) for part, piece in zip(parts, pieces, strict=True)}
    return weights


def unpaired(matrix, heads, start):
    """Reorders each head's 8 rotary rows from neighbouring pairs to two halves, which keeps every score."""
    by_head = matrix.reshape(heads, len(matrix) // heads, -1)
    by_head[:, start : start + 8] = by_head[:, start + np.r_[0:8:2, 1:8:2]]


def as_deepseek(weights, heads):
    unpaired(weights["q_b_proj.weight"], heads.heads, heads.plain_dim)
    unpaired(weights["kv_a_proj_with_mqa.weight"], 1, heads.kv_rank)
    return weights


def as_glm(weights, heads):
    unpaired(weights["indexer.wq_b.weight"], heads.indexer.heads, 0)
    for name in ("wk.weight", "k_norm.weight", "k_norm.bias"):
        unpaired(weights[f"indexer.{name}"], 1, 0)
    return as_deepseek(weights, heads)


FAMILIES = {
    "qwen3_5": (LINEAR | {"attention_bias": False}, as_qwen),
    "qwen3_next": (LINEAR | FEW_EXPERTS | {"attention_bias": False}, as_qwen),
    "deepseek_v32": (SPARSE, as_deepseek),
    "glm_moe_dsa": (SPARSE, as_glm),
    "gemma4": ({}, None),
    "minimax_m2": ({"rotary_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "olmoe": ({"num_experts": 4, "num_experts_per_tok": 2}, None),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layers_attention_gives_the_same_output(decoder_of, tmp_path, family):
    changes, converted = FAMILIES[family]
    config = small(family, switched=True) | changes | {"num_hidden_layers": 4}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(their_config(config, tmp_path)).eval()
    for value in model.parameters():
        value.data = torch.randn_like(value) / (8 if value.ndim == 2 else 2)
    modules, seen = [getattr(each, "linear_attn", None) or each.self_attn for each in model.layers], []

    def record(module, args, named, result):
        seen.append(
            (args[0] if args else named["hidden_states"], result[0] if isinstance(result, tuple) else result)
        )

    for module in modules:
        module.register_forward_hook(record, with_kwargs=True)
    with torch.no_grad():
        model(torch.arange(1, TOKENS + 1)[None], use_cache=False)

    decoder, _ = decoder_of(config)
    blocks = Workload(scope="model", decoder=decoder, blocks=4).graph.blocks
    for block, layer, module, (x, y) in zip(blocks, decoder.layers, modules, seen, strict=True):
        weights = {name: value.double().numpy() for name, value in module.state_dict().items()}
        weights = converted(weights, layer.attention) if converted else weights
        after_norm = dropwhile(lambda node: isinstance(node, Norm), block)
        nodes = list(takewhile(lambda node: not isinstance(node, Add | Norm), after_norm))
        stored = {
            weight.name: weights.pop(weight.name.split(".", 4)[4])
            for node in nodes
            for weight in node.weights
        }
        assert not weights
        given = {"normed": x[0].double().numpy()}
        ours = evaluate(
            nodes, given, lambda weight, stored=stored: stored[weight.name][weight.slices], Span(0, TOKENS)
        )
        np.testing.assert_allclose(ours["update"], y[0], atol=2e-4, rtol=1e-4)
