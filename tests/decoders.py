"""Decoders that are small enough for any test."""

from ctaflow.sim import Workload
from ctaflow.sim.graph.decoder_spec import Decoder, DecoderLayer, DenseMlp, GroupedHeads, Rope


def small_decoder(
    tokens=300,
    scope="model",
    layers=2,
    hidden=264,
    width=520,
    heads=4,
    kv_heads=2,
    head_dim=64,
    turned=None,
    tied=False,
    post_norms=False,
    **attention,
):
    half = (turned or head_dim) // 2
    rope = Rope(frequencies=tuple(1e4 ** (-index / half) for index in range(half)), magnitude=1.1)
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "scale": head_dim**-0.5}
    layer = DecoderLayer(
        GroupedHeads(**shape, rope=rope, **attention), DenseMlp(width=width, activation="swiglu")
    )
    decoder = Decoder(
        family="test",
        hidden=hidden,
        vocabulary=96,
        tied=tied,
        layers=(layer,) * layers,
        epsilon=1e-3,
        post_norms=post_norms,
    )
    dims = (hidden, width, hidden)
    return Workload(
        tokens, dims, "swiglu", norm="rms", residual=True, blocks=layers, scope=scope, decoder=decoder
    )
