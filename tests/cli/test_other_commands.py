"""`show`, `doctor`, `calibrate`, `validate`, `sweep` and `reproduce`."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from ctaflow.calibrate import node
from ctaflow.sim.inputs.profiles import load_system


@pytest.fixture
def measured(ctaflow):
    """A table of times that are 20% above their predictions."""
    Path("t.csv").write_text("tokens\n1024\n2048\n4096\n8192\n")
    line = "predict --cases t.csv --system hgx-h200 --devices 1 --dims 4096-4096 --strategy single"
    header, *rows = ctaflow(line).out.splitlines()
    slower = [f"{row},{1.2 * float(row.rpartition(',')[2])}\n" for row in rows]
    Path("t.csv").write_text(f"{header},latency_us\n{''.join(slower)}")
    return "t.csv"


def test_help_lists_the_commands(ctaflow):
    out = ctaflow("--help").out
    for command in (
        "compare",
        "predict",
        "run",
        "calibrate",
        "validate",
        "sweep",
        "reproduce",
        "show",
        "doctor",
    ):
        assert command in out
        assert ctaflow(f"{command} -h").status == 0


def test_version(ctaflow):
    assert ctaflow("--version").out.startswith("ctaflow ")


def test_show_lists_every_key_and_saves_a_profile(ctaflow):
    out = ctaflow("show hgx-h100 --set gpu.sms=100 -o mine.toml").out
    assert all(key in out for key, _ in load_system("hgx-h100").specs())
    assert load_system("mine.toml").gpu.sms == 100
    assert ctaflow("show --system mine.toml --json").json


def test_doctor_needs_no_gpu(ctaflow):
    assert "cupy" in ctaflow("doctor").out.lower()


def test_validate_exits_1_past_its_tolerance(ctaflow, measured):
    assert ctaflow(f"validate --cases {measured} --tolerance 15%").status == 1
    assert ctaflow(f"validate {measured} --tolerance 0.18 --json").json


def test_calibrate_fits_a_profile_to_a_table(ctaflow, measured):
    assert ctaflow(f"calibrate {measured} -o slow.toml --json").json
    assert ctaflow(f"validate {measured} --system slow.toml --tolerance 10%").status == 0


def test_the_acceptance_test_gives_its_status_and_junit(ctaflow, monkeypatch):
    class Empty:
        def gpus(self):
            return []

    accept = node.accept_node
    monkeypatch.setattr(node, "accept_node", lambda *given, **named: accept(*given, **named, machine=Empty()))
    assert ctaflow("validate --node --system HGX-H200 --seconds 1s --junit j.xml").status == 1
    assert ElementTree.parse("j.xml").findall(".//failure")


def test_a_sweep_writes_its_rows(ctaflow):
    Path("study.toml").write_text('strategy = "tp"\n[axes]\ntokens = [1k, 2k, 4k]\n')
    assert ctaflow("sweep study.toml --jobs 1 -o rows.csv --json").json
    assert len(ctaflow("predict --cases rows.csv --engine analytic --json").json["rows"]) == 3


def test_reproduce(ctaflow):
    assert "31.8" in ctaflow("reproduce --engine analytic").out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("show hgx-h100 --system hgx-h200", "second system"),
        ("validate --junit j.xml", "needs --node"),
        ("validate --node --set gpu.sms=1", "does not go with --node"),
        ("validate --node --system hgx-h2000", "Did you mean 'hgx-h200'"),
        ("validate --tolerance 5", "ambiguous"),
        ("validate --set gpu.sms=1", "needs --system"),
        ("calibrate missing.csv", "missing.csv"),
        ("calibrate -o .", "it is a folder"),
        ("sweep missing.toml", "missing.toml"),
        ("sweep s.toml --jobs 0", "jobs"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(ctaflow, line, cause):
    ending = ctaflow(line)
    assert ending.status == 2
    assert cause in ending.err
