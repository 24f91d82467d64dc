"""The parameters of serving engines' kernels for linear and for sparse attention."""

from dataclasses import dataclass

from ctaflow.sim.hardware.parameters import parameter


@dataclass(frozen=True, kw_only=True)
class DeltaRuleCosts:
    """The costs of the chunked gated delta rule, in which one CTA walks each head of each request."""

    chunk_cycles: float = parameter(
        "cycles", "One chunk of 64 tokens, on a head whose state is 128 x 128", 5600.0, better="lower"
    )
    launch_us: float = parameter("µs", "Starting the kernel, and loading its state", 7.5, better="lower")


@dataclass(frozen=True, kw_only=True)
class SparseAttentionCosts:
    """The costs of an indexer, and of latent attention on the keys that it picks."""

    efficiency: float = parameter(
        "", "The share of the peak that attention on gathered keys reaches", 0.64, low=0.01, high=1
    )
    index_efficiency: float = parameter(
        "", "The share of the FP8 peak at which the indexer scores keys", 0.6, low=0.01, high=1
    )
    select_cycles: float = parameter(
        "cycles", "An SM's time for each score as it selects the top k", 1.0, better="lower"
    )
    passes: float = parameter(
        "", "The traffic of preparing the queries, over that of one pass", 2.0, better="lower"
    )
    host_us: float = parameter(
        "µs", "An eager engine's host time for the module. Only rows that time the module wait for it", 760.0
    )
    indexer_host_us: float = parameter("µs", "What picking keys adds to that host time", 735.0)
