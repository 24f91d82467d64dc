"""Systems that are derived from a datasheet, or from another system by changing one."""

import numpy as np
import pytest
from pytest import approx

from ctaflow.reports.views.system import system_report
from ctaflow.sim import Case, Settings, Workload, load_system, predict, predict_array
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.laws import LAWS, NEW_SM_BAND, SAME_SM_BAND
from ctaflow.sim.inputs.cells import case_from_cells, cells_from_case
from ctaflow.sim.inputs.profiles import PRESETS, save_profile, with_overrides
from ctaflow.sim.planner.evidence.changes import changed_keys
from ctaflow.sim.planner.runnable import why_not_run

H100 = load_system("hgx-h100")
AS_H20 = {"gpu.sms": 78, "gpu.bf16_tflop_s": 148, "gpu.hbm_gb_s": 4000, "power.limit_w": 400}
AS_L40S = {
    "gpu.sms": 142,
    "gpu.flop_per_cycle": 1024,
    "gpu.hbm_gb_s": 864,
    "gpu.l2_mb": 100.7,
    "power.top_clock_ghz": 2.49,
    "power.limit_w": 350,
}
DATASHEET = """
gpu.architecture = "hopper"
gpu.sms = 132
gpu.bf16_tflop_s = 989
gpu.memory_gb = 80
gpu.hbm_gb_s = 3350
gpu.l2_mb = 52.4
power.top_clock_ghz = 1.83
power.limit_w = 700
link.one_direction_gb_s = 450
"""


def gemm(system, strategy="single", **workload):
    case = Case(Workload(4096, (4096, 8192), **workload), system, devices=1, settings=Settings(strategy))
    return predict(case, engine="analytic")


def parameters(system):
    return {key: system[key] for key, _ in system.specs()}


@pytest.fixture
def profile(tmp_path):
    def load(text, name="mine"):
        (path := tmp_path / f"{name}.toml").write_text(text)
        return load_system(path)

    return load


def test_half_the_sms_with_half_the_l2_and_power_keep_the_clock():
    half = with_overrides(H100, {"gpu.sms": 66, "gpu.l2_mb": "0.5x", "power.limit_w": "0.5x"})
    halved = ("power.cycle_nj", "power.reserve_j", "gpu.l2_bytes_per_cycle")
    assert [half[key] / H100[key] for key in halved] == approx([0.5] * 3)
    assert half.power.clock_ghz(66 * 0.9) == approx(H100.power.clock_ghz(132 * 0.9))
    assert changed_keys(half) == ["gpu.sms", "gpu.l2_mb", "power.limit_w"]
    assert all(half.origin_of(key).origin == "derived" and half.origin_of(key).uncertainty for key in halved)


def test_power_goes_as_the_clock_to_the_one_and_a_half():
    def clock_ghz(system):
        return system.power.clock_ghz(132 * system.power.tensor_nj)

    low, lower = (with_overrides(H100, {"power.limit_w": watts}) for watts in (400, 50))
    assert clock_ghz(low) / clock_ghz(lower) == approx(4)


def test_an_h20_made_by_hand_is_not_held_back_by_power():
    prediction = gemm(with_overrides(H100, AS_H20))
    assert prediction.terms_us["lost_clock"] == approx(0)
    assert prediction.latency_us == approx(gemm(load_system("hgx-h20")).latency_us, rel=0.03)


def test_an_l40s_made_by_hand_is_near_the_fitted_one():
    fitted = load_system("pcie-l40s")
    assert gemm(with_overrides(H100, AS_L40S)).latency_us == approx(gemm(fitted).latency_us, rel=0.15)
    ada = with_overrides(H100, {**AS_L40S, "gpu.architecture": "ada", "link.topology": "pcie"})
    assert gemm(ada).latency_us == approx(gemm(fitted).latency_us, rel=0.01)
    assert (ada.collectives.sms, ada.link.switch_reduction, ada.launch) == (4, False, H100.launch)


def test_what_the_user_sets_stays_in_any_order():
    together = with_overrides(H100, {"power.cycle_nj": "1x", "gpu.sms": 100})
    in_turn = with_overrides(with_overrides(H100, {"power.cycle_nj": "1x"}), {"gpu.sms": 100})
    assert together.power.cycle_nj == in_turn.power.cycle_nj == H100.power.cycle_nj


@pytest.mark.parametrize("change", [{"gpu.sms": 132}, {"link.one_direction_gb_s": 50}, {"gpu.memory_gb": 40}])
def test_a_change_with_no_dependants_moves_nothing_else(change):
    system = with_overrides(H100, change)
    assert (parameters(system), system.derivation) == (parameters(H100) | change, None)


def test_a_row_of_a_case_table_gives_the_derived_system_again():
    case = gemm(with_overrides(H100, AS_H20)).case
    assert parameters(case_from_cells(cells_from_case(case)).system) == parameters(case.system)


def test_arrays_and_levers_agree_with_set():
    base, key = gemm(H100), "gpu.flop_per_cycle"
    doubled_us = gemm(with_overrides(H100, {key: "2x"})).latency_us
    array_us = predict_array(base.case, parameters={key: np.array([4096.0, 8192.0])})
    assert array_us == approx([base.latency_us, doubled_us])
    assert base.levers[key] == approx(1 - doubled_us / base.latency_us)


def test_a_datasheet_is_enough(profile):
    system = profile(DATASHEET)
    assert gemm(system).latency_us == approx(gemm(H100).latency_us, rel=0.04)
    assert (system.gpu.model, system.notes) == ("mine", ())
    assert system.gpu.flop_per_cycle == approx(4096, rel=1e-3)
    assert system.origin_of("gpu.flop_per_cycle").origin == "datasheet"
    assert all(system.origin_of(key).origin == "derived" for key in LAWS)
    shown = system_report(system).data
    assert shown["basis"].startswith("Derived")
    assert shown["parameters"]["power.cycle_nj"]["uncertainty"] > 0


def test_a_datasheet_names_the_figures_that_it_lacks(profile):
    (note,) = profile(DATASHEET.replace("gpu.l2_mb = 52.4", "")).notes
    assert "gpu.l2_mb = 62.9" in note


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpu.flop_per_cycle = 4096", "gpu.bf16_tflop_s and gpu.flop_per_cycle say the same"),
        ("gpu.fp4_tflop_s = 4000", "Hopper has no such type"),
        ("gpu.fp8_tflop_s = 1e6", "gpu.fp8_tflop_s = 1e.06 makes .* every peak is in TFLOP/s"),
        ("gpu.fp8_tflops = 2000\ngpu.fp8_tflop_s = 2000", "given twice"),
        ("gpu.fp9_tflop_s = 2000", "Did you mean 'gpu.fp"),
    ],
)
def test_a_fault_in_a_datasheet_is_named(profile, line, message):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        profile(DATASHEET + line)


def test_a_derived_system_is_never_validated_even_under_a_measured_name(profile, tmp_path):
    assert gemm(H100).evidence.validated
    system = profile(DATASHEET + 'gpu.model = "h200"')
    save_profile(system, tmp_path / "saved.toml")
    again = load_system(tmp_path / "saved.toml")
    assert parameters(again) == parameters(system)
    for each in (system, again, with_overrides(H100, {"gpu.hbm_gb_s": "2x"})):
        evidence = gemm(each).evidence
        assert (evidence.validated, evidence.band) == (False, SAME_SM_BAND)


def test_a_profile_with_its_own_validation_keeps_every_inherited_value():
    stored = load_system("tests/stored/62e6e9c/typed/profile.toml")
    assert (stored.gpu.sms, stored.derivation) == (120, None)
    assert stored.power == load_system("hgx-h200").power


@pytest.mark.parametrize(
    ("preset", "band"),
    [
        *((name, SAME_SM_BAND) for name in ("hgx-b300", "gb300-nvl72")),
        *((name, NEW_SM_BAND) for name in ("hgx-a100", "hgx-h20", "pcie-rtx-pro-6000")),
    ],
)
def test_a_derived_preset_says_so(preset, band):
    system = load_system(preset)
    evidence = gemm(system).evidence
    assert not evidence.validated
    assert evidence.band >= band
    assert "derived" in evidence.summary
    assert system_report(system).data["basis"].startswith("Derived")


@pytest.mark.parametrize("preset", ["gb200-nvl72", "pcie-l40s"])
def test_a_preset_fitted_to_gemms_vouches_only_for_those(preset):
    system = load_system(preset)
    assert gemm(system).evidence.validated
    for other in (gemm(system, "pipeline"), gemm(system, dtype="fp8")):
        assert not other.evidence.validated
        assert other.evidence.band >= SAME_SM_BAND


@pytest.mark.parametrize(
    ("preset", "dtype"),
    [("hgx-a100", "fp8"), ("hgx-a100", "fp8_block"), ("pcie-l40s", "fp4"), ("hgx-h20", "fp4")],
)
def test_a_type_that_the_gpu_lacks_is_refused(preset, dtype):
    with pytest.raises(InputError, match=f"{preset} has no tensor cores for {dtype}"):
        gemm(load_system(preset), dtype=dtype)


@pytest.mark.parametrize(
    ("preset", "strategy", "lack"),
    [
        ("hgx-a100", "single", "Ampere"),
        ("pcie-l40s", "single", "Ada"),
        ("pcie-rtx-pro-6000", "pipeline", "portable mma.sync"),
        ("pcie-rtx-pro-6000", "single", None),
        ("hgx-h20", "pipeline", None),
    ],
)
def test_a_run_is_offered_only_on_gpus_that_the_runtime_supports(preset, strategy, lack):
    reason = why_not_run(gemm(load_system(preset), strategy).case)
    assert reason is None if lack is None else lack in reason


def test_a_run_is_not_offered_across_the_hosts_of_a_rack():
    def reason(devices):
        return why_not_run(
            Case(Workload(), load_system("gb300-nvl72"), devices=devices, settings=Settings("tp"))
        )

    assert reason(4) is None
    assert "hosts" in reason(8)


@pytest.mark.parametrize(
    "preset", [name for name in PRESETS if load_system(name).gpu.tensor_cores.rows == 16]
)
def test_our_portable_kernel_is_slower_than_cublas(preset):
    assert 0.6 < gemm(load_system(preset), "pipeline").speed_vs_cublas < 1


@pytest.mark.parametrize(
    ("right", "wrong", "note"),
    [
        ("= 3350", "= 3.35", "gpu.hbm_gb_s = 3.35 GB/s is over 30 times below"),
        ("= 80", "= 81559", "gpu.memory_gb = 81559 GB is over 30 times above"),
        ("= 52.4", "= 51200", "gpu.l2_mb = 51200 MB is over 30 times above"),
        ("= 700", "= 700000", "power.limit_w = 700000 W is over 30 times above"),
        ("= 450", "= 0.45", "link.one_direction_gb_s = 0.45 GB/s is over 30 times below"),
        ("= 989", "= 0.989", "gpu.bf16_tflop_s = 0.989 TFLOP/s is over 30 times below"),
        ("= 989", "= 1979", "gpu.bf16_tflop_s = 1979 TFLOP/s is twice what Hopper's SMs do"),
        ("= 989", "= 989\ngpu.fp8_tflop_s = 3958", "gpu.fp8_tflop_s = 3958 TFLOP/s is twice"),
    ],
)
def test_a_figure_in_another_unit_or_a_sparse_peak_is_named(profile, right, wrong, note):
    assert profile(DATASHEET).notes == ()
    (found,) = profile(DATASHEET.replace(right, wrong), "wrong").notes
    assert found.startswith(note)


def test_a_figure_that_is_set_in_another_unit_is_named():
    assert "Check its unit" in with_overrides(H100, {"gpu.hbm_gb_s": 4.8}).notes[-1]
