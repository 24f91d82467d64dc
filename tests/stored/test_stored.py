"""Files that earlier commits wrote must open whole in every later one. Never write them again.

Each folder is named for its commit, and 62e6e9c is the first release. `calibrate` wrote lab.toml,
`predict --cases` cases.csv, `sweep` sweep.csv and `predict --trace` trace.json. The config, the study and
lab.rows are what those commands were given. lab.rows is a sample of the raw rows of an H200's calibration.
"""

import csv
import json
import shutil
import tomllib
from dataclasses import asdict
from pathlib import Path

import pytest

from ctaflow import reports
from ctaflow.calibrate import validate
from ctaflow.calibrate.bench.journal import CASES, Journal
from ctaflow.calibrate.measurements import read_measurements
from ctaflow.sim import Case, Settings, Timing, Workload, load_system, predict
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.migrations import DROPPED, MERGED, RENAMED
from ctaflow.sim.inputs.tables import csv_text
from ctaflow.sim.planner.evidence.changes import changed_keys

EARLY, RELEASE = (Path(__file__).with_name(commit) for commit in ("74d028f", "62e6e9c"))


@pytest.fixture(params=[EARLY, RELEASE], ids=lambda path: path.name)
def folder(request, tmp_path, monkeypatch):
    """Works in a copy of one commit's files."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return request.param


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def holds(record, stored):
    """Whether a dataclass has every stored field, with tuples for lists."""
    return stored.items() <= json.loads(json.dumps(asdict(record))).items()


def test_a_profile(folder):
    system, stored = load_system("lab.toml"), tomllib.loads(Path("lab.toml").read_text())
    assert (stored.pop("version"), stored.pop("name")) == (1, system.name)
    assert stored.pop("description") == system.description
    assert holds(system.measured, stored.pop("measured"))
    for name in ("machines", "validation"):
        assert all(holds(*pair) for pair in zip(getattr(system, name), stored.pop(name), strict=True))
    stored.pop("validated_values", None)  # The next test shows that these still count.
    entries = {f"{section}.{name}": entry for section in stored for name, entry in stored[section].items()}
    assert len(entries) > 100
    for old_key, key in MERGED.items():
        cycles_per_unit = 1e3 * system.power.top_clock_ghz if old_key == "cublas.launch_us" else 1
        entries[key]["value"] += cycles_per_unit * entries.pop(old_key)["value"]
    for old_key, entry in entries.items():
        if old_key in DROPPED:
            assert any(old_key in note for note in system.notes)
            continue
        key = RENAMED.get(old_key, old_key)
        assert system[key] == entry.pop("value"), key
        assert holds(system.provenance[key], entry), key


@pytest.mark.parametrize(
    ("tokens", "dims", "released_us"), [(128, (1024, 4096), 6.848), (512, (512, 512), 5.491)]
)
def test_a_profile_predicts_a_tiny_gemm_as_its_release_did(tokens, dims, released_us):
    case = Case(
        Workload(tokens, dims), load_system(RELEASE / "lab.toml"), devices=1, settings=Settings("single")
    )
    assert predict(case, engine="analytic").latency_us == pytest.approx(released_us, rel=0.01)


def test_an_edit_of_a_merged_cost_counts_against_the_validation(tmp_path):
    text = (RELEASE / "lab.toml").read_text().replace("{ value = 0.40116", "{ value = 2.0")
    (tmp_path / "edited.toml").write_text(text)
    assert changed_keys(load_system(tmp_path / "edited.toml")) == ["cublas.start_cycles"]


def test_a_calibrated_profile_still_validates_its_cases_until_it_is_edited(tmp_path):
    def evidence(profile):
        system = load_system(profile)
        case = Case(Workload(2048, (1536, 8960, 1536)), system, devices=2, sms=64, settings=Settings("tp"))
        return predict(case, engine="analytic").evidence

    assert evidence(RELEASE / "lab.toml").validated
    assert (
        evidence(RELEASE / "lab.toml").band == 0.1205
    )  # The stored band of the simulator, which is the wider.
    text = (RELEASE / "lab.toml").read_text().replace("sms = { value = 132", "sms = { value = 130")
    (tmp_path / "edited.toml").write_text(text)
    assert "gpu.sms" in evidence(tmp_path / "edited.toml").summary


def test_every_raw_row_is_read():
    found = read_measurements([RELEASE / "lab.rows"])
    cases = rows_of(RELEASE / "lab.rows" / "cases.csv")
    for stored, row in zip(cases, found.cases, strict=True):
        assert (row.latency_us, row.source) == (float(stored["latency_us"]), stored["source"])
        assert row.case.settings.strategy == stored["strategy"]
    tables = sorted(path for path in (RELEASE / "lab.rows").iterdir() if path.stem != "cases")
    others = [row for path in tables for row in rows_of(path)]
    for stored, row in zip(others, found.others, strict=True):
        del stored["version"], stored["x_step"]
        assert stored == {name: str(getattr(row, name)) for name in stored}


def test_raw_rows_are_predicted_well_by_the_profile_that_was_fitted_to_them():
    system = load_system(RELEASE / "lab.toml")
    validation = validate(RELEASE / "lab.rows" / "cases.csv", system=system, engine="analytic")
    assert validation.passed and len(validation.rows) == 21


def test_an_interrupted_calibration_adds_to_its_raw_rows(tmp_path):
    rows = shutil.copytree(RELEASE / "lab.rows", tmp_path / "lab.rows")
    before = rows_of(rows / "cases.csv")
    journal = Journal(rows, Machine(gpu="h200", gpus=1, driver="580.178.04", cuda="13.0", date="2027-01-01"))
    assert all(journal.has(CASES, row["x_step"]) for row in before)
    journal.add(CASES, "a further step", [before[0]])
    assert rows_of(rows / "cases.csv") == [*before, before[0] | {"x_step": "a further step"}]


def test_a_case_table_is_written_back_the_same_and_every_row_is_predicted(folder):
    table = read_cases("cases.csv")
    assert (
        csv_text(table.columns, (row.cells for row in table.rows)).encode() == Path("cases.csv").read_bytes()
    )
    assert all(predict(row.case, engine="analytic").latency_us > 0 for row in table.rows)


def test_the_cases_of_mlps():
    table = read_cases(EARLY / "cases.csv")
    model, measured, plain = (row.case for row in table.rows)
    assert (model.system.name, model.system.gpu.sms) == ("lab", 120)
    assert (model.workload.tokens, model.workload.dims) == (2048, (1024, 4096, 1024))
    assert (measured.sms, measured.workload.activation) == (64, "gelu")
    assert measured.settings == Settings("microbatch", chunk_rows=256)
    assert measured.timing == Timing(duty="looped", repeats=20)
    assert (plain.devices, plain.settings) == (4, Settings("tp"))
    assert [row.latency_us for row in table.rows] == [None, 40.25, None]


def test_the_cases_of_decoders():
    served, share, experts, hybrid, context, _ = (row.case for row in read_cases(RELEASE / "cases.csv").rows)
    assert (served.workload.scope, served.workload.blocks, served.timing) == (
        "model",
        4,
        Timing(launch="served"),
    )
    assert served.settings == Settings(
        "pipeline",
        split="interleaved",
        kernel="tuned",
        tile=(128, 256, 64),
        first_tile=(128, 128, 64),
        band=4,
        release="band",
    )
    assert (share.as_device, share.workload.dtype, share.workload.blocks) == (1, "fp8_block", 2)
    assert share.settings == Settings("tp_overlap", chunk_rows=512)
    assert (experts.workload.routing, experts.settings) == ("skewed", Settings("tp", expert_split="expert"))
    assert hybrid.settings == Settings("hybrid", split="contiguous", groups=2)
    assert (context.workload.scope, context.settings) == ("layer", Settings("context"))


def test_an_extended_sweep_keeps_the_old_file_and_every_time_that_its_user_added(folder):
    old = [row | {"measured_us": f"{100 + index}.5"} for index, row in enumerate(rows_of("sweep.csv"))]
    write_rows("sweep.csv", old)
    annotated, study = Path("sweep.csv").read_bytes(), Path("study.toml")
    study.write_text(study.read_text().replace('"tp"]', '"tp", "single"]'))

    sweep = reports.sweep(study, out="sweep.csv", engine="analytic", jobs=1)
    assert (sweep.failures, len(sweep.rows)) == (0, len(old) // 3 * 4)
    assert sweep.backup.read_bytes() == annotated
    new = {row["measured_us"]: row for row in rows_of("sweep.csv")}
    for row in old:
        inputs = (name for name in ("tokens", "variant", "strategy", "chunk_rows", "tile") if row.get(name))
        assert all(new[row["measured_us"]][name] == row[name] for name in inputs)


def test_a_sweep_resumes_from_the_old_rows_and_reports_them(folder):
    """A key includes a hash of the models' code, so the rows get today's keys, and no other change."""
    reports.sweep("study.toml", out="today.csv", engine="analytic", jobs=1)
    stored, text = rows_of("sweep.csv"), Path("sweep.csv").read_text()
    for old, new in zip(stored, rows_of("today.csv"), strict=True):
        text = text.replace(old.pop("key"), new["key"])
    Path("sweep.csv").write_text(text)

    sweep = reports.sweep("study.toml", out="sweep.csv", engine="analytic", jobs=1)
    assert (sweep.resumed, sweep.backup) == (len(stored), None)
    for old, new in zip(stored, rows_of("sweep.csv"), strict=True):
        assert old.items() <= new.items()
    reported = json.loads(sweep.report().to_json())["rows"]
    assert [row["predicted_us"] for row in reported] == [float(row["predicted_us"]) for row in stored]


def test_a_trace(folder):
    trace, stored = reports.read_trace("trace.json"), json.loads(Path("trace.json").read_text())
    assert (trace.origin, list(trace.operations)) == ("simulated", stored["otherData"]["operations"])
    assert all(holds(*pair) for pair in zip(trace.devices, stored["otherData"]["devices"], strict=True))
    for category, records in (("cta", trace.ctas), ("launch", trace.launches), ("transfer", trace.transfers)):
        written = [event["args"] for event in stored["traceEvents"] if event.get("cat") == category]
        assert written
        assert [{name: record[name] for name in written[0]} for record in records] == written
