"""Validation's figures on rows worked by hand, and the overlay of traces."""

from dataclasses import replace

import pytest

from ctaflow.calibrate import validate
from ctaflow.calibrate.groups import pick_losses
from ctaflow.calibrate.holdout import is_held_out
from ctaflow.calibrate.overlay import overlay
from ctaflow.calibrate.results import CheckedRow, Errors
from ctaflow.calibrate.trace_tables import load_trace, save_trace
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.planner import latency_us
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import candidates

H200 = load_system("hgx-h200")


def test_errors_are_absolute():
    errors = Errors.of([-0.1, *[0.01] * 9, 0.03])
    assert (errors.rows, errors.mean, errors.p90, errors.worst) == pytest.approx((11, 0.02, 0.03, 0.1))


def test_a_layer_is_held_out_at_every_token_count():
    layers = [(width, 4096) for width in range(1024, 9216, 128)]
    verdicts = [{is_held_out(Workload(tokens, dims)) for tokens in (1, 1024, 1025)} for dims in layers]
    assert all(len(verdict) == 1 for verdict in verdicts)
    assert 0.2 < verdicts.count({True}) / len(layers) < 0.5


def test_the_loss_is_that_of_the_predicted_winner_in_each_contest():
    def row(tokens, strategy, measured_us, predicted_us):
        case = Case(Workload(tokens), H200, settings=Settings(strategy))
        return CheckedRow(
            case=case, group="", source="", measured_us=measured_us, predicted_us=predicted_us, held_out=True
        )

    rows = [
        row(1, "tp", 100, 99),
        row(1, "pipeline", 110, 90),
        row(2, "tp", 50, 10),
        row(2, "single", 90, 20),
    ]
    assert list(pick_losses([*rows, row(3, "tp", 1, 2)])) == pytest.approx([0.1, 0.0])


@pytest.mark.parametrize(("tolerance", "passed"), [(0.21, True), (0.19, False)])
def test_the_tolerance_decides(tmp_path, tolerance, passed):
    case = Case(Workload(4096, (4104, 4104)), H200, devices=1, settings=Settings("single"))
    (table := tmp_path / "rows.csv").write_text(
        "system,devices,tokens,dims,strategy,latency_us\n"
        f"hgx-h200,1,4096,4104-4104,single,{latency_us(case) * 1.25}\nhgx-h200,1,64,64-64,single,\n"
    )
    result = validate(table, tolerance=tolerance)
    assert result.passed is passed
    assert [row.error for row in result.rows] == pytest.approx([-0.2])
    assert result.rows[0].held_out
    assert "line 3" in result.notes[0]


def test_bad_requests_are_refused(tmp_path):
    (table := tmp_path / "rows.csv").write_text("system,tokens\nhgx-h200,128\n")
    with pytest.raises(InputError, match="has a latency_us"):
        validate(table)
    with pytest.raises(InputError, match="tolerance"):
        validate(tolerance=float("nan"))
    with pytest.raises(InputError, match="no shipped row"):
        validate(system=load_system("gb300-nvl72"))


@pytest.fixture(scope="module")
def run():
    settings = Settings("pipeline", split="layers", kernel="plain")
    case = candidates(Case(Workload(2048, (2048,) * 3), H200, sms=32, settings=settings))[0]
    return case, Trial(case).trace()


def test_a_saved_trace_lies_on_its_own_simulation(run, tmp_path):
    save_trace(tmp_path, *run)
    result = overlay(*load_trace(tmp_path))
    assert result.parts_at_us is None
    for measured, simulated in result.stages.values():
        assert measured.tile_us == pytest.approx(simulated.tile_us, abs=0.02)


def test_the_overlay_finds_the_stage_and_the_time_of_a_delay(run):
    case, trace = run
    ctas = trace.ctas.copy()
    late = (ctas["operation"] == 1) & (ctas["start_us"] > 50)
    for moment in ("start_us", "end_us", "signalled_us"):
        ctas[moment][late] += 10

    result = overlay(case, replace(trace, ctas=ctas, origin="measured"))

    assert result.parts_at_us == pytest.approx(ctas["signalled_us"][late].min() - ctas["start_us"].min())
    assert f"in {trace.operations[1]}" in result.summary
