"""A decoder's parameters, counted from its description alone."""

from ctaflow.sim.graph.decoder_spec import DeltaHeads, DenseMlp, LatentHeads


def parameters(decoder):
    hidden = decoder.hidden
    norms = (4 if decoder.post_norms else 2) * hidden
    layers = sum(
        norms + attention(layer.attention, hidden) + mlp(layer.mlp, hidden) for layer in decoder.layers
    )
    return layers + hidden + (1 if decoder.tied else 2) * decoder.vocabulary * hidden


def attention(part, hidden):
    if isinstance(part, DeltaHeads):
        values = part.heads * part.value_dim
        convolved = 2 * part.key_heads * part.key_dim + values
        rates = 2 * part.heads * (hidden + 1)
        return convolved * (hidden + part.taps) + 2 * values * hidden + rates + part.value_dim
    if isinstance(part, LatentHeads):
        queries = part.heads * (part.plain_dim + part.rope_dim)
        to_queries = part.query_rank * (hidden + 1 + queries) if part.query_rank else hidden * queries
        to_cache = hidden * (part.kv_rank + part.rope_dim) + part.kv_rank
        from_cache = part.kv_rank * part.heads * (part.plain_dim + part.value_dim)
        if index := part.indexer:
            to_queries += index.heads * (part.query_rank * index.head_dim + hidden) + index.head_dim * (
                hidden + 2
            )
        return to_queries + to_cache + from_cache + part.heads * part.value_dim * hidden
    projected = part.heads * (1 + part.output_gate) + part.kv_heads * (2 - part.keys_are_values)
    qkv = projected * part.head_dim * (hidden + part.qkv_bias)
    output = hidden * (part.heads * part.head_dim + part.output_bias)
    return (
        qkv + output + part.head_dim * (2 * part.head_norm + (part.heads + part.kv_heads) * part.joint_norm)
    )


def mlp(part, hidden):
    def one(width):
        projections = 2 if part.activation in ("swiglu", "geglu") else 1
        return projections * width * (hidden + part.bias) + hidden * (width + part.bias) if width else 0

    if isinstance(part, DenseMlp):
        return one(part.width)
    return part.experts * (hidden + one(part.width)) + one(part.shared_width) + hidden * part.shared_gate
