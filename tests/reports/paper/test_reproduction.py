import json
import math
from dataclasses import replace
from functools import partial

import pytest
from matplotlib.figure import Figure

from ctaflow import runtime
from ctaflow.reports import reproduce
from ctaflow.reports.paper import published
from ctaflow.reports.paper.bench import PaperBench, measure_time
from ctaflow.reports.paper.experiments import run_experiments
from ctaflow.reports.paper.results import LocalRun
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.inputs.profiles import load_system


@pytest.fixture(scope="module")
def reproduction():
    return reproduce(engine="analytic")


def test_the_gains_on_tp_are_the_papers_and_follow_from_arithmetic(reproduction):
    assert reproduction.checks.gains_by_arithmetic == pytest.approx({2: 0.272, 4: 0.447, 8: 0.583}, abs=1e-3)
    gains = {scaling.devices: scaling.gain("tp") for scaling in reproduction.predicted.scaling}
    assert gains == pytest.approx(published.GAINS["tp"], abs=0.04)


def test_the_persistent_kernel_has_the_papers_times_and_the_classical_one_costs_more(reproduction):
    plain, classical = (reproduction.predicted.integrations[kernel] for kernel in ("plain", "classical"))
    assert (plain.alone_us, plain.producer_us, plain.consumer_us) == pytest.approx(
        (1080, 1090, 1165), rel=0.03
    )
    assert classical.producer_us / classical.alone_us > 1.1


def test_the_gain_fades_with_few_tokens_and_against_stronger_baselines(reproduction):
    gains = {point.tokens: point.gain for point in reproduction.predicted.token_sweep}
    assert gains[512] < 0 < gains[4096] < gains[16384]
    for scaling in reproduction.predicted.scaling:
        assert scaling.gain("copy") < scaling.gain("direct") and scaling.gain("tp_overlap") < scaling.gain(
            "tp"
        )


def test_the_steps_lead_from_the_papers_gain_to_a_draw(reproduction):
    first, *_, last = reproduction.checks.steps
    assert first.gain > 0.25 and abs(last.gain) < 0.08


def test_a_miss_is_shown(reproduction, printed):
    two, *others = reproduction.predicted.scaling
    predicted = replace(reproduction.predicted, scaling=(replace(two, tp_us=two.pipeline_us), *others))
    text = " ".join(printed(replace(reproduction, predicted=predicted).report(), 80).split())
    assert "tp on 2 GPUs by -29.0" in text


@pytest.mark.parametrize(("gpus", "places"), [(1, {(2, 64), (4, 32), (8, 16)}), (4, {(2, None), (4, None)})])
def test_measuring_uses_the_devices_at_hand_and_leaves_out_what_says_nothing(
    reproduction, monkeypatch, measurement_of, printed, gpus, places
):
    def measure(case, **options):
        asked.append(case)
        if case.settings.strategy == "tp_overlap":
            raise HardwareError("no NCCL")
        return measurement_of(case, 100.0 + case.devices, fallback=case.settings.kernel == "classical")

    asked, notes = [], []
    monkeypatch.setattr(runtime, "measure", measure)
    bench = PaperBench(
        system=load_system("hgx-h200"), band=4, timer=partial(measure_time, notes=notes), gpus=gpus
    )
    measured = run_experiments(bench, bench, lambda: None)
    assert {(case.devices, case.sms) for case in asked if case.settings.strategy == "tp"} == places
    assert math.isnan(measured.integrations["classical"].consumer_us)
    assert math.isnan(measured.scaling[0].gain("tp_overlap")) and measured.scaling[0].gain("tp") == 0

    local = LocalRun(
        system=bench.system,
        partitions=gpus == 1,
        measured=measured,
        predicted=measured,
        notes=tuple(set(notes)),
    )
    report = replace(reproduction, local=local).report()
    assert "no NCCL" in printed(report) and "nan" not in printed(report).split()
    assert json.loads(report.to_json())["this_machine"]["measured"]["scaling"][0]["tp_us"] == 102
    assert len({chart.name for chart in report.charts}) == len(report.charts)
    for chart in report.charts if gpus == 1 else ():
        chart.draw(Figure())
