"""The verdict that a lab's times give."""

import json
from dataclasses import replace

import pytest

from ctaflow.calibrate.bench import key_cases
from ctaflow.calibrate.lab.results import LabResults, TimedCase
from ctaflow.reports.paper.claims import scaling_duels
from ctaflow.reports.views.lab import lab_report
from ctaflow.sim import load_system
from ctaflow.sim.hardware.records import Machine

H200 = load_system("hgx-h200")


def timed(cases, pipeline_us, stage="paper"):
    """Every baseline takes 1000 µs, and the paper's kernel 50 more than ours. All were predicted to tie."""

    def time_us(settings):
        return pipeline_us + 50 * (settings.kernel == "plain") if settings.strategy == "pipeline" else 1000

    return tuple(
        TimedCase(case=case, stage=stage, measured_us=time_us(case.settings), spread=0.02, predicted_us=900)
        for case in cases
    )


def report_data(gpus, times):
    empty = {"health": (), "checks": (), "stages": {}, "setbacks": (), "calibration": None}
    lab = LabResults(machine=Machine(gpu="h200", gpus=gpus), system=H200, gpus=gpus, times=times, **empty)
    return json.loads(lab_report(lab).to_json())


@pytest.mark.parametrize(
    ("pipeline_us", "finding"),
    [(600, "holds"), (740, "holds"), (800, "smaller"), (985, "tie"), (1100, "reversed")],
)
def test_a_gain_is_held_to_the_published_one_and_to_the_noise(pipeline_us, finding):
    duels = {
        duel.baseline: duel for duel in scaling_duels(timed(key_cases.paper_cases(H200, 2), pipeline_us))
    }
    tp = duels["tp"]
    assert (tp.finding, tp.published, tp.predicted) == (finding, 0.29, 0)
    assert (tp.measured, tp.with_paper_kernel) == pytest.approx(
        (1 - pipeline_us / 1e3, 0.95 - pipeline_us / 1e3)
    )
    assert (duels["best"].published, duels["best"].tried) == (None, 4)


def test_a_baseline_counts_at_its_fastest_setting():
    times = timed(key_cases.paper_cases(H200, 2), 700)
    direct = next(run for run in times if run.case.settings.handoff == "direct")
    swept = replace(direct.case, settings=replace(direct.case.settings, chunk_rows=512))
    duels = scaling_duels([*times, replace(direct, case=swept, measured_us=690)])
    assert [(duel.baseline, duel.finding) for duel in duels] == [
        ("direct", "tie"),
        ("tp", "holds"),
        ("best", "tie"),
    ]


def test_a_node_gets_a_verdict_on_the_paper_and_on_llama_70b():
    times = timed(key_cases.paper_cases(H200, 8), 700) + timed(key_cases.model_cases(H200, 8), 1100, "models")
    verdict = report_data(8, times)["verdict"]
    assert (
        "measured 6 on H200s, where it used B200s: 4 came out within" in verdict
        and "2 came out smaller" in verdict
    )
    assert "llama-3.1-70b at 8,192 tokens on 8 GPUs, the pipeline loses" in verdict
    assert "measured gain of -10.0%, where +0.0% was predicted" in verdict


def test_partitions_and_shares_get_no_verdict_and_no_published_figure():
    data = report_data(1, timed([*key_cases.paper_cases(H200, 1), *key_cases.model_cases(H200, 1)], 500))
    duels = [*data["claims"]["scaling"], *data["claims"]["models"]]
    assert data["verdict"].startswith("There is no verdict") and len(duels) == 11
    assert {(duel["on_gpus"], duel["finding"], duel["published_gain"]) for duel in duels} == {
        (False, None, None)
    }


def test_partitions_do_not_stand_in_for_the_gpus_that_a_node_has_not_timed_yet():
    data = report_data(8, timed(key_cases.paper_cases(H200, 1), 500))
    assert "no verdict" in data["verdict"] and data["claims"]["scaling"] == []
