"""The Graph of a decoder's layers, or of its whole prefill. Weights are named as in transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.attention import Attention, Rotary
from ctaflow.sim.graph.decoder_spec import Decoder, DenseMlp, GroupedHeads
from ctaflow.sim.graph.elementwise import GATED, Activation, Add, Norm
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.linear import Bias, Embedding, Linear
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import INT32, Axis, Part, Tensor

_EMBEDDING = "model.embed_tokens"


@lru_cache(maxsize=64)
def decoder_graph(decoder: Decoder, layers: int, *, whole: bool) -> Graph:
    """Its first `layers`. If `whole`, they run from token ids to the last token's logits."""
    hidden = Tensor("hidden", Axis("hidden", decoder.hidden))
    first = hidden if whole else replace(hidden, name="input")
    blocks = tuple(tuple(_layer(decoder, index, hidden if index else first)) for index in range(layers))
    if not whole:
        return Graph(blocks)

    vocabulary = Axis("vocabulary", decoder.vocabulary)
    ids, last = Tensor("input", Axis("id", 1), INT32), replace(hidden, name="last token", last_row=True)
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


def _layer(decoder: Decoder, index: int, x: Tensor) -> Iterator[Node]:
    name, layer = f"model.layers.{index}", decoder.layers[index % len(decoder.layers)]
    normed, update, midway, result = (replace(x, name=n) for n in ("normed", "update", "midway", "hidden"))
    if not isinstance(layer.attention, GroupedHeads) or not isinstance(layer.mlp, DenseMlp):
        raise InputError("experts and latent attention are not modelled under this scope; use --scope mlp")

    yield _norm(decoder, f"{name}.input_layernorm", x, normed)
    yield from _grouped_attention(f"{name}.self_attn", layer.attention, decoder.epsilon, normed, update)
    if decoder.post_norms:
        yield _norm(decoder, f"{name}.attention_output_norm", update, update)
    yield Add(name=f"{name}.attention_residual", inputs=(update, x), outputs=(midway,))

    yield _norm(decoder, f"{name}.post_attention_layernorm", midway, normed)
    yield from _dense_mlp(f"{name}.mlp", layer.mlp, normed, update)
    if decoder.post_norms:
        yield _norm(decoder, f"{name}.mlp_output_norm", update, update)
    yield Add(name=f"{name}.mlp_residual", inputs=(update, midway), outputs=(result,))


def _grouped_attention(
    name: str, heads: GroupedHeads, epsilon: float, x: Tensor, y: Tensor
) -> Iterator[Node]:
    group = heads.heads // heads.kv_heads
    axis = Axis("heads", heads.heads, step=1, group=group)
    k, v = (Part(f"{name}.{part}", heads.head_dim, group) for part in ("k_proj", "v_proj"))
    q = Part(f"{name}.q_proj", heads.head_dim)
    # Keys and values come first, so that a head's tiles can start as soon as its queries exist.
    qkv = Tensor("qkv", axis, parts=(k, v, q))
    keys, values = (Tensor(f"{part.name} cache", axis, parts=(part,), cached=True) for part in (k, v))
    queries, attended = (Tensor(each, axis, parts=(q,)) for each in ("queries", "attended"))

    yield from _linear(f"{name}.qkv_proj", x, qkv, heads.qkv_bias)
    yield Rotary(name=name, inputs=(qkv,), outputs=(keys, values, queries), heads=heads, epsilon=epsilon)
    yield Attention(
        name=f"{name}.attention",
        inputs=(queries, keys, values),
        outputs=(attended,),
        scale=heads.scale,
        window=heads.window,
        chunked=heads.chunked,
    )
    yield from _linear(
        f"{name}.o_proj", attended, replace(y, parts=(Part(f"{name}.o_proj"),)), heads.output_bias
    )


def _dense_mlp(name: str, mlp: DenseMlp, x: Tensor, y: Tensor) -> Iterator[Node]:
    inner = Tensor("inner", Axis("inner", mlp.width))
    parts = ("gate_proj", "up_proj") if mlp.activation in GATED else ("up_proj",)
    product = replace(inner, name="product", parts=tuple(Part(f"{name}.{part}") for part in parts))

    yield from _linear(f"{name}.up_proj", x, product, mlp.bias)
    yield Activation(name=f"{name}.activation", inputs=(product,), outputs=(inner,), kind=mlp.activation)
    yield from _linear(f"{name}.down_proj", inner, replace(y, parts=(Part(f"{name}.down_proj"),)), mlp.bias)


def _linear(name: str, x: Tensor, y: Tensor, bias: bool) -> Iterator[Node]:
    yield Linear(name=name, inputs=(x,), outputs=(y,))
    if bias:
        yield Bias(name=f"{name}.bias", inputs=(y,), outputs=(y,))


def _norm(decoder: Decoder, name: str, x: Tensor, y: Tensor) -> Norm:
    return Norm(name=name, inputs=(x,), outputs=(y,), kind="rms", epsilon=decoder.epsilon)
