"""The Graph of a decoder's layers, or of its whole prefill. Weights are named as in transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import gcd

from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention, Rotary
from ctaflow.sim.graph.decoder_spec import Decoder, DenseMlp, ExpertMlp, GroupedHeads, LatentHeads
from ctaflow.sim.graph.elementwise import GATED, Activation, Add, Norm
from ctaflow.sim.graph.experts import Experts, Router, Routing
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.latent import LatentAttention, Latents
from ctaflow.sim.graph.linear import Bias, Embedding, Linear
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.quantise import Operand, operand
from ctaflow.sim.graph.tensors import (
    BF16,
    FP32,
    INPUT,
    INT32,
    OPERAND_TYPES,
    Axis,
    Dtype,
    ElementType,
    Part,
    Tensor,
)

_EMBEDDING = "model.embed_tokens"


@lru_cache(maxsize=64)
def decoder_graph(decoder: Decoder, layers: range, *, whole: bool, dtype: Dtype, routing: Routing) -> Graph:
    """Returns the Graph of these layers. If `whole`, it runs from token ids to the last token's logits."""
    of_experts = OPERAND_TYPES[dtype]
    of_others = BF16 if decoder.only_experts_quantised and dtype == decoder.dtype else of_experts
    hidden = Tensor("hidden", Axis("hidden", decoder.hidden, of_others.step))
    first = hidden if whole else replace(hidden, name=INPUT)
    blocks = tuple(
        tuple(_layer(decoder, index, first if index == layers[0] else hidden, of_others, of_experts, routing))
        for index in layers
    )
    if not whole:
        return Graph(blocks)

    vocabulary = Axis("vocabulary", decoder.vocabulary)
    ids, last = Tensor(INPUT, Axis("id", 1), INT32), replace(hidden, name="last token", last_row=True)
    logits = Tensor(
        "logits", vocabulary, parts=(Part(_EMBEDDING if decoder.tied else "lm_head"),), last_row=True
    )
    return Graph(
        blocks,
        head=(Embedding(name=_EMBEDDING, inputs=(ids,), outputs=(hidden,), vocabulary=decoder.vocabulary),),
        tail=(
            _norm(decoder, "model.norm", hidden, last),
            Linear(name="lm_head", inputs=(last,), outputs=(logits,)),
        ),
    )


def _layer(
    decoder: Decoder, index: int, x: Tensor, dtype: ElementType, of_experts: ElementType, routing: Routing
) -> Iterator[Node]:
    name, layer = f"model.layers.{index}", decoder.layers[index % len(decoder.layers)]
    normed, update, midway, result = (replace(x, name=n) for n in ("normed", "update", "midway", "hidden"))

    yield _norm(decoder, f"{name}.input_layernorm", x, normed)
    if isinstance(layer.attention, GroupedHeads):
        yield from _grouped(f"{name}.self_attn", layer.attention, decoder.epsilon, normed, update, dtype)
    else:
        yield from _latent(f"{name}.self_attn", layer.attention, decoder.epsilon, normed, update, dtype)
    if decoder.post_norms:
        yield _norm(decoder, f"{name}.attention_output_norm", update, update)
    yield Add(name=f"{name}.attention_residual", inputs=(update, x), outputs=(midway,))

    yield _norm(decoder, f"{name}.post_attention_layernorm", midway, normed)
    if isinstance(layer.mlp, DenseMlp):
        quantising, narrow = operand(f"{name}.mlp.up_proj", normed, dtype)
        yield from (*quantising, *_dense_mlp(f"{name}.mlp", layer.mlp, narrow, update))
    else:
        yield from _expert_mlp(f"{name}.mlp", layer.mlp, normed, update, of_experts, routing)
    if decoder.post_norms:
        yield _norm(decoder, f"{name}.mlp_output_norm", update, update)
    yield Add(name=f"{name}.mlp_residual", inputs=(update, midway), outputs=(result,))


def _grouped(
    name: str, heads: GroupedHeads, epsilon: float, x: Tensor, y: Tensor, dtype: ElementType
) -> Iterator[Node]:
    group = heads.heads // heads.kv_heads
    axis = _heads_axis(heads.heads, group, dtype, heads.head_dim)
    k, v = (Part(f"{name}.{part}", heads.head_dim, group) for part in ("k_proj", "v_proj"))
    q = Part(f"{name}.q_proj", heads.head_dim)
    # Keys and values come first, so that a head's tiles can start as soon as its queries exist.
    qkv = Tensor("qkv", axis, parts=(k, v, q))
    keys, values = (Tensor(f"{part.name} cache", axis, parts=(part,), cached=True) for part in (k, v))
    queries, attended = (Tensor(each, axis, parts=(q,)) for each in ("queries", "attended"))

    yield from _quantised_linear(f"{name}.qkv_proj", x, qkv, dtype, heads.qkv_bias)
    yield Rotary(name=name, inputs=(qkv,), outputs=(keys, values, queries), heads=heads, epsilon=epsilon)
    yield Attention(
        name=f"{name}.attention",
        inputs=(queries, keys, values),
        outputs=(attended,),
        scale=heads.scale,
        window=heads.window,
        chunked=heads.chunked,
    )
    yield from _quantised_linear(
        f"{name}.o_proj", attended, _made_by(name, "o_proj", y), dtype, heads.output_bias
    )


def _latent(
    name: str, heads: LatentHeads, epsilon: float, x: Tensor, y: Tensor, dtype: ElementType
) -> Iterator[Node]:
    """Yields latent attention. Every shard computes and caches the latents, and the rest is cut by heads."""
    query_dim, cached = heads.plain_dim + heads.rope_dim, heads.kv_rank + heads.rope_dim
    axis = _heads_axis(heads.heads, 1, dtype, query_dim, heads.value_dim, heads.plain_dim + heads.value_dim)
    widths = {"kv_a_proj_with_mqa": cached, "q_a_proj": heads.query_rank}
    parts = tuple(Part(f"{name}.{part}", width) for part, width in widths.items() if width)
    compressed = Tensor("compressed", Axis("compressed", 1), parts=parts)
    cache = tuple(
        Tensor(f"{name}.{part} cache", Axis(part, width), cached=True)
        for part, width in (("latent", heads.kv_rank), ("key", heads.rope_dim))
    )
    ranks = [heads.query_rank] if heads.query_rank else []
    latent_query = tuple(Tensor("latent query", Axis("latent query", rank)) for rank in ranks)
    to_queries = f"{name}.q_b_proj" if ranks else f"{name}.q_proj"
    queries = Tensor("queries", axis, parts=(Part(to_queries, query_dim),))
    attended = Tensor("attended", axis, parts=(Part(width=heads.value_dim),))

    quantising, narrow = operand(f"{name}.a_proj", x, dtype)
    yield from (*quantising, Linear(name=f"{name}.a_proj", inputs=narrow, outputs=(compressed,)))
    yield Latents(name=name, inputs=(compressed,), outputs=cache + latent_query, shape=heads, epsilon=epsilon)
    quantising, narrow = operand(to_queries, latent_query[0], dtype) if ranks else ((), narrow)
    yield from (*quantising, Linear(name=to_queries, inputs=narrow, outputs=(queries,)))
    yield LatentAttention(
        name=name, inputs=(queries, *cache), outputs=(attended,), scale=heads.scale, shape=heads, dtype=dtype
    )
    yield from _quantised_linear(f"{name}.o_proj", attended, _made_by(name, "o_proj", y), dtype, bias=False)


def _heads_axis(heads: int, group: int, dtype: ElementType, *sizes: int) -> Axis:
    """Returns the axis of the heads. Heads of these `sizes` that share a block of scales aren't parted."""
    together = dtype.block // gcd(dtype.block, *sizes) if dtype.block else 1
    return Axis("heads", heads, step=1 if together == 1 else together * group, group=together * group)


def _dense_mlp(name: str, mlp: DenseMlp, x: Operand, y: Tensor) -> Iterator[Node]:
    dtype = x[0].dtype
    inner = Tensor("inner", Axis("inner", mlp.width, dtype.step))
    parts = ("gate_proj", "up_proj") if mlp.activation in GATED else ("up_proj",)
    product = replace(inner, name="product", parts=tuple(Part(f"{name}.{part}") for part in parts))

    yield from _linear(f"{name}.up_proj", x, product, mlp.bias)
    yield Activation(name=f"{name}.activation", inputs=(product,), outputs=(inner,), kind=mlp.activation)
    yield from _quantised_linear(f"{name}.down_proj", inner, _made_by(name, "down_proj", y), dtype, mlp.bias)


def _expert_mlp(
    name: str, mlp: ExpertMlp, x: Tensor, y: Tensor, dtype: ElementType, routing: Routing
) -> Iterator[Node]:
    routes = Tensor("routes", Axis("routes", 2 * mlp.top_k), FP32)
    shared = (replace(y, name="shared update"),) if mlp.shared_width else ()

    quantising, narrow = operand(f"{name}.experts", x, dtype)
    yield from (*quantising, Router(name=f"{name}.gate", inputs=(x,), outputs=(routes,), mlp=mlp))
    for result in shared:
        dense = DenseMlp(width=mlp.shared_width, activation=mlp.activation)
        yield from _dense_mlp(f"{name}.shared_experts", dense, narrow, result)
    yield Experts(
        name=f"{name}.experts",
        inputs=(*narrow, routes, *shared),
        outputs=(y,),
        mlp=mlp,
        routing=routing,
        own_experts=Span(0, mlp.experts),
        own_columns=Span(0, mlp.width),
    )


def _made_by(module: str, projection: str, y: Tensor) -> Tensor:
    return replace(y, parts=(Part(f"{module}.{projection}"),))


def _quantised_linear(name: str, x: Tensor, y: Tensor, dtype: ElementType, bias: bool) -> Iterator[Node]:
    quantising, narrow = operand(name, x, dtype)
    yield from (*quantising, *_linear(name, narrow, y, bias))


def _linear(name: str, x: Operand, y: Tensor, bias: bool) -> Iterator[Node]:
    yield Linear(name=name, inputs=x, outputs=(y,))
    if bias:
        yield Bias(name=f"{name}.bias", inputs=(y,), outputs=(y,))


def _norm(decoder: Decoder, name: str, x: Tensor, y: Tensor) -> Norm:
    return Norm(name=name, inputs=(x,), outputs=(y,), kind="rms", epsilon=decoder.epsilon)
