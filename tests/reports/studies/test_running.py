import csv
import json
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from ctaflow.reports import sweep, sweeping
from ctaflow.reports.studies import workers
from ctaflow.reports.studies.outcome import Outcome
from ctaflow.sim import predict
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.profiles import load_system, save_profile

CSV = Path("study.csv")


def rows():
    with CSV.open() as file:
        return list(csv.DictReader(file))


def test_the_csv_is_a_case_table_that_predicts_the_same(study_file):
    result = sweep(study_file(), jobs=1)
    table = read_cases(CSV)
    assert len(table.rows) == 12 and result.rows[2]["link.latency_us"] == 4
    for row in table.rows[::5]:
        expected_us = predict(row.case, engine="analytic").latency_us
        assert float(row.cells["predicted_us"]) == pytest.approx(expected_us, abs=1e-3)


def test_the_page_of_a_study_with_no_axis_but_the_strategy_explains_its_one_point(study_file):
    report = sweep(study_file("tokens = 256\n[axes]\nstrategy = ['tp', 'single']"), jobs=1).report()
    report.write_html("page.html")
    assert re.findall('<figure id="(.*)"', Path("page.html").read_text()) == [
        "ranking",
        "breakdown",
        "timeline",
    ]


def test_each_row_is_on_disk_as_its_point_ends(study_file):
    seen = []
    sweep(study_file(), jobs=1, progress=lambda done, total: seen.append((done, total, len(rows()))))
    assert seen == [(done, 12, done) for done in range(13)]


def test_cores_write_the_same_bytes_as_one_process(study_file):
    sweep(study_file(), jobs=1, out="serial.csv")
    sweep(study_file(), jobs=2)
    assert CSV.read_bytes() == Path("serial.csv").read_bytes()


def test_a_local_dask_cluster_writes_the_same_bytes_and_listens_on_loopback_alone(study_file, monkeypatch):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    import dask
    import psutil

    listening = set()

    def look(done, total):
        if done == 1:
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                listening.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")

    sweep(study_file(), jobs=1, out="serial.csv")
    monkeypatch.setattr(workers, "_CONNECT_S", 3600)  # A busy machine starts a worker slowly.
    with dask.config.set({f"distributed.comm.timeouts.{name}": "1h" for name in ("connect", "tcp")}):
        sweep(study_file(), dask="local", jobs=1, progress=look)
    assert CSV.read_bytes() == Path("serial.csv").read_bytes()
    assert listening == {"127.0.0.1"}


def test_without_dask_the_extra_is_named(study_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match="cluster extra"):
        sweep(study_file(), dask="local")


def test_a_killed_sweep_holds_its_file_until_then_and_resumes_with_nothing_lost(study_file):
    script = (
        "import time; from ctaflow.reports import sweep\n"
        "def hold(done, total):\n"
        "    if done == 5: print(flush=True); time.sleep(86400)\n"
        "sweep('study.toml', jobs=1, progress=hold)"
    )
    sweep(study_file(), jobs=1, out="whole.csv")
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as first:
        try:
            first.stdout.readline()
            with pytest.raises(InputError, match="another sweep is writing"):
                sweep("study.toml", jobs=1)
        finally:
            first.send_signal(signal.SIGKILL)
    assert sweep("study.toml", jobs=1).resumed == 5
    assert CSV.read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize(("lost", "resumed"), [(1, 12), (2, 11), (10, 11), (60, 11)])
def test_a_row_that_lost_more_than_its_line_end_is_run_again(study_file, lost, resumed):
    sweep(study_file(), jobs=1)
    whole = CSV.read_bytes()
    CSV.write_bytes(whole[:-lost])
    assert sweep(study_file(), jobs=1).resumed == resumed and CSV.read_bytes() == whole


def test_a_changed_study_keeps_the_rows_that_hold_and_sets_the_others_aside(study_file):
    sweep(study_file(), jobs=1)
    before = CSV.read_bytes()
    result = sweep(study_file.small(("256, 512", "128, 512")), jobs=1)
    assert result.resumed == 8 and {row["tokens"] for row in rows()} == {"128", "512", "1024"}
    assert result.backup.read_bytes() == before


def test_no_row_outlives_a_change_of_profile_or_engine(study_file):
    study = study_file.small(("hgx-h200", "mine.toml"))
    for sms, engine, resumed in ((100, None, 0), (100, None, 12), (101, None, 0), (101, "analytic", 0)):
        Path("mine.toml").write_text(f"base = 'hgx-h200'\ngpu.sms = {sms}")
        assert sweep(study, jobs=1, engine=engine).resumed == resumed


def test_no_row_outlives_a_change_of_a_decoder_that_keeps_its_mlp(study_file):
    study = study_file("model = 'mine.json'\nscope = 'layer'\nstrategy = 'tp'\n[axes]\ntokens = [128, 256]")
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 4, "vocab_size": 96}
    for kv_heads, resumed in ((4, 0), (4, 2), (2, 0)):
        Path("mine.json").write_text(json.dumps(config | {"num_key_value_heads": kv_heads}))
        assert sweep(study, jobs=1).resumed == resumed


def test_no_row_outlives_a_new_calibration(study_file):
    """A fitted profile has its own validation, so none of its values counts as an override."""
    study = study_file.small(("hgx-h200", "mine.toml"))
    for clock_ghz, resumed in ((1.7, 0), (1.7, 12), (1.2, 0)):
        save_profile(load_system("hgx-h200").varied({"power.top_clock_ghz": clock_ghz}), "mine.toml")
        assert sweep(study, jobs=1).resumed == resumed


def test_a_file_of_the_users_is_never_overwritten(study_file):
    CSV.write_text("my,own\n1,2\n")
    with pytest.raises(InputError, match="not a sweep's output"):
        sweep(study_file(), jobs=1)
    assert CSV.read_text() == "my,own\n1,2\n"


def test_points_that_fail_are_recorded_and_tried_again(study_file, monkeypatch, printed):
    def evaluate(case, engine, *, named):
        if case.workload.tokens == 512:
            raise RuntimeError("two\nlines")
        return real(case, engine, named=named)

    real = sweeping.evaluate_point
    study = study_file.small(("link.latency_us = [1, 4]", "devices = [2, 16]"))
    with monkeypatch.context() as patch:
        patch.setattr(sweeping, "evaluate_point", evaluate)
        result = sweep(study, jobs=1)
    assert result.failures == 8 and rows()[4]["reason"] == "RuntimeError: two lines"
    assert "6 rows: devices is 16" in printed(result.report())
    assert sweep(study, jobs=1).failures == 6


def test_a_strategy_that_adds_nothing_is_skipped_unless_it_is_named(study_file):
    text = "dims = '256-256'\ntokens = 128\n[axes]\ndevices = [1]\n"
    assert {row["strategy"] for row in sweep(study_file(text), jobs=1).rows if row["status"] == "ok"} == {
        "single",
        "pipeline",
    }
    assert sweep(study_file(text + "strategy = ['tp']"), jobs=1).rows[0]["status"] == "ok"


def test_a_name_is_no_formula_in_the_csv(study_file):
    study = study_file("strategy = 'single'\n[variants]\n\"=1+1\\nb\" = {}")
    sweep(study, jobs=1)
    assert rows()[0]["variant"] == "'=1+1 b" and sweep(study, jobs=1).resumed == 1


def test_a_worker_that_dies_fails_only_its_own_point():
    tasks = [(key, partial(os._exit, 1) if key == 20 else partial(Outcome, "ok")) for key in range(22)]
    statuses = sorted((key, outcome.status) for key, outcome in workers.run_on_cores(tasks, 1))
    assert statuses == [(key, "failed" if key == 20 else "ok") for key in range(22)]
