"""The laws of the kernels for dequantising, linear and sparse attention, and the exchange of tokens."""

from dataclasses import replace

from pytest import approx

from ctaflow.calibrate.parts import experts_layer, layer_with, trial_of
from ctaflow.sim import Case, Settings, System, load_model
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.decoder_spec import DeltaHeads, ExpertMlp
from ctaflow.sim.graph.precision import LINEAR_TYPES
from ctaflow.sim.ops.all_to_all import AllToAll
from ctaflow.sim.ops.cublas import gemm_work
from ctaflow.sim.ops.sparse import KeyPicksKernel, SparseAttentionKernel
from ctaflow.sim.strategies import make_plan

SYSTEM = System(name="test")


def alone(workload):
    return Case(workload, SYSTEM, devices=1, settings=Settings("single"))


def work_of(case, kind):
    plan = make_plan(case)
    op = next(op for op in plan.operations.values() if isinstance(op, kind))
    return op.work(plan.site(op, case.system), Span(0, case.workload.rows))


def test_four_bit_weights_save_traffic_but_no_multiplies():
    wide, narrow = (
        gemm_work(SYSTEM, 16, 8192, 8192, sms=132, linear=LINEAR_TYPES[name], cold=True)
        for name in ("bf16", "w4a16")
    )
    assert narrow.hbm_bytes == approx(wide.hbm_bytes / 4, rel=0.05)
    assert narrow.tensor_cycles == wide.tensor_cycles


def test_the_delta_rule_is_bound_by_its_longest_request_until_the_sms_are_full():
    def time_us(heads, **batch):
        layer = layer_with(
            DeltaHeads(heads=heads, key_heads=4, key_dim=128, value_dim=128, taps=4), 8192, 1024
        )
        return trial_of(alone(replace(layer, **batch)), "delta_rule").latency_us("des")

    assert time_us(64) == approx(time_us(8), rel=0.01) == time_us(8, requests=16)
    assert time_us(64, requests=8) == approx(4 * time_us(64), rel=0.05)
    assert time_us(8, tokens=108192, cached=100000) == time_us(8)


def test_only_the_indexer_of_sparse_attention_grows_with_the_prefix():
    def work(kind, cached, new=1024):
        return work_of(alone(replace(load_model("glm-5", cached + new, scope="layer"), cached=cached)), kind)

    assert work(SparseAttentionKernel, 65536).cycles == work(SparseAttentionKernel, 4096).cycles
    assert work(KeyPicksKernel, 65024).tensor_cycles == approx(
        8 * work(KeyPicksKernel, 7680).tensor_cycles, rel=1e-3
    )
    assert work(KeyPicksKernel, 1024).tensor_cycles == 0 < work(KeyPicksKernel, 1025).tensor_cycles


def test_tokens_travel_by_deep_ep_only_where_that_beats_nccl():
    def sms(ranks, tokens):
        layer = experts_layer(tokens, 7168, ExpertMlp(experts=256, top_k=8, width=256, activation="swiglu"))
        settings = Settings("dp_attention", groups=ranks, expert_split="expert")
        system = SYSTEM.varied({"node.gpus": ranks})
        return work_of(
            Case(replace(layer, requests=ranks), system, devices=ranks, settings=settings), AllToAll
        ).sms

    assert (sms(8, 64), sms(32, 4096)) == (SYSTEM.collectives.sms, SYSTEM.exchange.sms)
