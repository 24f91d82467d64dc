"""A user's kernel: mistakes are named before any launch, and on a GPU it joins a pipeline."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.runtime.launchers.stages.choice import kernel_in
from ctaflow.runtime.launchers.stages.user import checked_source
from ctaflow.runtime.machine import detect_preset
from ctaflow.runtime.measurement.measuring import Subject, measure
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.user import UserKernel
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import Tile
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.ops.user import UserStage
from ctaflow.sim.planner import predict
from ctaflow.sim.strategies import make_plan

from ..stand_in import StandIn

EXAMPLE = Path(__file__).parents[3] / "examples/own_kernel/pipeline.py"

SOURCE = """
#include "user.cuh"

extern "C" __global__ void shift(const __grid_constant__ ctaflow::Stage stage,
                                 const __grid_constant__ ctaflow::Tensors tensors,
                                 const float *scales, int up) {
  ctaflow::Cta cta(stage);
  for (int tile; (tile = cta.prologue()) != ctaflow::NO_TILE; cta.epilogue()) {
    const ctaflow::Box box = tensors.box(tile);
    for (int row = box.top + threadIdx.x / 8; row < box.bottom; row += blockDim.x / 8)
      for (int column = box.left + threadIdx.x % 8 * 8; column < box.right; column += 64) {
        ctaflow::Floats sum = tensors.load(row, column), other = {};
        if (row >= up && column + 8 < tensors.columns) other = tensors.load(row - up, column + 8);
        for (int i = 0; i < 8; i++) sum.at[i] += other.at[i] * scales[column + i];
        tensors.store(row, column, sum);
      }
  }
}
"""
HOARD = """
float kept[96], total = 0;
#pragma unroll
for (int i = 0; i < 96; i++) total += kept[i] = ((volatile float *)scales)[i];
#pragma unroll
for (int i = 0; i < 96; i++) sum.at[0] += fminf(kept[i], total);
"""
WIDTH, UP = 776, 70
SCALES = np.linspace(1, 2, WIDTH, dtype=np.float32)


def shifted(x):
    y = x.copy()
    y[UP:, :-8] += x[:-UP, 8:] * SCALES[:-8]
    return y


SHIFT = UserKernel(
    name="shift",
    after_layer=0,
    cta_us=5,
    tile_rows=48,
    tile_columns=200,
    reads=lambda boxes: boxes + np.array([-UP, 0, 0, 8]),
    source=SOURCE,
    threads=128,
    arguments=(SCALES, np.int32(UP)),
    reference=shifted,
)


def shift_case(preset, user=SHIFT, **settings):
    """Five partitions: two compute the first layer, one the user's kernel, and two the second layer."""
    settings = Settings(
        "pipeline", split="layers", tile=Tile(128, 256, 64), band=2, release="row", **settings
    )
    workload = Workload(2001, (520, WIDTH, 520), kernels=(user,))
    return Case(workload, load_system(preset), devices=5, sms=8, settings=settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": ""}, "no source"),
        ({"source": SOURCE.replace("tensors.box", "tensors.bocks")}, r"(?s)shift.*\(9\).*bocks"),
        ({"source": SOURCE.replace('extern "C" ', "")}, 'extern "C"'),
        ({"source": SOURCE.replace("cta.epilogue()", "")}, "never calls the epilogue"),
        ({"source": SOURCE.replace("(tile = cta.prologue())", "(tile = up)")}, "never calls the prologue"),
        ({"source": SOURCE.replace("void shift(", "void shift(int first, ")}, "first two parameters"),
        ({"arguments": (SCALES,)}, r"\[8, 4\] bytes .* have \[8\]"),
        ({"arguments": (SCALES, np.int64(UP))}, r"\[8, 4\] bytes .* have \[8, 8\]"),
        ({"source": SOURCE.replace("void shift", "void __launch_bounds__(64) shift")}, "at most 64 threads"),
        (
            {"source": SOURCE.replace("tensors.store(", HOARD + "tensors.store("), "threads": 1024},
            "registers",
        ),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(InputError, match=message):
        checked_source(replace(SHIFT, **change), "sm_90a")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threads": 100}, "multiple of 32"),
        ({"tile_columns": 12}, "multiple of 8"),
        ({"name": "../shift"}, "C function"),
        ({"arguments": (1e-6,)}, "NumPy scalars"),
    ],
)
def test_a_bad_description_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        replace(SHIFT, **change)


def test_the_stage_of_the_gpu_tests_has_fan_in_and_fan_out():
    plan = make_plan(shift_case("hgx-h200"))
    (op,) = (op for op in plan.operations.values() if isinstance(op, UserStage))
    assert (len(plan.producers[op.name]), len(plan.consumers[op.name]), len(op.targets)) == (2, 2, 2)


@pytest.mark.parametrize(
    ("devices", "kernel", "cluster"), [(1, "tuned", 2), (1, "plain", 1), (1, "classical", 1), (5, "tuned", 1)]
)
def test_it_runs_in_pairs_only_beside_a_gemm_that_does(devices, kernel, cluster):
    plan = make_plan(replace(shift_case("hgx-h200", kernel=kernel), devices=devices))
    (op,) = (op for op in plan.operations.values() if isinstance(op, UserStage))
    assert kernel_in(plan, op, StandIn().gpus()[0]).cluster == cluster


def test_the_simulator_follows_the_time_of_a_cta():
    fast, slow = (predict(shift_case("hgx-h200", replace(SHIFT, cta_us=us))).latency_us for us in (100, 200))
    assert slow - fast == pytest.approx(100 * 42 * 4 / 8, rel=0.05)  # 42 by 4 tiles on 8 SMs.


def test_the_example_predicts_without_a_gpu(capsys):
    runpy.run_path(str(EXAMPLE))["main"]([])
    assert "predicted" in capsys.readouterr().out


@pytest.mark.gpu
class TestOnGpu:
    def error(self, case, *defines):
        options = StageOptions(defines=(("CTAFLOW_DELAY_NS", 50_000), *defines))
        subject = Subject(get_driver(), case, options=options)
        return np.max([subject.error() for _ in range(10)])

    @pytest.mark.parametrize("kernel", ["tuned", "classical"])
    def test_tiles_that_read_their_neighbours_with_fan_in_and_fan_out(self, kernel):
        assert self.error(shift_case(detect_preset(), kernel=kernel)) < 1e-2

    def test_the_same_fails_if_the_reads_are_not_declared(self):
        assert not self.error(shift_case(detect_preset(), replace(SHIFT, reads=None))) < 1e-2

    @pytest.mark.parametrize("sms", [None, 64, 16])
    @pytest.mark.parametrize(("threads", "cta_us"), [(128, 1), (1024, 0.5)])
    def test_on_a_device_that_it_shares_every_gemm_gets_all_its_sms(self, sms, threads, cta_us):
        case = shift_case(detect_preset(), replace(SHIFT, threads=threads, cta_us=cta_us))
        workload = replace(case.workload, tokens=16001, dims=(4096, WIDTH, 4096))
        case = replace(case, workload=workload, devices=1, sms=sms)
        result = measure(case, trace=True, against_cublas=False)
        assert result.error < 1e-2
        ctas, operations = result.trace.ctas, make_plan(case).operations
        first, user, last = (ctas[ctas["operation"] == index] for index in range(3))
        # A cluster that found no pair of SMs would start only once another has left.
        for tiles, op in zip((first, last), [*operations.values()][::2], strict=True):
            assert len(set(tiles["sm"]) - set(user["sm"])) == op.sms
        assert not set(first["sm"]) & set(last["sm"])

    def test_a_kernel_that_ran_in_pairs_still_runs_alone(self):
        case = shift_case(detect_preset(), replace(SHIFT, tile_columns=None))
        case = replace(case, workload=replace(case.workload, tokens=3 * SHIFT.tile_rows), sms=16)
        for devices in (1, 3):
            assert measure(replace(case, devices=devices), against_cublas=False).error < 1e-2

    def test_the_example_runs(self, capsys):
        runpy.run_path(str(EXAMPLE))["main"](["--run"])
        assert "measured" in capsys.readouterr().out
