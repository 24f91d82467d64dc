"""The tcgen05 kernel and its fallback. On Hopper the first runs with its tcgen05 instructions emulated."""

from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import get_args

import pytest

from ctaflow.runtime.cuda.build import build
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.launchers.stages import choice
from ctaflow.runtime.launchers.stages.blackwell import blackwell_kernel, portable_kernel
from ctaflow.sim.errors import InputError, StallError
from ctaflow.sim.graph.elementwise import ActivationKind
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE, Tile, shipped_tiles

TILES = shipped_tiles("blackwell", "tuned")


def emulated_kernel(op):
    kernel = blackwell_kernel(op, "sm_90a")
    emulation = Path(__file__).with_name("emulated_tensor_memory.cuh").read_text()
    text = (resources.files("ctaflow.runtime") / "kernels/gemm" / kernel.source.file).read_text()
    return replace(
        kernel, source=replace(kernel.source, text=text.replace('#include "tensor_memory.cuh"', emulation))
    )


def first_stage(plan):
    return next(iter(plan.operations.values()))


def test_the_emulated_kernel_compiles_for_hopper(pipeline_plan):
    assert "tcgen05" not in build(emulated_kernel(first_stage(pipeline_plan((8, (8, 8)), 1))).source).ptx


@pytest.mark.parametrize("activation", ["relu", "gelu", "geglu"])
def test_the_activations_that_the_ptx_tests_leave_out_compile(pipeline_plan, activation):
    op = first_stage(pipeline_plan(Workload(8, (8, 8), activation, bias=True), 1, tile=PLAIN_TILE))
    binary = build(blackwell_kernel(op, "sm_100a").source)
    assert "tcgen05.mma" in binary.ptx and " 0 bytes spill stores" in binary.log


def test_only_the_portable_kernel_is_flagged_as_the_fallback(pipeline_plan):
    op = first_stage(pipeline_plan((8, (8, 8)), 1))
    assert portable_kernel(op, "sm_100a").fallback
    assert not blackwell_kernel(op, "sm_100a").fallback


def test_a_tile_that_only_hopper_has_is_refused(pipeline_plan):
    with pytest.raises(InputError, match="no tile 64x128x64"):
        blackwell_kernel(first_stage(pipeline_plan((8, (8, 8)), 1, tile=Tile(64, 128, 64))), "sm_100a")


@pytest.mark.gpu
def test_the_portable_kernel_takes_a_tile_that_subtiles_do_not_divide(rig, pipeline_plan, monkeypatch):
    monkeypatch.setenv("CTAFLOW_GEMM", "mma.sync")
    workload = Workload(500, (136, 392, 264), "geglu", bias=True)
    rig(pipeline_plan(workload, 2, 8, tile=Tile(128, 144, 64))).assert_right()


@pytest.fixture(params=["mma.sync", "tcgen05"])
def instruction(request, monkeypatch):
    if request.param == "tcgen05" and get_driver().gpus()[0].capability == (9, 0):
        monkeypatch.setattr(choice, "hopper_kernel", emulated_kernel)
    else:
        monkeypatch.setenv("CTAFLOW_GEMM", request.param)
    return request.param


@pytest.mark.gpu
@pytest.mark.usefixtures("instruction")
class TestOnGpu:
    @pytest.mark.parametrize(
        ("kernel", "tile"), [("classical", PLAIN_TILE), *(("tuned", t) for t in TILES)], ids=str
    )
    def test_ragged_gated_pipeline(self, rig, pipeline_plan, instruction, kernel, tile):
        workload = Workload(1101, (456, 392, 264), "swiglu", bias=True)
        ragged = rig(pipeline_plan(workload, 2, 8, kernel=kernel, tile=tile, band=3))
        assert all(kernel.name.startswith(instruction) for kernel in ragged.stages.kernels.values())
        for tokens in (None, 1):
            ragged.assert_right(tokens)

    @pytest.mark.parametrize("activation", get_args(ActivationKind))
    def test_activation(self, rig, pipeline_plan, activation):
        rig(pipeline_plan(Workload(300, (72, 328), activation, bias=True), 1, 8)).assert_right()

    def test_more_tiles_of_one_k_block_than_the_scheduler_has_stages(self, rig, pipeline_plan):
        rig(pipeline_plan(Workload(40_000, (8, 40)), 1, 8, tile=TILES[-1])).assert_right()

    def test_fan_in_and_several_targets(self, rig, pipeline_plan):
        plan = pipeline_plan(Workload(300, (264, 520, 264)), 4, 8)
        assert len(first_stage(plan).targets) == 2
        rig(plan).assert_right()

    def test_a_stalled_stage_leaves_nothing_behind(self, rig, pipeline_plan):
        """Tensor memory that a CTA did not free would hang the next run, or trap in the emulation."""
        stalling = rig(pipeline_plan(Workload(300, (72, 264, 264)), 2, 8), deadline_s=0.3)
        with pytest.raises(StallError):
            stalling.run(
                stalling.random_input(), lambda launches: stalling.enqueue(dict([*launches.items()][1:]))
            )
        stalling.assert_right()
