"""Plans for Blackwell use its GEMM's CTA pairs and fused epilogues, and cuDNN's attention."""

from dataclasses import replace

import pytest

from ctaflow.sim import load_model, load_system
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE
from ctaflow.sim.ops.gemm import TiledGemm
from ctaflow.sim.planner import latency_us, resolve
from ctaflow.sim.strategies import make_plan

B200 = load_system("hgx-b200")
SETTINGS = Settings("pipeline", tile=PLAIN_TILE, band=4)


def model_case(system=B200):
    return resolve(
        Case(load_model("llama-3.2-1b", 2048, scope="model"), system, devices=2, settings=SETTINGS)
    )


def gemm_case(tokens, **settings):
    settings = replace(SETTINGS, **{"split": "layers", "release": "band"} | settings)
    return Case(Workload(tokens, (8192, 8192)), B200, devices=1, settings=settings)


def test_a_layer_is_four_gemms_and_cudnns_attention():
    plan = make_plan(model_case())
    layer = [op for op in plan.operations.values() if op.name.startswith("model.layers.1.")]
    assert [type(op).__name__ for op in layer] == ["TiledGemm", "CudnnAttention", *["TiledGemm"] * 3]
    (producer,) = plan.producers[layer[0].name]
    assert plan.tiled[producer].device != layer[0].device
    assert all(op.cluster == 2 and op.starts_by_ranges for op in layer if isinstance(op, TiledGemm))


@pytest.mark.parametrize("band", [1, 2])
def test_the_models_agree_that_attention_keeps_small_bands_from_running_side_by_side(band):
    case = model_case()
    case = replace(case, settings=replace(case.settings, band=band))
    assert latency_us(case, "analytic") == pytest.approx(latency_us(case, "des"), rel=0.1)


def test_the_protocol_matters_to_a_whole_model():
    software = B200.varied({"protocol.sync": "lamport_software"})
    assert latency_us(model_case(software), "analytic") != latency_us(model_case(), "analytic")


@pytest.mark.parametrize(
    ("tokens", "settings", "cluster"),
    [
        (1024, {}, 2),
        (256, {"band": 3}, 2),
        (128 * 13, {}, 2),
        (128, {}, 1),
        (128 * 5, {}, 1),
        (1024, {"band": 3}, 1),
        (1024, {"release": "row"}, 1),
        (1024, {"kernel": "plain"}, 1),
    ],
)
def test_ctas_pair_up_only_where_nearly_all_neighbours_share_a_column(tokens, settings, cluster):
    (op,) = make_plan(gemm_case(tokens, **settings)).tiled.values()
    assert op.cluster == cluster


@pytest.mark.parametrize(("band", "low", "high"), [(8, 0.975, 1.01), (7, 0.88, 0.94)])
def test_each_kernels_assumed_speed_lies_in_its_published_range(band, low, high):
    case = gemm_case(8192, band=band)
    assert low < latency_us(replace(case, settings=Settings("single"))) / latency_us(case) < high


def test_an_odd_row_of_tiles_costs_pairs_as_much_as_two():
    def cycles(rows):
        plan = make_plan(gemm_case(128 * rows))
        (op,) = plan.tiled.values()
        return rows * op.tile_work(plan.site(op, B200), Span(0, 128 * rows)).cycles

    assert cycles(13) == pytest.approx(cycles(14), rel=0.005)
