"""Programs that follow the first release's manual keep working. `tests/stored/` tests its files.

The calls and command lines here are spelt as that manual spells them. Change one only together with an
upgrade step in CHANGELOG.md. Whatever needs a GPU is checked as far as its names and arguments.
"""

import inspect
import json
import shlex

import numpy as np
import pytest
import typer

from ctaflow import calibrate, reports, runtime
from ctaflow.calibrate import node
from ctaflow.cli.app import app
from ctaflow.sim import (
    Case,
    Comparison,
    CtaflowError,
    HardwareError,
    InputError,
    Prediction,
    Settings,
    StallError,
    System,
    Timing,
    Trace,
    UserKernel,
    Workload,
    compare,
    load_model,
    load_system,
    predict,
    predict_array,
)

CASE_OPTIONS = (
    "--system hgx-h200 --set link.latency_us=2x --devices 4 --sms 32 --as-device 3 --tokens 8k "
    "--model config.json --scope layer --dims 4096-14336-4096 --activation swiglu --bias --residual "
    "--norm rms --blocks 2 --dtype fp8 --routing even --io first --strategy pipeline --groups 2 "
    "--split interleaved --expert-split width --chunk-rows 256 --handoff copy --kernel tuned "
    "--tile 128x256x64 --first-tile 128x128x64 --band 6 --release row --duty looped --repeats 20 "
    "--launch served --launch-us 5 --engine analytic --trace trace.json"
)
OUTPUT_OPTIONS = "--json --report page.html --figures folder --figure-format svg"
COMMAND_LINES = (
    f"compare {CASE_OPTIONS} {OUTPUT_OPTIONS} --measure --jobs 2",
    f"predict {CASE_OPTIONS} {OUTPUT_OPTIONS} --cases -",
    f"run {CASE_OPTIONS} {OUTPUT_OPTIONS} --cases cases.csv --checkpoint --layer 3",
    f"sweep study.toml {OUTPUT_OPTIONS} --output rows.csv --jobs 2 --dask local",
    f"reproduce {OUTPUT_OPTIONS} --measure",
    "calibrate measured.csv all_reduce.log --system hgx-h200 --set gpu.sms=120 --output my-node.toml",
    "calibrate --presets lab.rows --output lab-presets",
    f"validate {OUTPUT_OPTIONS} --cases mine.csv --tolerance 5% --measure",
    "validate --node --system hgx-h200 --junit node.xml --devices 8 --seconds 5",
    "show my-node.toml --output copy.toml",
    "doctor",
)


def lacking(result, names):
    """Returns those of the space-separated names that a result, or a result's class, does not have."""
    declared = getattr(result, "__dataclass_fields__", ())
    return [name for name in names.split() if name not in declared and not hasattr(result, name)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def small_case():
    workload = Workload(512, (1024, 2048, 1024), "gelu", bias=True, norm="rms", residual=True, blocks=1)
    timing = Timing(duty="looped", repeats=20, launch="eager", launch_us=5)
    settings = Settings(
        "pipeline", split="layers", kernel="tuned", tile=(128, 256, 64), band=2, release="band"
    )
    system = load_system("hgx-h200")
    return Case(workload, system, devices=2, sms=64, io="first", settings=settings, timing=timing)


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line.split()[0])
def test_a_command_takes_its_options(line):
    name, *arguments = shlex.split(line)
    with typer.main.get_command(app).commands[name].make_context(name, arguments) as context:
        assert context.args == []


def test_a_prefill_is_predicted_and_reported(tmp_path):
    workload = load_model("llama-3.2-1b", tokens=512, scope="model")
    system = load_system("hgx-h200", {"link.latency_us": 4})
    case = Case(workload, system, devices=4, settings=Settings("tp"))
    prediction = predict(case, engine="analytic")
    assert isinstance(system, System) and isinstance(prediction, Prediction)
    assert (prediction.strategy, prediction.engine, prediction.fits) == ("tp", "analytic", True)
    assert prediction.latency_us > prediction.floor_us > 0 and prediction.terms_us["link"] > 0
    assert not lacking(
        prediction,
        "case looped_us tokens_per_s peak_share attention_us memory_bytes kernel speed_vs_cublas "
        "at_cublas_speed_us levers binding notes trace",
    )
    assert not lacking(prediction.evidence, "band validated extrapolated summary")

    slow, fast = predict_array(case, parameters={"link.one_direction_gb_s": [50, 200]})
    assert slow > fast
    assert predict_array(case, tokens=[512, 1024])[0] == pytest.approx(prediction.latency_us)
    reports.prediction_report(prediction).write_html("prediction.html")
    assert "llama-3.2-1b" in (tmp_path / "prediction.html").read_text()


def test_a_comparison_is_ranked_and_reported(capsys):
    comparison = compare(Case(Workload(512, (1024,) * 3), load_system("hgx-h100"), devices=2), jobs=1)
    assert isinstance(comparison, Comparison)
    assert not lacking(comparison, "case verdict baseline ties upsets notes")
    times_us = [result.latency_us for result in comparison.results]
    assert times_us == sorted(times_us)

    report = reports.comparison_report(comparison)
    assert isinstance(report, reports.Report)
    assert [result["latency_us"] for result in json.loads(report.to_json())["results"]] == times_us
    report.print()
    assert comparison.results[0].strategy in capsys.readouterr().out
    assert all(path.stat().st_size for path in report.write_figures("figures"))


def test_a_trace_is_stored_and_read_back(small_case):
    reports.write_trace(predict(small_case, trace=True).trace, "trace.json")
    trace = reports.read_trace("trace.json")
    assert isinstance(trace, Trace) and trace.origin == "simulated"
    assert len(trace.devices) == 2 and len(trace.ctas) > 0
    assert not lacking(trace, "operations launches transfers")


def test_a_kernel_of_ones_own_is_predicted():
    factors = np.ones(1024, np.float32)
    scale = UserKernel(
        name="scale",
        source="",
        after_layer=0,
        tile_rows=16,
        tile_columns=1024,
        cta_us=6.0,
        reads=lambda boxes: boxes,
        threads=256,
        shared_bytes=0,
        arguments=(factors,),
        reference=lambda x: x * factors,
    )
    workload = Workload(512, (1024,) * 3, kernels=(scale,))
    case = Case(workload, load_system("hgx-h200"), devices=2, sms=64, settings=Settings("pipeline"))
    assert any("scale" in name for name in predict(case, trace=True).trace.operations)


def test_the_kinds_of_errors():
    assert all(issubclass(kind, CtaflowError) for kind in (InputError, HardwareError, StallError))
    with pytest.raises(ValueError, match="tokens"):
        Workload(0)


def test_a_table_is_fitted_and_validated(tmp_path):
    rows = (f"h200,all_reduce,8,{2**power},{40 + 2**power / 2e5}\n" for power in range(22, 31))
    (tmp_path / "all_reduce.csv").write_text("gpu,op,ranks,bytes,latency_us\n" + "".join(rows))
    result = calibrate.calibrate("all_reduce.csv", output="slower.toml")
    assert isinstance(result, calibrate.Calibration) and not lacking(result, "system parameters validation")
    assert "power.top_clock_ghz" in result.undetermined

    (tmp_path / "mine.csv").write_text("system,tokens,strategy,latency_us\nslower.toml,512,tp,1\n")
    validation = calibrate.validate("mine.csv")
    assert isinstance(validation, calibrate.Validation) and not lacking(validation, "groups rows overlay")
    assert not validation.passed
    assert json.loads(reports.validation_report(validation).to_json())["passed"] is False


def test_a_study_is_swept(tmp_path):
    (tmp_path / "study.toml").write_text('strategy = "tp"\n[axes]\ntokens = [256, 512]')
    sweep = reports.sweep("study.toml", jobs=1)
    assert isinstance(sweep, reports.Sweep) and isinstance(sweep.report(), reports.Report)
    assert ([row["tokens"] for row in sweep.rows], sweep.failures, sweep.crossovers) == ([256, 512], 0, [])


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        (runtime.prepare_model, "case weights", ""),
        (runtime.prepare, "case weights", ""),
        (runtime.Pipeline.__call__, "self x", ""),
        (runtime.Model.__call__, "self ids", ""),
        (runtime.LayerWeights, "weight", "bias gate gate_bias"),
        (runtime.NormWeights, "scale", "shift epsilon"),
        (runtime.Weights, "layers norms", ""),
        (runtime.load_weights, "model layer workload", "expert"),
        (runtime.measure, "case", "weights check trace"),
        (runtime.measure_best, "case", "weights check trace"),
        (runtime.measure_together, "cases", "check"),
        (runtime.detect_preset, "", ""),
        (runtime.doctor, "", ""),
        (calibrate.rebuild_presets, "output", "measurements"),
        (node.accept_node, "preset", "gpus seconds tolerance"),
        (reports.reproduce, "", "engine measure system"),
        (reports.run_report, "prediction measurement", ""),
    ],
)
def test_a_call_that_needs_a_gpu_or_minutes_takes_its_arguments(function, positional, keywords):
    arguments, named = positional.split(), dict.fromkeys(keywords.split())
    assert inspect.signature(function).bind(*arguments, **named).args == tuple(arguments)


@pytest.mark.parametrize(
    ("result", "names"),
    [
        (runtime.Prefill, "logits keys values"),
        (runtime.Pipeline, "inputs launch outputs synchronize"),
        (
            runtime.Measurement,
            "case strategy latency_us samples_us spread method hardware clocks error correct kernel "
            "speed_vs_cublas fallback notes trace",
        ),
        (runtime.Diagnosis, "software gpus links preset abilities"),
        (node.NodeReport, "verdict"),
        (reports.Reproduction, "report"),
    ],
)
def test_the_result_of_such_a_call_has_its_names(result, names):
    assert not lacking(result, names)
