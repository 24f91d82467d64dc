"""The Graph of a decoder's layers, or of its whole prefill. Weights are named as in transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention_layers import add_attention
from ctaflow.sim.graph.decoder_spec import Decoder, DenseMlp, ExpertMlp
from ctaflow.sim.graph.elementwise import GATED, Activation, Add, Norm
from ctaflow.sim.graph.experts import Experts, Router, Routing, SharedGate
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.linear import Embedding, Linear
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.precision import Precision
from ctaflow.sim.graph.sublayer import Sublayer
from ctaflow.sim.graph.tensors import (
    BF16,
    FP32,
    INPUT,
    INT32,
    Axis,
    Part,
    Tensor,
)

_EMBEDDING = "model.embed_tokens"


@lru_cache(maxsize=64)
def decoder_graph(
    decoder: Decoder, layers: range, *, whole: bool, precision: Precision, routing: Routing
) -> Graph:
    """Returns the Graph of these layers. If `whole`, it runs from token ids to the last token's logits."""
    step = max(precision.applied(each).operand.step for each in decoder.linear_types)
    hidden = Tensor("hidden", Axis("hidden", decoder.hidden, step))
    first = hidden if whole else replace(hidden, name=INPUT)
    blocks = tuple(
        tuple(_layer(decoder, index, first if index == layers[0] else hidden, precision, routing))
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
            Linear(name="lm_head", inputs=(last,), outputs=(logits,), stored=(BF16,)),
        ),
    )


def _layer(decoder: Decoder, index: int, x: Tensor, precision: Precision, routing: Routing) -> Iterator[Node]:
    name, layer = f"model.layers.{index}", decoder.layers[index % len(decoder.layers)]
    normed, update, midway, result = (replace(x, name=n) for n in ("normed", "update", "midway", "hidden"))
    attention, mlp = (Sublayer(name, layer.types, precision, decoder.epsilon) for _ in range(2))
    add_attention(attention, name, layer.attention, normed, update)
    if isinstance(layer.mlp, DenseMlp):
        _dense_mlp(mlp, f"{name}.mlp", layer.mlp, normed, update)
    else:
        _expert_mlp(mlp, f"{name}.mlp", layer.mlp, normed, update, routing)

    yield _norm(decoder, f"{name}.input_layernorm", x, normed)
    yield from attention.nodes
    if decoder.post_norms:
        yield _norm(decoder, f"{name}.attention_output_norm", update, update)
    yield Add(name=f"{name}.attention_residual", inputs=(update, x), outputs=(midway,))

    yield _norm(decoder, f"{name}.post_attention_layernorm", midway, normed)
    yield from mlp.nodes
    if decoder.post_norms:
        yield _norm(decoder, f"{name}.mlp_output_norm", update, update)
    yield Add(name=f"{name}.mlp_residual", inputs=(update, midway), outputs=(result,))


def _up_projections(name: str, mlp: DenseMlp | ExpertMlp) -> list[str]:
    return [f"{name}.gate_proj"] * (mlp.activation in GATED) + [f"{name}.up_proj"]


def _dense_mlp(sub: Sublayer, name: str, mlp: DenseMlp, x: Tensor, y: Tensor, gate: str = "") -> None:
    """Adds a dense MLP. `gate` names the weight of a shared expert's gate, if it has one."""
    ups, down = _up_projections(name, mlp), f"{name}.down_proj"
    inner = Tensor("inner", Axis("inner", mlp.width, sub.coarsest(*ups, down).step))
    product = replace(inner, name="product", parts=tuple(map(Part, ups)))

    sub.linear(ups[-1], x, product, bias=mlp.bias)
    sub.add(Activation(name=f"{name}.activation", inputs=(product,), outputs=(inner,), kind=mlp.activation))
    if gate:
        sub.add(SharedGate(name=gate, inputs=(inner, x), outputs=(inner,)))
    sub.projection(down, inner, y, bias=mlp.bias)


def _expert_mlp(sub: Sublayer, name: str, mlp: ExpertMlp, x: Tensor, y: Tensor, routing: Routing) -> None:
    routes = Tensor("routes", Axis("routes", 2 * mlp.top_k), FP32)
    shared = (replace(y, name="shared update"),) if mlp.shared_width else ()
    types = [
        sub.type_of(each) for each in (*_up_projections(f"{name}.experts", mlp), f"{name}.experts.down_proj")
    ]

    narrow = sub.operand(f"{name}.experts", x, types[0].operand)
    sub.add(Router(name=f"{name}.gate", inputs=(x,), outputs=(routes,), mlp=mlp))
    for result in shared:
        dense = DenseMlp(width=mlp.shared_width, activation=mlp.activation)
        _dense_mlp(
            sub, f"{name}.shared_experts", dense, x, result, f"{name}.shared_expert_gate" * mlp.shared_gate
        )
    sub.add(
        Experts(
            name=f"{name}.experts",
            inputs=(*narrow, routes, *shared),
            outputs=(y,),
            mlp=mlp,
            stored=tuple(each.stored for each in types),
            routing=routing,
            own_experts=Span(0, mlp.experts),
            own_columns=Span(0, mlp.width),
        )
    )


def _norm(decoder: Decoder, name: str, x: Tensor, y: Tensor) -> Norm:
    return Norm(name=name, inputs=(x,), outputs=(y,), kind="rms", epsilon=decoder.epsilon)
