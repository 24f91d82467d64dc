"""The tables that time a serving engine's linear attention, sparse attention or exchange of tokens.

Each row becomes a one-layer workload with one rank's shapes, of whose plan `parts` keeps the timed kernels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import cast

from ctaflow.calibrate.parts import Part, experts_layer, layer_with
from ctaflow.calibrate.rows import EngineRow
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.graph.decoder_spec import DeltaHeads, ExpertMlp, LatentHeads
from ctaflow.sim.inputs.models import read_decoder


@dataclass(frozen=True, kw_only=True)
class EnginePartRow(EngineRow, ABC):
    @abstractmethod
    def timed(self, single: Case) -> tuple[Case, Part]:
        """Returns the row's case and the part that was timed, given a case on one of the row's GPUs."""


@dataclass(frozen=True, kw_only=True)
class DeltaRuleRow(EnginePartRow):
    """The time of the gated delta rule on one request, without its projections or its convolution."""

    key_heads: int
    value_heads: int
    head_dim: int
    tokens: int

    def timed(self, single: Case) -> tuple[Case, Part]:
        if self.value_heads % self.key_heads:
            raise InputError(f"{self.value_heads} value_heads can't share {self.key_heads} key_heads evenly")
        size = self.head_dim
        heads = DeltaHeads(
            heads=self.value_heads, key_heads=self.key_heads, key_dim=size, value_dim=size, taps=4
        )
        return replace(single, workload=layer_with(heads, self.tokens, self.value_heads * size)), "delta_rule"


@dataclass(frozen=True, kw_only=True)
class SparseAttentionRow(EnginePartRow):
    """One rank's time for a model's whole module of sparse attention, with its projections in FP8."""

    model: str
    tp: int = 1
    heads_per_rank: int
    tokens: int
    cached: int = 0

    def timed(self, single: Case) -> tuple[Case, Part]:
        decoder, _ = read_decoder(self.model, chosen=("dtype", "kv_dtype"))
        heads = decoder.layers[0].attention
        if not (isinstance(heads, LatentHeads) and heads.indexer):
            raise InputError(f"{self.model} has no sparse attention")
        layer = layer_with(replace(heads, heads=self.heads_per_rank), self.tokens, decoder.hidden)
        return replace(
            single, workload=replace(layer, cached=self.cached, dtype="fp8_block")
        ), "sparse_attention"


@dataclass(frozen=True, kw_only=True)
class ExchangeRow(EnginePartRow):
    """The time of DeepEP's dispatch or combine of BF16 tokens, which are routed evenly."""

    phase: str
    ranks: int
    hidden: int
    experts: int
    top_k: int
    tokens_per_rank: int
    sms: int

    def timed(self, single: Case) -> tuple[Case, Part]:
        check_count("top_k", self.top_k, self.experts)
        check_count("ranks", self.ranks, self.experts)
        if self.sms != single.system.exchange.sms:
            raise InputError(
                f"sms is {self.sms}, but the system's exchange.sms is {single.system.exchange.sms}"
            )
        mlp = ExpertMlp(experts=self.experts, top_k=self.top_k, width=self.hidden, activation="swiglu")
        layer = replace(experts_layer(self.tokens_per_rank, self.hidden, mlp), requests=self.ranks)
        settings = Settings("dp_attention", groups=self.ranks, expert_split="expert")
        return replace(single, workload=layer, devices=self.ranks, settings=settings), cast(Part, self.phase)
