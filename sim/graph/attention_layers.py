"""Builds the nodes of each kind of attention, from the normed input to the output projection."""

from dataclasses import replace
from math import gcd

from ctaflow.sim.graph.attention import Attention, HeadSquares, OutputGate, Rotary
from ctaflow.sim.graph.decoder_spec import DeltaHeads, GroupedHeads, Heads, LatentHeads
from ctaflow.sim.graph.delta_rule import DeltaRule, GatedNorm, ShortConvolution
from ctaflow.sim.graph.latent import LatentAttention, Latents
from ctaflow.sim.graph.sparse import IndexKeys, KeyPicks, SparseAttention
from ctaflow.sim.graph.sublayer import Sublayer
from ctaflow.sim.graph.tensors import FP32, INT32, Axis, ElementType, Part, Tensor


def add_attention(sub: Sublayer, layer: str, heads: Heads, x: Tensor, y: Tensor) -> None:
    if isinstance(heads, GroupedHeads):
        _grouped(sub, f"{layer}.self_attn", heads, x, y)
    elif isinstance(heads, LatentHeads):
        _latent(sub, f"{layer}.self_attn", heads, x, y)
    else:
        _delta(sub, f"{layer}.linear_attn", heads, x, y)


def _grouped(sub: Sublayer, name: str, heads: GroupedHeads, x: Tensor, y: Tensor) -> None:
    group, size, dtype = heads.heads // heads.kv_heads, heads.head_dim, sub.cache_type
    axis = _heads_axis(heads.heads, group, sub.coarsest(f"{name}.q_proj", f"{name}.o_proj"), size)
    k, v = (Part(f"{name}.{part}", size, group) for part in ("k_proj", "v_proj"))
    q, gate = (Part(f"{name}.{part}", size) for part in ("q_proj", "q_gate_proj"))
    # Keys and values come first, so that a head's tiles can start as soon as its queries exist.
    qkv = Tensor("qkv", axis, parts=(k, *[v] * (not heads.keys_are_values), q, *[gate] * heads.output_gate))
    keys, values = (Tensor(f"{part.name} cache", axis, dtype, (part,), cached=True) for part in (k, v))
    queries, attended = Tensor("queries", axis, dtype, (q,)), Tensor("attended", axis, parts=(q,))
    squares = (Tensor("head squares", Axis("keys and queries", 2), FP32),) * heads.joint_norm

    sub.linear(f"{name}.qkv_proj", x, qkv, bias=heads.qkv_bias)
    if squares:
        sub.add(HeadSquares(name=f"{name}.squares", inputs=(qkv,), outputs=squares))
    outputs = keys, values, queries
    sub.add(Rotary(name=name, inputs=(qkv, *squares), outputs=outputs, heads=heads, epsilon=sub.epsilon))
    sub.add(
        Attention(
            name=f"{name}.attention",
            inputs=(queries, keys, values),
            outputs=(attended,),
            scale=heads.scale,
            window=heads.window,
            chunked=heads.chunked,
        )
    )
    if heads.output_gate:
        gated = replace(attended, name="gated")
        sub.add(OutputGate(name=f"{name}.gate", inputs=(attended, qkv), outputs=(gated,)))
        attended = gated
    sub.projection(f"{name}.o_proj", attended, y, bias=heads.output_bias)


def _latent(sub: Sublayer, name: str, heads: LatentHeads, x: Tensor, y: Tensor) -> None:
    """Every shard computes and caches the latents, and runs any indexer. Only the rest is cut by heads."""
    to_queries, to_keys = f"{name}.{'q_b_proj' if heads.query_rank else 'q_proj'}", f"{name}.kv_b_proj"
    query_dim, indexer = heads.plain_dim + heads.rope_dim, heads.indexer
    sizes = query_dim, heads.value_dim, heads.plain_dim + heads.value_dim
    axis = _heads_axis(heads.heads, 1, sub.coarsest(to_queries, to_keys, f"{name}.o_proj"), *sizes)
    widths = {"kv_a_proj_with_mqa": heads.kv_rank + heads.rope_dim, "q_a_proj": heads.query_rank}
    widths |= {"indexer.wk": indexer.head_dim, "indexer.weights_proj": indexer.heads} if indexer else {}
    parts = tuple(Part(f"{name}.{part}", width) for part, width in widths.items() if width)
    compressed = Tensor("compressed", Axis("compressed", 1), parts=parts)
    cache = tuple(
        Tensor(f"{name}.{part} cache", Axis(part, width), sub.cache_type, cached=True)
        for part, width in (("latent", heads.kv_rank), ("key", heads.rope_dim))
    )
    latent_query = [Tensor("latent query", Axis("latent query", rank)) for rank in [heads.query_rank] if rank]
    queries = Tensor("queries", axis, parts=(Part(to_queries, query_dim),))
    attended = Tensor("attended", axis, parts=(Part(width=heads.value_dim),))

    sub.linear(f"{name}.a_proj", x, compressed)
    outputs = *cache, *latent_query
    sub.add(Latents(name=name, inputs=(compressed,), outputs=outputs, shape=heads, epsilon=sub.epsilon))
    sub.linear(to_queries, latent_query[0] if latent_query else x, queries)
    picks = [_picks(sub, f"{name}.indexer", heads, compressed, *latent_query)] if indexer else []
    sub.add(
        (SparseAttention if indexer else LatentAttention)(
            name=name,
            inputs=(queries, *cache, *picks),
            outputs=(attended,),
            scale=heads.scale,
            shape=heads,
            expansion_type=sub.type_of(to_keys),
        )
    )
    sub.projection(f"{name}.o_proj", attended, y)


def _picks(sub: Sublayer, name: str, heads: LatentHeads, compressed: Tensor, latent_query: Tensor) -> Tensor:
    """Adds the indexer, and returns the tensor with the positions that it picks for each query."""
    assert heads.indexer is not None
    size = heads.indexer.head_dim
    fp8_with_a_scale = ElementType("fp8 and a scale", 1 + FP32.itemsize / size)
    keys = Tensor(f"{name}.key cache", Axis("index key", size), fp8_with_a_scale, cached=True)
    queries = Tensor("index queries", Axis("index queries", heads.indexer.heads * size))
    picks = Tensor("picks", Axis("picks", heads.indexer.top_k), INT32)

    sub.add(IndexKeys(name=f"{name}.k_norm", inputs=(compressed,), outputs=(keys,), rope=heads.rope))
    sub.projection(f"{name}.wq_b", latent_query, queries)
    sub.add(KeyPicks(name=name, inputs=(queries, keys, compressed), outputs=(picks,), rope=heads.rope))
    return picks


def _delta(sub: Sublayer, name: str, heads: DeltaHeads, x: Tensor, y: Tensor) -> None:
    """One GEMM makes the queries, keys, values and gate, and each head's two rates, `b` and `a`."""
    group, dtype = heads.heads // heads.key_heads, sub.coarsest(f"{name}.in_proj_v", f"{name}.out_proj")
    axis = _heads_axis(heads.heads, group, dtype, heads.key_dim, heads.value_dim)
    q, k = (Part(f"{name}.in_proj_{part}", heads.key_dim, group) for part in "qk")
    v, z = (Part(f"{name}.in_proj_{part}", heads.value_dim) for part in "vz")
    b, a = (Part(f"{name}.in_proj_{part}") for part in "ba")
    projected = Tensor("projected", axis, parts=(q, k, v, z, b, a))
    convolved = Tensor("convolved", axis, parts=(q, k, v))
    attended, gated = (Tensor(each, axis, parts=(v,)) for each in ("attended", "gated"))

    sub.linear(f"{name}.in_proj", x, projected)
    sub.add(
        ShortConvolution(name=f"{name}.conv1d", inputs=(projected,), outputs=(convolved,), taps=heads.taps)
    )
    sub.add(DeltaRule(name=name, inputs=(convolved, projected), outputs=(attended,)))
    sub.add(
        GatedNorm(name=f"{name}.norm", inputs=(attended, projected), outputs=(gated,), epsilon=sub.epsilon)
    )
    sub.projection(f"{name}.out_proj", gated, y)


def _heads_axis(heads: int, group: int, dtype: ElementType, *sizes: int) -> Axis:
    """Returns the axis of the heads. Heads of these `sizes` that share a block of scales aren't parted."""
    together = dtype.block // gcd(dtype.block, *sizes) if dtype.block else 1
    return Axis("heads", heads, step=1 if together == 1 else together * group, group=together * group)
