"""Who computes what, on cases worked by hand."""

import pytest

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.gemm import TiledGemm
from ctaflow.sim.ops.operation import Copy
from ctaflow.sim.strategies import candidates, make_plan

LLAMA_8B = Workload(8192, (4096, 14336, 4096), "swiglu")
TILING = {"tile": (128, 256, 64), "band": 4, "release": "band"}


def plan_of(workload, strategy, devices=2, sms=None, io=None, **settings):
    case = Case(workload, System(name="test"), devices=devices, sms=sms, io=io)
    return make_plan(Case(**{**vars(case), "settings": Settings(strategy, **settings)}))


def of_type(plan, kind):
    return [op for op in plan.operations.values() if isinstance(op, kind)]


def pieces(plan):
    layers = ((op.device, node) for op in plan.operations.values() for node in op.nodes if node.contracts)
    return [
        (int(node.name.split()[1]), device, node.outputs[0].part_columns[0].size) for device, node in layers
    ]


def test_balanced_stages_give_a_quarter_of_the_gated_layer_to_the_second_device():
    plan = plan_of(LLAMA_8B, "pipeline", sms=60, split="balanced", **TILING)
    assert pieces(plan) == [(0, 0, 10752), (0, 1, 3584), (1, 1, 4096)]
    assert {(op.sms, op.stream) for op in of_type(plan, TiledGemm)} == {(60, "main")}, "two layers take turns"
    assert plan.producers["layer 1 on device 1"] == ("layer 0 on device 0", "layer 0 on device 1")


def test_stages_of_a_longer_chain_share_a_device_by_their_work():
    plan = plan_of(Workload(512, (1024,) * 4), "pipeline", sms=60, split="balanced", **TILING)
    assert pieces(plan) == [(0, 0, 1024), (1, 0, 512), (1, 1, 512), (2, 1, 1024)]
    assert [op.sms for op in of_type(plan, TiledGemm)] == [40, 20, 20, 40]


def test_spare_devices_share_the_heavier_layer():
    plan = plan_of(LLAMA_8B, "pipeline", devices=3, split="layers", **TILING)
    assert pieces(plan) == [(0, 0, 7168), (0, 1, 7168), (1, 2, 4096)]


def test_more_layers_than_devices_leave_no_device_idle():
    plan = plan_of(Workload(512, (1024,) * 6), "pipeline", devices=4, split="layers", **TILING)
    assert [device for _, device, _ in pieces(plan)] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("width", "devices", "widths"),
    [(8192, 3, [2752, 2752, 2688]), (8960, 8, [1120] * 8), (72, 2, [40, 32]), (16, 4, [8, 8])],
)
def test_tp_shards_are_equal_if_they_can_be_and_never_empty(width, devices, widths):
    plan = plan_of(Workload(512, (64, width, 64)), "tp", devices)
    assert [size for layer, _, size in pieces(plan) if layer == 0] == widths


@pytest.mark.parametrize(
    ("io", "kinds"),
    [
        ("native", ["all_reduce"]),
        ("replicated", ["all_reduce"]),
        ("sharded", ["all_gather", "reduce_scatter"]),
        ("first", ["broadcast", "reduce"]),
    ],
)
def test_tp_uses_the_cheapest_collectives_that_honour_io(io, kinds):
    plan = plan_of(LLAMA_8B, "tp", 4, io=io)
    assert [op.kind for op in of_type(plan, Collective)] == kinds
    assert not of_type(plan, Copy)


def test_a_hybrid_of_pairs_sums_over_half_the_ranks_and_never_copies():
    plan = plan_of(Workload(512, (1024,) * 5), "hybrid", 8, split="layers", groups=4, **TILING)
    assert [op.devices for op in of_type(plan, Collective)] == [(1, 3, 5, 7), (0, 2, 4, 6)]
    assert not of_type(plan, Copy)


def test_chunks_are_launched_in_turn_and_wait_for_their_own_rows():
    plan = plan_of(Workload(300, (64, 64, 64)), "microbatch", chunk_rows=256, handoff="copy")
    assert [(tuple(launch.rows), launch.after) for launch in plan.launches()] == [
        ((0, 256), ()),
        ((0, 256), (0,)),
        ((0, 256), (1,)),
        ((256, 300), ()),
        ((256, 300), (3,)),
        ((256, 300), (4,)),
    ]


def test_a_native_pipeline_sends_its_residual_to_the_last_device():
    block = Workload(512, (64, 64, 64), norm="rms", residual=True)
    (copy,) = of_type(plan_of(block, "pipeline", **TILING), Copy)
    assert (copy.sources[0].buffer.tensor, copy.device, copy.targets[0].device) == ("input", 0, 1)


def test_memory_counts_weights_and_buffers():
    plan = plan_of(Workload(100, (64, 128, 32)), "pipeline", split="layers", **TILING)
    assert plan.memory_bytes() == (2 * (64 * 128 + 100 * 64), 2 * (128 * 32 + 100 * 128 + 100 * 32))


def test_refusals_name_their_cause():
    with pytest.raises(InputError, match="Did you mean 'pipeline'"):
        plan_of(LLAMA_8B, "pipelin")
    with pytest.raises(InputError, match="groups is 3, which does not divide the 8 devices"):
        candidates(Case(LLAMA_8B, System(name="test"), devices=8, settings=Settings("hybrid", groups=3)))
    with pytest.raises(LimitError, match="--engine analytic"):
        plan_of(Workload(2**24, (8192,) * 3), "pipeline", **TILING).launches()
