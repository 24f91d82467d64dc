"""`compare`, `predict` and `run`, from the command line to what is printed."""

import csv
import io
import json
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from ctaflow import runtime
from ctaflow.cli.options import CaseOptions
from ctaflow.reports import batch, keeping
from ctaflow.runtime.results import MeasuredHardware, Measurement
from ctaflow.sim.errors import HardwareError, StallError
from ctaflow.sim.inputs.columns import CASE_COLUMNS

from ..runtime.stand_in import StandIn

LLAMA_8B = Path(__file__).parents[2] / "examples" / "llama_8b.json"
SMALL = "--system hgx-h200 --tokens 512 --dims 512-1024-512"
TABLE = "id,tokens,strategy,latency_us\na,256,tp,1\nb,1k,pipeline,junk\nc,512,single,\n"


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def analytic(ctaflow, options):
    return ctaflow(f"predict --engine analytic --json {options}").json


def test_every_column_is_an_option():
    assert {field.name for field in fields(CaseOptions)} == set(CASE_COLUMNS)


def test_compare_with_no_options_ranks_the_papers_case(ctaflow):
    result = ctaflow("compare --engine analytic --json").json
    assert (result["system"], result["devices"], result["workload"]["dims"]) == ("paper-b200", 2, [8192] * 3)
    times = [each["latency_us"] for each in result["results"]]
    assert times == sorted(times)
    assert {"single", "pipeline", "microbatch", "tp"} <= {each["strategy"] for each in result["results"]}


def test_predict_prints_one_object_and_nothing_else(ctaflow):
    ending = ctaflow("predict --strategy TP --tokens 1k --json --trace t.json --model", LLAMA_8B)
    workload = ending.json["workload"]
    assert (workload["tokens"], workload["dims"], workload["activation"]) == (
        1024,
        [4096, 14336, 4096],
        "swiglu",
    )
    assert ending.json["latency_us"] > 0
    assert ending.err == ""
    assert json.loads(Path("t.json").read_text())["traceEvents"]


def test_the_shapes_that_were_read_are_printed(ctaflow):
    out = " ".join(ctaflow("predict --strategy tp --engine analytic --model", LLAMA_8B).out.split())
    assert "4096-14336-4096" in out
    assert "Attention is left out" in out


def test_the_printed_command_gives_the_same_case(ctaflow):
    first = analytic(
        ctaflow, f"{SMALL} --bias --set link.latency_us=2x --launch eager --launch-us 4,5 --blocks 2"
    )
    again = ctaflow("predict --engine analytic --json", *shlex.split(first["run_command"])[2:]).json
    assert again == first


def test_a_report_holds_its_command(ctaflow):
    outputs = "--report out/page.html --figures out --figure-format SVG"
    line = f"predict {SMALL} --strategy tp --engine analytic {outputs}"
    assert ctaflow(line).status == 0
    assert f"ctaflow {line}" in Path("out/page.html").read_text()
    assert list(Path("out").glob("*.svg"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compare --tokens 0", "tokens"),
        ("compare --tokens -5", "tokens"),
        ("compare --tokens nan", "tokens"),
        ("compare --tokens=", "--tokens needs a value"),
        ("compare --dims 100-100", "multiple of 8"),
        ("compare --devices 9", "has only 8"),
        ("compare --sms 100", "200 SMs"),
        ("compare --system hgx-h2000", "Did you mean 'hgx-h200'"),
        ("compare --system missing.toml", "missing.toml"),
        ("compare --model missing.json", "missing.json"),
        ("compare --set gpu.hbm_gbs_s=1", "Did you mean 'gpu.hbm_gb_s'"),
        ("compare --set gpu.sms", "KEY=VALUE"),
        ("compare --set gpu.hbm_gb_s=0", "gpu.hbm_gb_s"),
        ("compare --engine analytc", "Did you mean 'analytic'"),
        ("compare --tokns 8", "tokens"),
        ("compare --report .", "it is a folder"),
        ("compare --figure-format svg", "needs --figures"),
        ("predict --strategy pipline", "Did you mean 'pipeline'"),
        ("predict --strategy hybrid --devices 4 --groups 3", "groups"),
        ("predict --engine analytic --trace t.json", "needs --engine des"),
        ("predict --cases missing.csv", "missing.csv"),
        ("predict --cases c.csv --trace t.json", "does not go with --cases"),
        ("run --tokens 0", "tokens"),
        ("run --system hgx-h200 --layer 0", "needs --model"),
        ("run --system hgx-h200 --checkpoint", "needs --scope"),
        ("run --system hgx-h200 --model llama-3.2-1b --scope layer --layer 0", "with --checkpoint"),
        ("predikt", "predict"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(ctaflow, line, cause):
    ending = ctaflow(line)
    assert (ending.status, ending.out) == (2, "")
    assert cause in ending.err


def test_a_name_cannot_drive_the_terminal(ctaflow):
    assert "\x1b" not in ctaflow("compare --system", "\x1b[2J.toml").err


def test_a_link_typed_as_both_directions_is_noted(ctaflow):
    line = "predict --engine analytic --strategy tp --system hgx-h100 --set link.one_direction_gb_s=900"
    assert "past the nominal 450 GB/s" in " ".join(ctaflow(line).out.split())


def test_uneven_shards_are_predicted(ctaflow):
    two, three = (analytic(ctaflow, f"--strategy tp --devices {devices}") for devices in (2, 3))
    assert len(set(three["memory_bytes"])) > 1
    assert three["terms_us"]["compute"] < two["terms_us"]["compute"]


def test_times_go_on_growing_past_two_to_the_31_elements(ctaflow):
    line = "--system hgx-h200 --devices 1 --strategy single --dims 16k-16k --tokens"
    small, large, huge = (analytic(ctaflow, f"{line} {tokens}") for tokens in ("64k", "128k", "256k"))
    assert 0 < small["latency_us"] < large["latency_us"] < huge["latency_us"]
    assert huge["extrapolated"]


def test_what_does_not_fit_is_never_first(ctaflow):
    results = ctaflow(f"compare {SMALL} --tokens 8 --engine analytic --set gpu.memory_gb=0.0015 --json").json[
        "results"
    ]
    assert results[0]["fits"]
    assert not results[-1]["fits"]


@pytest.mark.parametrize("engine", ["des", "analytic"])
def test_a_table_is_printed_again_with_each_rows_own_prediction(ctaflow, engine):
    Path("t.csv").write_text(TABLE)
    options = f"--system hgx-h200 --dims 512-512-512 --engine {engine}"
    ending = ctaflow(f"predict --cases t.csv {options}")
    assert ending.status == 0
    assert "not read: id" in ending.err
    for row, given in zip(rows_of(ending.out), rows_of(TABLE), strict=True):
        assert given.items() <= row.items()
        alone = ctaflow(f"predict {options} --json --tokens {row['tokens']} --strategy {row['strategy']}")
        assert float(row["predicted_us"]) == pytest.approx(alone.json["latency_us"], abs=1e-3)
    Path("again.csv").write_text(ending.out)
    assert ctaflow(f"predict --cases again.csv --engine {engine}").out == ending.out


def test_a_row_that_fails_keeps_its_place(ctaflow):
    Path("t.csv").write_text("strategy,groups,devices\ntp,,4\nhybrid,3,4\nsingle,,4\n")
    ending = ctaflow("predict --cases t.csv --engine analytic")
    assert ending.status == 2
    assert [bool(row["predicted_us"]) for row in rows_of(ending.out)] == [True, False, True]
    assert "t.csv, line 3" in ending.err


def test_a_table_as_json(ctaflow):
    Path("t.csv").write_text(TABLE)
    rows = ctaflow("predict --cases t.csv --engine analytic --json").json["rows"]
    assert [(row["id"], row["predicted_us"] > 0) for row in rows] == [("a", True), ("b", True), ("c", True)]


def test_several_processes_print_what_one_does(ctaflow, monkeypatch):
    Path("t.csv").write_text("tokens\n" + "".join(f"{128 * n}\n" for n in range(12, 0, -1)))
    line = f"predict --cases t.csv {SMALL} --strategy tp --jobs"
    serial = ctaflow(line, 1)
    for name, seconds in (("_SAMPLE_S", 0), ("_WORTH_PROCESSES_S", 0), ("_CHUNK_S", 1e-9)):
        monkeypatch.setattr(batch, name, seconds)
    assert ctaflow(line, 2) == serial


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for the runtime. A case's token count chooses how its run ends."""

    def measure(case, **options):
        tokens = case.workload.tokens
        if tokens == 13:
            raise StallError("stage 1 stalled")
        return Measurement(
            case=case,
            latency_us=tokens / 4,
            samples_us=(tokens / 4,),
            spread=0.0,
            method="rested",
            hardware=MeasuredHardware(gpus=(), driver="0"),
            clocks=(),
            error=1.0 if tokens == 66 else 1e-3,
            kernel="a stand-in",
            speed_vs_cublas=1.0,
        )

    monkeypatch.setattr(runtime, "detect_preset", lambda: "hgx-h100")
    monkeypatch.setattr(keeping, "get_driver", lambda: StandIn(2, name="NVIDIA H100"))
    monkeypatch.setattr(runtime, "measure", measure)
    monkeypatch.setattr(runtime, "measure_best", measure)


def test_run_prints_measured_beside_predicted_for_this_machine(ctaflow, gpu):
    result = ctaflow("run --dims 512-512-512 --tokens 256 --strategy pipeline --sms 64 --json").json
    assert (result["system"], result["measured_us"]) == ("hgx-h100", 64)
    assert result["predicted_us"] > 0


@pytest.mark.parametrize("tokens", [13, 66])
def test_a_stalled_or_wrong_run_exits_1(ctaflow, gpu, tokens):
    assert ctaflow(f"run {SMALL} --strategy tp --tokens {tokens}").status == 1


def test_run_adds_only_right_results_to_a_table(ctaflow, gpu):
    Path("t.csv").write_text("system,tokens\n,8\nhgx-h200,66\n,13\nhgx-h200,16\n")
    ending = ctaflow("run --cases t.csv --dims 64-64 --strategy single")
    assert ending.status == 1
    assert [(row["system"], row["measured_us"]) for row in rows_of(ending.out)] == [
        ("hgx-h100", "2.0"),
        ("hgx-h200", ""),
        ("hgx-h100", ""),
        ("hgx-h200", "4.0"),
    ]


def test_run_reads_a_table_from_standard_input(ctaflow, gpu, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"tokens\n8\n")))
    (row,) = rows_of(ctaflow("run --cases - --dims 64-64 --strategy single").out)
    assert (row["system"], row["measured_us"]) == ("hgx-h100", "2.0")


def test_a_named_system_serves_a_gpu_that_no_preset_describes(ctaflow, gpu, monkeypatch):
    def unknown():
        raise HardwareError("no preset describes it")

    monkeypatch.setattr(runtime, "detect_preset", unknown)
    Path("t.csv").write_text("tokens\n8\n")
    assert ctaflow("run --cases t.csv --dims 64-64 --strategy single --system hgx-h200").status == 0


def test_compare_measures_every_strategy(ctaflow, gpu):
    results = ctaflow(f"compare {SMALL} --engine analytic --measure --json").json["results"]
    assert {result["measured_us"] for result in results} == {128}
    (folder,) = Path().glob("measured-2x-h100-*.rows")
    assert len(rows_of((folder / "cases.csv").read_text())) == len(results)
    assert f"{len(results)} were already there" in " ".join(
        ctaflow(f"compare {SMALL} --engine analytic --measure").out.split()
    )
    assert ctaflow(f"calibrate {folder} --json").json
    assert "--raw needs --measure" in ctaflow(f"compare {SMALL} --raw rows").err


def test_run_with_no_gpu_says_what_is_missing(ctaflow, monkeypatch):
    def missing():
        raise HardwareError("CuPy is not installed")

    monkeypatch.setattr(runtime, "detect_preset", missing)
    ending = ctaflow("run")
    assert (ending.status, ending.err) == (2, "ctaflow: CuPy is not installed\n")
