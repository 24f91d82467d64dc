"""Files that commit 74d028f wrote must open whole in every later one. Never write them again.

`calibrate` wrote lab.toml, `predict --cases` cases.csv, `sweep` sweep.csv and `predict --trace` trace.json.
The config and the study are what those commands were given.
"""

import csv
import json
import shutil
import tomllib
from dataclasses import asdict
from pathlib import Path

import pytest

from ctaflow import reports
from ctaflow.sim import Settings, Timing, load_system, predict
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.tables import csv_text

STORED = Path(__file__).with_name("74d028f")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def holds(record, stored):
    """Whether a dataclass has every stored field, with tuples for lists."""
    return stored.items() <= json.loads(json.dumps(asdict(record))).items()


def test_a_profile():
    system, stored = load_system(STORED / "lab.toml"), tomllib.loads((STORED / "lab.toml").read_text())
    assert (stored.pop("version"), stored.pop("name")) == (1, system.name)
    assert stored.pop("description") == system.description
    assert holds(system.measured, stored.pop("measured"))
    for name in ("machines", "validation"):
        assert all(holds(*pair) for pair in zip(getattr(system, name), stored.pop(name), strict=True))
    entries = {f"{section}.{name}": entry for section in stored for name, entry in stored[section].items()}
    assert len(entries) > 100
    for key, entry in entries.items():
        assert system[key] == entry.pop("value"), key
        assert holds(system.provenance[key], entry), key


def test_a_case_table():
    table = read_cases(STORED / "cases.csv")
    assert (
        csv_text(table.columns, (row.cells for row in table.rows)).encode()
        == (STORED / "cases.csv").read_bytes()
    )
    model, measured, plain = (row.case for row in table.rows)
    assert (model.system.name, model.system.gpu.sms) == ("lab", 120)
    assert (model.workload.tokens, model.workload.dims) == (2048, (1024, 4096, 1024))
    assert (measured.sms, measured.workload.activation) == (64, "gelu")
    assert measured.settings == Settings("microbatch", chunk_rows=256)
    assert measured.timing == Timing(duty="looped", repeats=20)
    assert (plain.devices, plain.settings) == (4, Settings("tp"))
    assert [row.latency_us for row in table.rows] == [None, 40.25, None]
    assert all(predict(row.case, engine="analytic").latency_us > 0 for row in table.rows)


def test_a_sweep_runs_again_under_newer_models_and_keeps_the_old_rows(folder):
    sweep = reports.sweep(folder / "study.toml", out=folder / "sweep.csv", jobs=1)
    assert (sweep.resumed, sweep.failures, len(sweep.rows)) == (0, 0, 6)
    assert sweep.backup.read_bytes() == (STORED / "sweep.csv").read_bytes()


def test_a_sweep_resumes_from_the_old_rows_and_reports_them(folder):
    """A key includes a hash of the models' code, so the rows get today's keys, and no other change."""
    reports.sweep(folder / "study.toml", out=folder / "today.csv", jobs=1)
    stored, text = rows_of(STORED / "sweep.csv"), (STORED / "sweep.csv").read_text()
    for old, new in zip(stored, rows_of(folder / "today.csv"), strict=True):
        text = text.replace(old.pop("key"), new["key"])
    (folder / "sweep.csv").write_text(text)

    sweep = reports.sweep(folder / "study.toml", out=folder / "sweep.csv", jobs=1)
    assert (sweep.resumed, sweep.backup) == (6, None)
    for old, new in zip(stored, rows_of(folder / "sweep.csv"), strict=True):
        assert old.items() <= new.items()
    page = sweep.report()._repr_html_()
    assert all(word in page for word in ("Tokens against strategies", "43.4", "182"))


def test_a_trace():
    trace, stored = reports.read_trace(STORED / "trace.json"), json.loads((STORED / "trace.json").read_text())
    assert (trace.origin, list(trace.operations)) == ("simulated", stored["otherData"]["operations"])
    assert all(holds(*pair) for pair in zip(trace.devices, stored["otherData"]["devices"], strict=True))
    for category, records in (("cta", trace.ctas), ("launch", trace.launches), ("transfer", trace.transfers)):
        written = [event["args"] for event in stored["traceEvents"] if event.get("cat") == category]
        assert written
        assert [{name: record[name] for name in written[0]} for record in records] == written
