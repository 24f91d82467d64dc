"""A decoder's parameters, counted from its description alone."""

from ctaflow.sim.graph.decoder_spec import DenseMlp, LatentHeads


def parameters(decoder):
    hidden = decoder.hidden
    norms = (4 if decoder.post_norms else 2) * hidden
    layers = sum(
        norms + attention(layer.attention, hidden) + mlp(layer.mlp, hidden) for layer in decoder.layers
    )
    return layers + hidden + (1 if decoder.tied else 2) * decoder.vocabulary * hidden


def attention(part, hidden):
    if isinstance(part, LatentHeads):
        queries = part.heads * (part.plain_dim + part.rope_dim)
        to_queries = part.query_rank * (hidden + 1 + queries) if part.query_rank else hidden * queries
        to_cache = hidden * (part.kv_rank + part.rope_dim) + part.kv_rank
        from_cache = part.kv_rank * part.heads * (part.plain_dim + part.value_dim)
        return to_queries + to_cache + from_cache + part.heads * part.value_dim * hidden
    qkv = (part.heads + 2 * part.kv_heads) * part.head_dim * (hidden + part.qkv_bias)
    output = hidden * (part.heads * part.head_dim + part.output_bias)
    return qkv + output + 2 * part.head_dim * part.head_norm


def mlp(part, hidden):
    def one(width):
        projections = 2 if part.activation in ("swiglu", "geglu") else 1
        return projections * width * (hidden + part.bias) + hidden * (width + part.bias) if width else 0

    if isinstance(part, DenseMlp):
        return one(part.width)
    return part.experts * (hidden + one(part.width)) + one(part.shared_width)
