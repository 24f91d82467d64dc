"""The protocol on a GPU: it never returns stale data, and never hangs."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from ctaflow.sim.errors import StallError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import HALF_TILE

pytestmark = pytest.mark.gpu

CHAIN = Workload(700, (264, 776, 520, 328))
GATED = Workload(900, (264, 1544, 520), "swiglu")
DELAYS = (("CTAFLOW_DELAY_NS", 20_000),)


@pytest.fixture(params=["tuned", "plain"])
def kernel(request):
    """The first follows the flags of K ranges, and the second a queue."""
    return request.param


@pytest.fixture(params=["chain", "fan-in and fan-out"])
def plan(request, pipeline_plan, kernel):
    if request.param == "chain":
        return pipeline_plan(CHAIN, 3, 8, kernel=kernel)
    first_tile = HALF_TILE if kernel == "tuned" else None
    fanned = pipeline_plan(GATED, 4, 8, split="balanced", kernel=kernel, first_tile=first_tile, release="row")
    assert max(map(len, fanned.producers.values())) > 1 and max(map(len, fanned.consumers.values())) > 1
    return fanned


def count_wrong_values(rig, replays):
    """Replays a graph on inputs that change each time, so that whatever is stale is wrong."""
    cupy, region = rig.cupy, rig.plan.outputs[-1]
    inputs = [rig.random_input() for _ in range(5)]
    wanted = [cupy.asarray(rig.run(bits, one_by_one(rig))[region]) for bits in inputs]
    inputs = [cupy.asarray(bits) for bits in inputs]
    launches = rig.bind(rig.plan.workload.tokens)
    replay = rig.driver.capture(rig.home, lambda: rig.enqueue(launches))
    tally = cupy.ElementwiseKernel("uint16 a, uint16 b", "uint32 wrong", "wrong += a != b")
    wrong = cupy.zeros(wanted[0].shape, np.uint32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for index in range(replays):
            for source in rig.plan.inputs:
                cupy.copyto(rig.arrays[source.buffer], inputs[index % 5])
            replay(stream.ptr)
            tally(rig.arrays[region.buffer], wanted[index % 5], wrong)
        stream.synchronize()
    rig.stages.check()
    return int(wrong.get().sum())


def one_by_one(rig):
    def enqueue(launches):
        for name, launch in launches.items():
            launch()
            rig.driver.wait(rig.streams[name], 20)

    return enqueue


def without(rig, dead):
    return lambda launches: rig.enqueue({name: launch for name, launch in launches.items() if name != dead})


def test_ten_thousand_replays_give_no_wrong_bit(rig, plan):
    assert count_wrong_values(rig(plan, defines=DELAYS), 10_000) == 0


def test_the_replays_fail_without_the_waits(rig, plan):
    assert count_wrong_values(rig(plan, defines=(*DELAYS, ("CTAFLOW_NO_WAITS", 1))), 100) > 0


def test_finishes_with_serialised_launches(rig, plan):
    serial = rig(plan)
    for _ in range(2):
        serial.assert_right(enqueue=one_by_one(serial))


def test_survives_the_epoch_wrapping(rig, plan):
    wrapping = rig(plan, first_epoch=2**32 - 3, defines=DELAYS)
    for tokens in (None, 130, None, 1, None, None):
        wrapping.assert_right(tokens)


@pytest.mark.parametrize("option", ["stream_wait", "host_link"])
def test_runs_again_and_again_with(rig, plan, option):
    assert count_wrong_values(rig(plan, defines=DELAYS, **{option: True}), 200) == 0


@pytest.mark.parametrize("position", [0, 1])
def test_a_dead_producer_is_named_in_time_and_the_process_goes_on(rig, plan, position):
    stalling, dead = rig(plan, deadline_s=0.05), list(plan.operations)[position]
    stalling.assert_right()
    began = time.monotonic()
    with pytest.raises(StallError, match=rf"stalled at tile \d+ .*stage '{dead}' did not signal"):
        stalling.assert_right(300, enqueue=without(stalling, dead))
    assert time.monotonic() - began < 4, "the default deadline of 5 s was used"
    stalling.assert_right()


def test_the_trace_shows_no_tile_ahead_of_its_input(rig, pipeline_plan, kernel):
    traced = rig(pipeline_plan(CHAIN, 3, 8, kernel=kernel), trace=True)
    traced.assert_right()
    ctas = traced.stages.trace(CHAIN.tokens).ctas
    first, second = (ctas[ctas["operation"] == index].reshape(6, -1) for index in (0, 1))
    needed = first[:, :1] if kernel == "tuned" else first
    assert np.all(second["taken_us"].min(axis=1) >= needed["end_us"].max(axis=1))
    assert np.all(second["end_us"].min(axis=1) >= first["end_us"].max(axis=1))
    assert np.all(
        np.diff([ctas[f"{step}_us"] for step in ("taken", "start", "end", "signalled")], axis=0) >= 0
    )
    assert set(first["sm"].flat) == set(range(8))
    cycles = next(iter(traced.stages.tile_cycles(CHAIN.tokens).values()))
    assert 4 * 1024 < np.median(cycles) < 50 * 1024, "five k-blocks take 1024 cycles each at the peak"


def test_a_tile_starts_before_its_whole_row_exists(rig, pipeline_plan):
    # The one row takes the producer four waves, and the consumer one.
    traced = rig(pipeline_plan((128, (4096, 8192, 2048)), 2, 8, band=1), trace=True)
    for _ in range(2):
        traced.assert_right()
    ctas = traced.stages.trace(128).ctas
    producer, consumer = (ctas[ctas["operation"] == index] for index in (0, 1))
    assert consumer["start_us"].max() < producer["start_us"].max()


def test_memcheck_is_clean():
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    command = [sanitizer, "--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no", sys.executable]
    command += ["-m", "pytest", "-q", __file__, "-k", "wrapping"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 passed" in result.stdout and "ERROR SUMMARY: 0 errors" in result.stdout
