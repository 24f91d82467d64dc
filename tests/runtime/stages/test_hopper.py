"""The Hopper kernel: every variant compiles cleanly anywhere, and is right on a GPU."""

import re
from contextlib import nullcontext
from dataclasses import replace
from typing import get_args

import pytest

from ctaflow.runtime.cuda.build import build
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.launchers.stages.hopper import hopper_kernel
from ctaflow.sim import Case, Settings, load_system
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.elementwise import ActivationKind
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE, KernelKind, Tile, shipped_tiles
from ctaflow.sim.planner import resolve
from ctaflow.sim.planner.runnable import why_not_run
from ctaflow.sim.strategies import make_plan

from ...marks import sampled

VARIANTS = [(kernel, tile) for kernel in get_args(KernelKind) for tile in shipped_tiles("hopper", kernel)]
VARIANTS += [("tuned", Tile(m, n, 64)) for m, n in ((64, 256), (72, 256), (136, 256), (192, 128))]  # Fitted.
each_variant = pytest.mark.parametrize(("kernel", "tile"), VARIANTS, ids=str)


@pytest.fixture
def on_hopper():
    if get_driver().gpus()[0].capability != (9, 0):
        pytest.skip("needs a Hopper GPU")


def assert_compiles_cleanly(plan, *, fed=True):
    source = hopper_kernel(next(iter(plan.operations.values()))).source
    binary = build(source if fed else replace(source, defines=(*source.defines, ("GEMM_NO_UPSTREAM", 1))))
    assert "wgmma.mma_async" in binary.ptx
    assert " 0 bytes stack frame, 0 bytes spill stores" in binary.log
    # ptxas reports so where it has to serialise the multiplies or ignore setmaxnreg.
    assert not re.search("warning|Performance Loss", binary.log)


@pytest.mark.parametrize(("kernel", "tile"), sampled(VARIANTS, every=6), ids=str)
@pytest.mark.parametrize("fed", [True, False])
def test_compiles_without_spills(pipeline_plan, kernel, tile, fed):
    # Of all epilogues, this one needs the most registers.
    assert_compiles_cleanly(
        pipeline_plan(Workload(8, (8, 8), "gelu", bias=True), 1, kernel=kernel, tile=tile), fed=fed
    )


@pytest.mark.parametrize("activation", get_args(ActivationKind))
def test_every_activation_compiles_without_spills(pipeline_plan, activation):
    assert_compiles_cleanly(pipeline_plan(Workload(8, (8, 8), activation, bias=True), 1, tile=PLAIN_TILE))


def test_a_tile_that_is_not_shipped_is_refused(pipeline_plan):
    (op,) = pipeline_plan((8, (8, 8)), 1, tile=Tile(32, 32, 64)).operations.values()
    with pytest.raises(InputError, match=r"32x32x64.*128x256x64"):
        hopper_kernel(op)


def test_a_gate_needs_a_wide_tile_if_its_height_is_fitted(pipeline_plan):
    (op,) = pipeline_plan(Workload(8, (8, 8), "swiglu"), 1, tile=Tile(152, 128, 64)).operations.values()
    with pytest.raises(InputError, match="must be 256 wide"):
        hopper_kernel(op)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
class TestOnGpu:
    @each_variant
    def test_ragged_gated_pipeline(self, rig, pipeline_plan, kernel, tile):
        workload = Workload(1301, (520, 1000, 776), "swiglu", bias=True)
        ragged = rig(pipeline_plan(workload, 2, 8, kernel=kernel, tile=tile, band=3))
        for tokens in (None, 1, 257):
            ragged.assert_right(tokens)

    @pytest.mark.parametrize(
        "first_tile", [(128, 128, 64), (64, 128, 64), (256, 160, 64), (128, 80, 64), (176, 256, 64)], ids=str
    )
    def test_layers_with_tiles_of_their_own(self, rig, pipeline_plan, first_tile):
        """Their K ranges end within k-blocks, are more than a warp, and may take several tiles each."""
        mixed = rig(pipeline_plan(Workload(700, (264, 5640, 520, 264)), 3, 8, first_tile=first_tile))
        for tokens in (None, 130):
            mixed.assert_right(tokens)

    @pytest.mark.parametrize("activation", get_args(ActivationKind))
    def test_activation(self, rig, pipeline_plan, activation):
        rig(pipeline_plan(Workload(900, (328, 1096), activation, bias=True), 1, 8)).assert_right()

    @pytest.mark.parametrize("tile", shipped_tiles("hopper", "tuned")[::4], ids=str)
    def test_many_tiles_of_one_k_block(self, rig, pipeline_plan, tile):
        rig(pipeline_plan(Workload(20_000, (8, 40, 264)), 2, 8, tile=tile, release="row")).assert_right()

    def test_stages_that_share_a_device_run_side_by_side(self, rig, pipeline_plan):
        plan = pipeline_plan(Workload(8000, (512, 1024, 512, 256), "swiglu"), 2, 16, split="balanced")
        sharing = rig(plan, trace=True)
        sharing.assert_right()
        ctas = sharing.stages.trace(8000).ctas
        _, producer, consumer = (ctas[ctas["operation"] == index] for index in range(3))
        assert producer["device"][0] == consumer["device"][0]
        assert not set(producer["sm"]) & set(consumer["sm"])
        assert consumer["start_us"].min() < producer["end_us"].max()

    @pytest.mark.parametrize("io", ["replicated", "sharded"])
    def test_eight_targets(self, rig, pipeline_plan, io):
        plan = pipeline_plan(Workload(700, (136, 264)), 8, 8, io=io)
        rig(plan).assert_right()


@pytest.mark.parametrize(
    "tile", [(168, 128, 64), (168, 256, 64), (192, 128, 64), (104, 128, 64), (128, 128, 64)]
)
def test_a_prediction_says_which_tiles_of_a_gated_mlp_can_not_run(tile):
    settings = Settings("pipeline", tile=tile, band=1)
    case = resolve(
        Case(
            Workload(336, (512, 1024, 512), "swiglu"), load_system("hgx-h200"), devices=1, settings=settings
        ),
        "analytic",
    )
    gated, _ = make_plan(case).tiled.values()
    with pytest.raises(InputError, match="256 wide") if why_not_run(case) else nullcontext():
        hopper_kernel(gated)
