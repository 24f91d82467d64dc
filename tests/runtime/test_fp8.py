"""FP8 against the stand-in: the baselines' arithmetic, and that our kernels build as they are launched."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ctaflow.runtime.cuda.build import build
from ctaflow.runtime.measurement.checking import tolerance
from ctaflow.runtime.measurement.measuring import Subject
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import block_tiles

from ..decoders import small_decoder
from ..marks import sampled
from .stand_in import StandIn
from .support import load, make_case
from .test_decoders import BASELINES

each_type = pytest.mark.parametrize("dtype", ["fp8", "fp8_block"])


def narrow_decoder(dtype, tokens=201, **parts):
    sizes = {"layers": 2, "hidden": 256, "width": 256, "head_dim": 128}
    return replace(small_decoder(tokens, **sizes | parts), dtype=dtype)


@each_type
@pytest.mark.parametrize("sms", sampled([None, 32], every=2), ids=["ranks", "partitions"])
@pytest.mark.parametrize(("strategy", "settings"), BASELINES)
def test_a_baseline_matches_the_reference_with_no_race(node, strategy, settings, sms, dtype):
    driver, workload = StandIn() if sms else node, narrow_decoder(dtype)
    subject = Subject(driver, make_case(workload, strategy, 2, sms, **settings))
    driver.work.clear()
    assert 0 < subject.error() < tolerance(workload) < 0.12
    assert driver.races() == []


def test_a_chunk_never_reads_scales_that_a_shorter_run_transposed(model_on_stand_in):
    """The first norm takes all rows at once, so only in a run of one chunk does its copy suit the GEMM."""
    workload, ids = (
        narrow_decoder("fp8_block", 300, layers=1),
        np.random.default_rng(0).integers(90, size=300),
    )
    whole = model_on_stand_in(make_case(workload, "single", 1))(ids).keys[0]
    chunked = model_on_stand_in(make_case(workload, "microbatch", 1, chunk_rows=128))(ids).keys[0]
    assert np.array_equal(chunked, whole)


@each_type
def test_one_gemm_of_cublaslt_is_exact_but_for_rounding(dtype):
    subject = Subject(StandIn(), make_case(Workload(131, (384, 256), dtype=dtype), "single", 1))
    assert 0 < subject.error() < 4e-3


@each_type
@pytest.mark.parametrize("tile", sampled(block_tiles(1), every=2), ids=str)
def test_our_kernels_build_cleanly_for_the_arguments_that_they_get(tile, dtype):
    driver, workload = StandIn(2), narrow_decoder(dtype, 300, layers=1, hidden=512, head_norm=True)
    _, executor = load(driver, make_case(workload, "pipeline", 1, 8, band=3, tile=tile), None)
    driver.launches.clear()
    steps = [step for step in executor.bind(300).steps if step.launch.operation.name in executor.plan.tiled]
    packed = [sizes for name, sizes, _ in driver.launches if name.startswith("hopper")]
    for step, sizes in zip(steps, packed, strict=True):
        binary = build(executor.stages.kernels[step.launch.operation.name].source)
        assert [int(size) for size in re.findall(r"\.b8 hopper_\w+_param_\d\[(\d+)\]", binary.ptx)] == sizes
        assert " 0 bytes spill stores" in binary.log and "serialized" not in binary.log


def test_a_width_that_breaks_a_block_is_refused():
    with pytest.raises(InputError, match="200, which is no multiple of 128"):
        load(StandIn(), make_case(Workload(128, (256, 200), dtype="fp8_block"), "single", 1), None)
