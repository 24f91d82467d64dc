"""`compare --measure` and `reproduce --measure` keep each result as it arrives, and resume."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from ctaflow import runtime
from ctaflow.calibrate.measurements import read_measurements
from ctaflow.reports import comparison_report, keeping, reproduce, reproducing
from ctaflow.reports.keeping import KeptMeasurements
from ctaflow.reports.measuring import measure_comparison
from ctaflow.reports.paper import experiments
from ctaflow.sim.errors import InputError
from ctaflow.sim.planner import resolve

from ..runtime.stand_in import StandIn


@pytest.fixture
def machine(monkeypatch, tmp_path, measurement_of):
    """A made-up node in an empty folder. Its runs can be interrupted, or given faults."""
    state = SimpleNamespace(driver=StandIn(4), runs=[], interrupt_at=None, faults={})

    def measure(case, **_):
        if len(state.runs) == state.interrupt_at:
            raise KeyboardInterrupt
        state.runs.append(case)
        faults = state.faults.get(case.settings.strategy, {})
        return measurement_of(resolve(case, "analytic"), 100.25 + len(state.runs), **faults)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(keeping, "get_driver", lambda: state.driver)
    monkeypatch.setattr(runtime, "measure", measure)
    monkeypatch.setattr(runtime, "measure_best", measure)
    return state


def measured(comparison, folder=None):
    return measure_comparison(comparison, kept=KeptMeasurements(folder))


def kept_rows():
    return read_measurements([KeptMeasurements().folder]).cases


def test_an_interrupted_comparison_keeps_its_rows_and_resumes(machine, comparison):
    machine.interrupt_at = 3
    with pytest.raises(KeyboardInterrupt):
        measured(comparison)
    assert [row.latency_us for row in kept_rows()] == pytest.approx([101.25, 102.25, 103.25], abs=0.06)

    machine.interrupt_at = None
    resumed = measured(comparison)
    assert len(machine.runs) == len(kept_rows()) == len(comparison.results)
    assert "3 were already there" in resumed.notes[0]
    assert [row.case for row in kept_rows()] == [run.case for run in resumed.runs.values()]


def test_a_resumed_report_is_the_same(machine, comparison):
    first, second = (replace(measured(comparison), notes=()) for _ in range(2))
    assert comparison_report(comparison, first).to_json() == comparison_report(comparison, second).to_json()


@pytest.mark.parametrize("fault", [{"error": 0.5}, {"fallback": True}, {"error": None, "check_failure": "x"}])
def test_a_doubtful_time_is_kept_out_of_the_fit_and_taken_again(machine, comparison, fault):
    machine.faults = {"tp": fault}
    took_us = measured(comparison).runs["tp"].latency_us
    assert "tp" not in {row.case.settings.strategy for row in kept_rows()}
    assert str(round(took_us, 1)) in (KeptMeasurements().folder / "cases.csv").read_text()

    machine.faults = {}
    assert measured(comparison).runs["tp"].verified
    assert len(machine.runs) == len(comparison.results) + 1


def test_another_node_gets_none_of_these_times(machine, comparison):
    measured(comparison)
    machine.driver._gpus = tuple(replace(gpu, uuid=f"{gpu.uuid}b") for gpu in machine.driver.gpus())
    measured(comparison)
    machine.driver = StandIn(8)
    measured(comparison)
    assert len(machine.runs) == 3 * len(comparison.results)


def test_a_row_names_the_gpu_that_ran_it(machine, comparison):
    machine.driver = StandIn(4, name="NVIDIA H800")
    measured(comparison)
    assert {row.gpu for row in kept_rows()} == {"h800"}


def test_two_commands_and_a_users_column_share_a_folder(machine, comparison, measurement_of):
    first, second = KeptMeasurements(), KeptMeasurements()
    cases = [result.case for result in comparison.results[:3]]
    first.get(cases[0], lambda: measurement_of(cases[0], 1))
    second.get(cases[1], lambda: measurement_of(cases[1], 2))
    table = first.folder / "cases.csv"
    table.write_text("".join(f"{line},x_mine\n" for line in table.read_text().splitlines()))
    first.get(cases[2], lambda: measurement_of(cases[2], 3))
    assert [row.latency_us for row in kept_rows()] == [1, 2, 3]
    assert table.read_text().count("x_mine") == 3


def test_damaged_details_are_measured_again(machine, comparison):
    measured(comparison)
    next((KeptMeasurements().folder / "details").iterdir()).write_text("{")
    measured(comparison)
    assert len(machine.runs) == len(comparison.results) + 1


def test_a_trace_is_kept_with_its_time(machine, pipelined, measurement_of):
    run = measurement_of(pipelined.case, 5, trace=pipelined.trace)
    KeptMeasurements().get(run.case, lambda: run, trace=True)
    again = KeptMeasurements().get(run.case, pytest.fail, trace=True)
    assert again.trace.ctas["end_us"].max() == pytest.approx(run.trace.ctas["end_us"].max())


def test_a_folder_that_cannot_be_written_is_refused_before_any_run(machine, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"):
        KeptMeasurements(tmp_path / "file" / "rows")


def test_an_interrupted_reproduction_resumes(machine, monkeypatch):
    monkeypatch.setattr(runtime, "detect_preset", lambda: "hgx-h200")
    monkeypatch.setattr(runtime, "doctor", lambda: SimpleNamespace(gpus=machine.driver.gpus()[:2]))
    monkeypatch.setattr(reproducing, "fitted_band", lambda: 4)
    monkeypatch.setattr(reproducing, "run_checks", lambda *_: None)
    monkeypatch.setattr(experiments, "_integration", lambda *_: None)
    machine.interrupt_at = 9
    with pytest.raises(KeyboardInterrupt):
        reproduce(engine="analytic", measure=True)
    assert len(kept_rows()) == 9

    machine.interrupt_at = None
    local = reproduce(engine="analytic", measure=True).local
    assert len(set(machine.runs)) == len(machine.runs) == len(kept_rows()) > 9
    assert local.measured.scaling[0].pipeline_us == 101.25 and "9 were already there" in local.notes[-1]
