"""The scaling laws against the shipped GEMMs of a GPU whose rows are hidden."""

from dataclasses import replace

import pytest

from ctaflow.calibrate import hiding, validate_laws
from ctaflow.calibrate.derived import DERIVED, read_datasheet
from ctaflow.calibrate.measurements import SHIPPED, read_measurements
from ctaflow.calibrate.observations import collective_observations
from ctaflow.calibrate.results import no_progress
from ctaflow.sim.hardware.laws import CHIP_FIGURES, LAWS
from ctaflow.sim.inputs.nccl_log import CollectiveTime
from ctaflow.sim.inputs.profiles import SOURCES, from_datasheet, load_system


@pytest.mark.exhaustive
def test_the_laws_meet_their_target_and_their_bands():
    validation = validate_laws(engine="analytic")
    assert [group.name.split()[0] for group in validation.groups if group.judged] == [
        *("H100", "B200", "GB200", "L40S")
    ]
    assert validation.passed
    for group in validation.groups:
        assert group.fitted is None
        assert group.held_out.p90 <= min(row.band for row in validation.rows if row.group == group.name)


def test_nothing_of_a_hidden_gpu_reaches_its_prediction(monkeypatch):
    """GB200's preset started from B200's values, so the check must not use it as it is."""
    gemms = read_measurements([SHIPPED / "gemm_other.csv"])
    gemms = replace(gemms, cases=gemms.cases[::6])

    def derived():
        sources = hiding._visible_sources("hgx-b200", ["hgx-b200"], gemms, no_progress)
        return hiding._from_figures("hgx-b200", sources)

    def spoilt(name):
        system = load_system(name)
        return system.varied(dict.fromkeys(LAWS, 1.0)) if system.gpu.architecture == "blackwell" else system

    clean = derived()
    monkeypatch.setattr(hiding, "load_system", spoilt)
    assert (derived().power, derived().gpu) == (clean.power, clean.gpu)


@pytest.mark.parametrize("name", [name for name in DERIVED if not load_system(name).is_measured])
def test_a_derived_preset_is_what_its_datasheet_gives_today(name):
    shipped = load_system(name)
    fresh = from_datasheet(name, read_datasheet(name), [load_system(each) for each in SOURCES])
    keys = (*CHIP_FIGURES, *LAWS, "gpu.hbm_efficiency", "cublas.epilogue_cycles")
    assert [fresh[key] for key in keys] == pytest.approx([shipped[key] for key in keys])


@pytest.mark.parametrize("name", ["hgx-a100", "pcie-l40s", "pcie-rtx-pro-6000"])
def test_all_reduces_are_within_a_tenth(name):
    system = load_system(name)
    rows = read_measurements([SHIPPED / "nccl.csv"]).on(system.gpu.model).of_kind(CollectiveTime)
    (seen,) = collective_observations(rows)
    assert abs(seen.predict(system)[:, 0] / seen.measured - 1).mean() < 0.1
