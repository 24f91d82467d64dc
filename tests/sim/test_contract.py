"""Both models follow what operations say of their rows, their reads and their tiles."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from ctaflow.sim import Case, Settings, Timing, UserKernel, Workload, load_system, predict
from ctaflow.sim.analytic import estimate
from ctaflow.sim.des import simulate
from ctaflow.sim.hardware.kernels import PLAIN_TILE
from ctaflow.sim.ops.tiled import Tiling
from ctaflow.sim.plan.lowering import lower
from ctaflow.sim.plan.placement import Placed, PlacedSection, Placement, by_rows, whole

models = pytest.mark.parametrize("model", [simulate, estimate])


def tiled_layer(system, inputs, shards, chunk_rows=None):
    """Eight rows of four tiles, and each row is a wave of 10 µs."""
    case = Case(Workload(1024, (1024, 1024)), system)
    tiling = Tiling("hopper", "plain", PLAIN_TILE, band=1, release="band", k_ranges=False, rows=1024)
    section = PlacedSection((Placed(case.workload.graph.nodes, shards, tiling),), chunk_rows)
    return lower(case.workload, case.placement, Placement(inputs, (section,)))


@models
def test_a_tiled_gemm_on_half_of_the_rows_costs_half(round_system, model):
    halves = by_rows([0, 1])
    for shards, wanted_us in ((whole([0]), 80), (halves[:1], 40), (halves[1:], 40)):
        plan = tiled_layer(round_system, shards, shards)
        assert model(plan, round_system, Timing()).latency_us == approx(wanted_us)


@models
@pytest.mark.parametrize(("chunk_rows", "copy_us"), [(None, 32), (256, 8)])
def test_a_copy_feeds_tiles_band_by_band(round_system, model, chunk_rows, copy_us):
    plan = tiled_layer(round_system, whole([0]), whole([1]), chunk_rows)
    assert model(plan, round_system, Timing()).latency_us == approx(copy_us + 80)


@models
def test_a_kernel_that_reads_every_row_waits_for_them_all(planned, model):
    own = UserKernel(name="scale", after_layer=0, cta_us=10.0, tile_rows=32)
    every = replace(own, reads=lambda boxes: boxes * np.array([0, 0, 1, 1]) + np.array([0, 1280, 0, 0]))
    own_us, every_us = (
        model(*planned(workload=Workload(1280, (1024, 1024), kernels=(kernel,))), Timing()).latency_us
        for kernel in (own, every)
    )
    assert (own_us, every_us) == approx((100 + 4 + 10, 100 + 4 + 100))


@pytest.mark.parametrize("engine", ["des", "analytic"])
def test_a_stack_costs_its_blocks(engine):
    block = Workload(8192, (8192, 28672, 8192), "swiglu", norm="rms", residual=True)
    settings = Settings("pipeline", split="balanced", tile=(128, 256, 64), band=6, release="band")
    case = Case(block, load_system("hgx-h200"), devices=8, io="replicated", settings=settings)
    case = replace(case, timing=Timing(duty="looped"))
    one, eight = (predict(replace(case, workload=replace(block, blocks=n)), engine=engine) for n in (1, 8))
    assert eight.latency_us == approx(8 * one.latency_us, rel=0.005)
