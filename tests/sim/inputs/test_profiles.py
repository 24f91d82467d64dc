import pickle
from dataclasses import replace

import numpy as np
import pytest

from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.laws import LAWS
from ctaflow.sim.hardware.parameters import Provenance
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.inputs.profiles import PRESETS, load_system, save_profile

PROFILE = """version = 1
base = "hgx-h100"

[gpu]
sms = 120

[link]
one_direction_gb_s = { value = 300.5, origin = "measured", uncertainty = 2.5 }
topology = "direct"
switch_multicast = false
"""
CHANGES = {
    "gpu.sms": 120,
    "link.one_direction_gb_s": 300.5,
    "link.topology": "direct",
    "link.switch_multicast": False,
}


def parameters(system):
    return {key: system[key] for key, _ in system.specs()}


def check_profile(path):
    system = load_system(path)
    assert parameters(system) == parameters(load_system("hgx-h100", CHANGES))
    assert parameters(system).items() >= CHANGES.items()
    assert system.provenance["link.one_direction_gb_s"] == Provenance("measured", "", 2.5)
    assert system.provenance["gpu.sms"].origin == "assumed"
    assert system.provenance["gpu.hbm_gb_s"].origin == "datasheet"


def test_a_profile_however_it_was_saved(write, resave):
    check_profile(write(resave(PROFILE)))


def test_a_profile_with_decimal_commas_semicolons_and_no_quotes(write):
    check_profile(write(PROFILE.replace(",", ";").replace(".", ",").replace('"', "")))


def test_the_presets_that_are_promised():
    assert {"hgx-h100", "hgx-h200", "hgx-b200", "gb200-nvl72", "h100-direct", "paper-b200"} <= set(PRESETS)
    assert load_system(" HGX_H200 ") is load_system("hgx-h200")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_saved_system_reads_back_whole(tmp_path, preset):
    system = replace(
        load_system(preset, {"gpu.sms": 100}).varied({"link.latency_us": np.float64(1 / 3)}),
        description='Line one\n"two" \\ µ',
        machines=(Machine(gpu="h200", driver="580.1"),),
    )
    save_profile(system, tmp_path / "saved.toml")
    again = load_system(tmp_path / "saved.toml")
    assert parameters(again) == parameters(system)
    for name in ("name", "description", "overrides", "notes", "machines", "measured", "validation"):
        assert getattr(again, name) == getattr(system, name)
    assert system.provenance.items() <= again.provenance.items()


def test_a_base_is_found_beside_its_profile_and_an_edit_is_seen(write):
    write(PROFILE, "bases/lab.toml")
    child = write('base = "bases/lab.toml"\nnode.gpus = 4', "child.toml")
    assert (load_system(child).name, load_system(child).gpu.sms, load_system(child).node.gpus) == (
        "child",
        120,
        4,
    )
    write(PROFILE.replace("120", "110"), "bases/lab.toml")
    assert load_system(child).gpu.sms == 110


def test_a_cycle_of_bases_is_refused(write):
    write('base = "sub/../a.toml"', "b.toml")
    write("", "sub/empty")
    with pytest.raises(InputError, match="cycle"):
        load_system(write('base = "b.toml"', "a.toml"))


def test_a_change_to_a_validated_base_is_recorded(write):
    accuracy = (
        'validation = [{ gpu = "h100", link = "none", strategy = "single", kernel = "cublas", devices = 1, '
        "rows = 9, mean = 0.02, worst = 0.05, band = 0.04, analytic_band = 0.04 }]\n"
    )
    base = write(accuracy + PROFILE, "base.toml")
    child = load_system(write('base = "base.toml"\n[gpu]\nsms = 120\nhbm_gb_s = 1000', "child.toml"))
    assert load_system(base).overrides == {}
    assert child.overrides == {"gpu.hbm_gb_s": 1000}
    assert child.validation[0].rows == 9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sms", "smss", "line 5: unknown parameter 'gpu.smss'. Did you mean 'gpu.sms'"),
        ("[link]", "[lnk]", "line 7: unknown key 'lnk'. Did you mean 'link'"),
        ("hgx-h100", "hgx-h10", "line 2: unknown system 'hgx-h10'. Did you mean 'hgx-h100'"),
        ("origin", "orign", "line 8.*Did you mean 'origin'"),
        ("measured", "mesured", "line 8.*Did you mean 'measured'"),
        ("value = 300.5,", "", "lacks the key 'value'"),
        ("300.5", "nan", "line 8: link.one_direction_gb_s must be a finite number"),
        ("300.5", "0", "line 8: link.one_direction_gb_s must be from"),
        ("300.5", "1,234", "line 8.*ambiguous"),
        ("2.5", "-2.5", "uncertainty"),
        ("120", "120.5", "line 5: gpu.sms must be a whole number"),
        ("sms = 120", "sms = 120\nSMS = 100", "gpu.sms is given twice"),
        ("version = 1", "version = 2", "line 1: this is format version 2"),
        ("version = 1", 'machines = [{ gpu = "a", drivr = "b" }]', "Did you mean 'driver'"),
        (PROFILE, "", "no parameter and no base"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(write, old, new, message):
    with pytest.raises(InputError, match=f"lab.toml.*{message}"):
        load_system(write(PROFILE.replace(old, new), "lab.toml"))


def test_a_profile_with_no_base_says_what_it_leaves_to_defaults(write):
    assert "defaults" in load_system(write("gpu.sms = 100")).notes[0]


def test_overrides_are_typed_and_recorded():
    base = load_system("hgx-h100")
    system = load_system("hgx-h100", {"GPU.SMS": "100", "gpu.hbm_gb_s": "0,5x", "link.latency_us": "2 us"})
    expected = {"gpu.sms": 100, "gpu.hbm_gb_s": base.gpu.hbm_gb_s / 2, "link.latency_us": 2.0}
    assert system.overrides == expected
    derived = {key: system[key] for key in LAWS}
    assert parameters(pickle.loads(pickle.dumps(system))) == parameters(base) | expected | derived
    assert system.provenance["gpu.hbm_gb_s"].origin == "assumed"
    assert base.overrides == {}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("hbm_gb_s", 1, "Did you mean 'gpu.hbm_gb_s'"),
        ("link.bandwidth_gb_s", 1, "unknown parameter"),
        ("link.speed", 1, "link has: .*one_direction_gb_s"),
        ("gpu.sms", 0, "gpu.sms must be from 1"),
        ("gpu.hbm_gb_s", "-1", "gpu.hbm_gb_s must be from"),
        ("gpu.hbm_gb_s", "1e308x", "gpu.hbm_gb_s"),
        ("link.topology", "swich", "Did you mean 'switch'"),
    ],
)
def test_a_bad_override_is_refused_by_name(key, value, message):
    with pytest.raises(InputError, match=message):
        load_system("hgx-h100", {key: value})


def test_a_link_typed_as_both_directions_gets_a_note(write):
    def notes(system):
        return [note for note in system.notes if "nominal" in note]

    (note,) = notes(load_system("hgx-h100", {"link.one_direction_gb_s": 900}))
    assert "nominal 450 GB/s" in note
    assert "one direction" in note
    assert notes(load_system(write(PROFILE.replace("300.5", "900")))) == [note]
    assert not notes(load_system("hgx-h100", {"link.one_direction_gb_s": 450}))
    assert not notes(load_system("hgx-b200", {"link.one_direction_gb_s": 900}))


def test_a_sparse_peak_gets_a_note():
    assert "dense" in load_system("hgx-h100", {"gpu.flop_per_cycle": "2x"}).notes[-1]
