"""The self-check survives a trial that hangs or crashes, and a failure brings in the flagged fallback."""

import sys
import time
import warnings
from dataclasses import replace
from itertools import product

import pytest

from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.launchers.stages import choice, selfcheck
from ctaflow.runtime.launchers.stages.choice import choose_kernel
from ctaflow.runtime.launchers.stages.selfcheck import find_failure, run_apart
from ctaflow.runtime.machine import detect_preset
from ctaflow.runtime.measurement.measuring import measure
from ctaflow.runtime.selfcheck import cases
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import HardwareError, InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE, shipped_tiles
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.plan.launches import launches_of
from ctaflow.sim.planner import resolve
from ctaflow.sim.strategies import make_plan

B200 = GpuInfo(
    index=0,
    name="NVIDIA B200",
    capability=(10, 0),
    sms=148,
    memory_bytes=2**37,
    l2_bytes=2**27,
    uuid="GPU-b200",
    pci_address="0000:19:00.0",
)
SETTINGS = Settings("pipeline", split="layers", tile=PLAIN_TILE, band=2, release="band")


@pytest.fixture(autouse=True)
def first_use(tmp_path, monkeypatch):
    monkeypatch.setattr(selfcheck, "cache_folder", lambda: tmp_path)
    monkeypatch.delenv("CTAFLOW_GEMM", raising=False)
    find_failure.cache_clear()
    yield
    find_failure.cache_clear()


@pytest.fixture
def op():
    plan = make_plan(Case(Workload(), load_system("hgx-b200"), settings=SETTINGS))
    return next(iter(plan.operations.values()))


def trials_that_find(monkeypatch, failure, kernels=("tcgen05", "tcgen05-1cta")):
    trials = []

    def run(arguments, settings, deadline_s):
        trials.append(settings)
        return failure if settings["CTAFLOW_GEMM"] in kernels else None

    monkeypatch.setattr(selfcheck, "run_apart", run)
    return trials


@pytest.mark.parametrize(
    ("program", "failure"),
    [
        ("print('passed')", None),
        ("pass", "its process ended with status 0"),
        ("print('passed'); raise SystemExit('its result was off')", "its result was off"),
        ("raise RuntimeError('illegal instruction')", "RuntimeError: illegal instruction"),
        ("import os; os.kill(os.getpid(), 9)", "its process ended with status -9"),
    ],
)
def test_only_a_trial_that_says_so_and_exits_cleanly_passes(program, failure):
    assert run_apart(["-S", "-c", program], {}, 3600) == failure


def test_a_trial_that_hangs_is_killed_at_its_deadline():
    assert (
        run_apart(["-S", "-c", "import time; time.sleep(86400)"], {}, 0.2) == "it had not ended after 0.2 s"
    )


def test_a_trial_that_cannot_start_is_a_failure(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    assert "could not start" in run_apart([], {}, 1)


def test_a_pass_is_remembered_across_processes_for_that_gpu_alone(monkeypatch, op):
    trials = trials_that_find(monkeypatch, None)
    for gpu in (B200, B200, replace(B200, uuid="GPU-other")):
        find_failure.cache_clear()
        with warnings.catch_warnings(action="error"):
            kernel = choose_kernel(op, gpu)
        assert (kernel.name, kernel.source.architecture, kernel.fallback) == (
            "tcgen05 tuned 128x256x64",
            "sm_100a",
            False,
        )
    assert [trial["CUDA_VISIBLE_DEVICES"] for trial in trials] == ["GPU-b200", "GPU-other"]
    assert trials[0]["CTAFLOW_GEMM"] == "tcgen05"


def test_a_failure_warns_and_falls_back_and_the_next_process_tries_again(monkeypatch, op):
    trials = trials_that_find(monkeypatch, "it had not ended after 90 s")
    for process in (1, 2):
        find_failure.cache_clear()
        with pytest.warns(RuntimeWarning, match="self-check on GPU 0 .* after 90 s"):
            kernels = [choose_kernel(op, B200) for _ in range(3)]
        assert all(kernel.fallback and kernel.name.startswith("mma.sync") for kernel in kernels)
        assert [trial["CTAFLOW_GEMM"] for trial in trials] == ["tcgen05", "tcgen05-1cta"] * process


def test_a_failure_of_two_ctas_falls_back_only_to_one(monkeypatch, op):
    trials_that_find(monkeypatch, "its result was off", kernels=["tcgen05"])
    with pytest.warns(RuntimeWarning, match="tcgen05 kernel failed .* tcgen05-1cta kernel is next") as caught:
        kernel = choose_kernel(op, B200)
    assert (kernel.name, kernel.cluster, kernel.fallback) == ("tcgen05-1cta tuned 128x256x64", 1, False)
    assert len(caught) == 1


def test_a_plan_without_pairs_tries_only_the_kernel_of_one_cta(monkeypatch, op):
    trials = trials_that_find(monkeypatch, None)
    assert choose_kernel(replace(op, cluster=1), B200).name.startswith("tcgen05-1cta ")
    monkeypatch.setenv("CTAFLOW_GEMM", "tcgen05")
    assert choose_kernel(replace(op, cluster=1), B200).name.startswith("tcgen05-1cta ")
    assert [trial["CTAFLOW_GEMM"] for trial in trials] == ["tcgen05-1cta"]


def test_a_trial_that_gets_no_context_blames_the_mode_and_names_the_way_out(monkeypatch, op):
    trials_that_find(monkeypatch, "CUDA's cuDevicePrimaryCtxRetain failed with CUDA_ERROR_DEVICE_UNAVAILABLE")
    command = "CTAFLOW_GEMM=tcgen05 CUDA_VISIBLE_DEVICES=GPU-b200 python -m ctaflow.runtime.selfcheck"
    with pytest.warns(RuntimeWarning, match="could not run on GPU 0 .* exclusive-process mode") as caught:
        assert choose_kernel(op, B200).fallback
    assert f"`{command}`" in str(caught[0].message)


def test_a_forced_kernel_and_hopper_need_no_trial(monkeypatch, op):
    trials = trials_that_find(monkeypatch, "it failed")
    assert choose_kernel(op, replace(B200, capability=(9, 0))).name.startswith("wgmma")
    for name in ("tcgen05", "tcgen05-1cta", "mma.sync"):
        monkeypatch.setenv("CTAFLOW_GEMM", name)
        assert choose_kernel(op, B200).name.split()[0] == name
    assert not trials


def test_the_check_covers_pairs_every_fused_epilogue_and_dependent_launches():
    system, covered = load_system("hgx-b200"), set()
    for _, case in cases(system):
        plan = make_plan(resolve(case))
        assert all(op.cluster == 2 for op in plan.tiled.values())
        covered |= {(op.tile, type(node).__name__) for op in plan.tiled.values() for node in op.nodes}
        covered |= {(each.operation.tile, "dependent") for each in launches_of(plan) if each.overlaps}
    parts = ("FoldedNorm", "Bias", "Activation", "Rotary", "Add", "SquareSums", "dependent")
    assert covered >= set(product(shipped_tiles("blackwell", "tuned"), parts))


def test_a_kernel_that_the_gpu_cannot_run_is_refused(monkeypatch, op):
    with pytest.raises(HardwareError, match=r"has 12\.0"):
        choose_kernel(op, replace(B200, capability=(12, 0)))
    monkeypatch.setenv("CTAFLOW_GEMM", "wgmma")
    with pytest.raises(InputError, match="CTAFLOW_GEMM"):
        choose_kernel(op, B200)


def measured():
    case = Case(
        Workload(1024, (512, 512, 512)), load_system(detect_preset()), devices=2, sms=16, settings=SETTINGS
    )
    return measure(case, against_cublas=False, samples=1)


SPIN = "for (auto end = ctaflow::now_ns() + 60'000'000'000; ctaflow::now_ns() < end;) {}"
BAD_KERNEL = """
import sys
from ctaflow.runtime.cuda.build import Source, architecture, build
from ctaflow.runtime.cuda.driver import get_driver
driver = get_driver()
text = '#include "ordering.cuh"\\nextern "C" __global__ void bad() { ' + sys.argv[1] + ' }'
cubin = build(Source("bad.cu", architecture(driver.gpus()[0].capability), text=text)).cubin
stream = driver.stream(0)
driver.launch(stream, driver.kernel(0, cubin, "bad"), 1, 32, [])()
open(sys.argv[2], "w").close()
driver.wait(stream)
print("passed")
"""


@pytest.mark.gpu
class TestOnGpu:
    def test_the_real_trial_passes_a_sound_kernel(self):
        assert find_failure(get_driver().gpus()[0], "mma.sync") is None

    def test_this_process_goes_on_after_a_kernel_that_faults_and_one_that_hangs(self, tmp_path):
        assert measured().verified
        began = time.monotonic()
        assert "GPU 0 failed" in run_apart(["-c", BAD_KERNEL, "__trap();", str(tmp_path / "trap")], {}, 90)
        enough_to_launch_s = time.monotonic() - began + 2
        assert measured().verified
        failure = run_apart(["-c", BAD_KERNEL, SPIN, str(tmp_path / "spin")], {}, enough_to_launch_s)
        assert "had not ended" in failure and (tmp_path / "spin").exists()
        assert measured().verified

    def test_a_failed_trial_gives_a_right_result_that_is_flagged(self, monkeypatch):
        if get_driver().gpus()[0].capability[0] != 9:
            pytest.skip("relies on a trial of tcgen05 failing, as it does on Hopper")
        monkeypatch.setitem(choice._GEMMS, 9, choice._GEMMS[10])
        with pytest.warns(RuntimeWarning, match="failed its self-check"):
            result = measured()
        assert result.verified and result.fallback and result.kernel.startswith("mma.sync")
