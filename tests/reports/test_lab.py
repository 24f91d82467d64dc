"""`lab` from end to end: on a fake node with a fake clock, and for two minutes on a real GPU."""

import getpass
import gzip
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tarfile
import time
from concurrent.futures import BrokenExecutor, Future
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from ctaflow import reports
from ctaflow.calibrate import calibrate
from ctaflow.calibrate.bench import cases, kernels, key_cases, steps
from ctaflow.calibrate.lab import checks, measuring, planners, timely_fit
from ctaflow.calibrate.lab.worker import DeadlineError
from ctaflow.calibrate.measurements import read_measurements
from ctaflow.calibrate.node.report import Check
from ctaflow.cli import main
from ctaflow.reports import lab_day
from ctaflow.sim import Case, Settings, Workload, load_system
from ctaflow.sim.errors import CtaflowError, InputError, StallError
from ctaflow.sim.strategies import candidates

from ..calibrate.fake_node import FakeDriver, measurement, modelled_benchmarks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a lab needs Linux")

STRATEGIES = ("tp", "microbatch", "tp_overlap")
IDENTIFIERS = r"(?i)GPU-[0-9a-f]{8}-|\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d\b"


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Two GPUs and a few small cases. A run takes `run_s`, and meets any of `faults` for its strategy."""
    node = SimpleNamespace(driver=FakeDriver(2), now_s=0.0, run_s=1.0, runs=[], faults={}, health="pass")
    node.stops, node.fits, node.slow_fits, node.broken_pools = 0, [], 0, 0

    class InlineWorker:
        def start(self):
            pass

        def stop(self):
            node.stops += 1

        def send(self, function, deadline_s):
            self.function = pickle.loads(pickle.dumps(function))

        def receive(self, deadline_s):
            node.fits.append(len(self.function.args[1]["cases"]))
            if len(node.fits) <= node.slow_fits:
                node.now_s = deadline_s
                raise DeadlineError("it had not ended in its time")
            return self.function()

        def call(self, function, seconds):
            deadline_s = node.now_s + seconds
            try:
                result = pickle.loads(pickle.dumps(function))()
            except TimeoutError:
                node.now_s = deadline_s + 1
            if node.now_s > deadline_s:
                node.now_s = deadline_s
                raise DeadlineError("it had not ended in its time")
            return result

    def submit(function, case, gpu):
        plan = Future()
        if node.broken_pools:
            node.broken_pools -= 1
            plan.set_exception(BrokenExecutor())
        else:
            plan.set_result(planners.PlannedCase(candidates(case)[0].settings, 50.0, 0.2))
        return plan

    def measure(case, *, samples, processes=False, **_):
        node.now_s += node.run_s
        node.runs.append((case, processes))
        fault = node.faults.pop((case.settings.strategy, "check" if samples == 1 else "time"), {})
        if isinstance(fault, BaseException):
            raise fault
        return measurement(case, **fault)

    def small(tokens):
        def suite(system, gpus):
            for count, name in ((count, name) for count in tokens for name in STRATEGIES):
                sms = 64 if gpus == 1 else None
                yield Case(Workload(count, (1024,) * 3), system, sms=sms, settings=Settings(name))

        return suite

    def accept_node(preset, *, gpus, seconds):
        detail = f"{gpus} GPUs, at PCI {node.driver.gpus()[0].pci_address}"
        return SimpleNamespace(
            checks=[Check(part="inventory", subject="count", gpus=(), outcome=node.health, detail=detail)]
        )

    clock = SimpleNamespace(monotonic=lambda: node.now_s)
    for module, names in (
        (lab_day, {"time": clock}),
        (measuring, {"time": clock, "Worker": InlineWorker, "get_driver": lambda: node.driver}),
        (timely_fit, {"time": clock, "Worker": InlineWorker}),
        (planners, {"processes": lambda jobs: nullcontext(SimpleNamespace(submit=submit))}),
        (checks, {"start_driver": lambda: node.driver, "accept_node": accept_node}),
        (kernels, {"measure": measure}),
        (steps, {"Microbenchmarks": modelled_benchmarks}),
        (steps, dict.fromkeys(("_mechanism_steps", "_last_steps"), lambda *_: ())),
        (key_cases, {"checked_cases": small([100]), "paper_cases": small([512, 1024])}),
        (key_cases, dict.fromkeys(("paper_sweeps", "model_cases", "further_model_cases"), lambda *_: ())),
        (cases, dict.fromkeys(("planned_cases", "swept_cases"), lambda *_: ())),
    ):
        for name, value in names.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.chdir(tmp_path)
    return node


@pytest.fixture
def unfitted(node):
    """The node, with fits that never end in time. That spares a test the fit and its figure."""
    node.slow_fits = 10**6
    return node


def unpacked_text(archive):
    """Returns every byte of an archive, with its headers, but without the pictures, which are in base64."""
    return re.sub(r"base64,[\w+/=]+", "", gzip.decompress(archive.read_bytes()).decode("latin-1"))


def outcomes(lab):
    return [(attempt.subject.split(",")[0], attempt.outcome) for attempt in lab.results.setbacks]


def test_a_lab_leaves_a_profile_a_report_and_an_anonymous_archive_that_refits(node, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "dgx-07")
    monkeypatch.setattr(getpass, "getuser", lambda: "lovelace")
    uuid = node.driver.gpus()[1].uuid
    node.faults["tp", "time"] = StallError(f"rank 1 of lovelace died on dgx-07 ({uuid}) in {tmp_path}/x.py")
    lines = []
    lab = reports.lab("dgx-07", minutes=5, progress=lines.append)

    assert lab.passed and lab.archive == Path("dgx-07.tar.gz") and outcomes(lab) == [("tp", "failed")]
    assert {name: tally.done for name, tally in lab.results.stages.items()} == {
        "health": 1,
        "correctness": 3,
        "links": 2,
        "paper": 6,
    }
    assert re.fullmatch(r"\[ +1\.0 s\] correctness: tp, .*2 GPUs: done after 1\.0 s", lines[2])
    assert load_system(lab.profile).machines[-1].gpus == 2 and "rank 1 of" in lab.page.read_text()
    sent = unpacked_text(lab.archive)
    assert "rank 1 of <user> died on <host>" in sent
    assert not re.search(f"{IDENTIFIERS}|dgx-07|lovelace|{tmp_path.name}", sent)
    refit = calibrate(lab.archive, output="again.toml")
    assert refit.parameters == lab.results.calibration.parameters != ()


def test_a_hang_costs_one_case_and_the_lab_still_ends_in_time(unfitted):
    unfitted.faults["microbatch", "time"], unfitted.run_s = TimeoutError(), 9.0
    lab = reports.lab("out", minutes=2)

    assert outcomes(lab) == [("microbatch", "hung")] and unfitted.now_s < 120
    assert 0 < len(lab.results.times) < 5 and lab.archive.exists()


def test_an_interrupted_lab_resumes_and_repeats_only_the_step_that_was_cut_off(unfitted):
    unfitted.faults["tp_overlap", "time"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        reports.lab("out", minutes=5)
    assert len(read_measurements(["out"]).cases) == 2

    assert len(reports.lab("out", minutes=5).results.times) == 6
    assert len(unfitted.runs) == 3 + 6 + 1

    unfitted.driver = FakeDriver(4)
    with pytest.raises(InputError, match=r"whose gpus is 2, but here it is 4.*--output"):
        reports.lab("out", minutes=5)


def test_one_gpu_checks_partitions_in_processes_and_times_them_in_one(unfitted):
    unfitted.driver = FakeDriver(1)
    lab = reports.lab("out", minutes=5)

    assert [in_processes for _, in_processes in unfitted.runs] == [True] * 3 + [False] * 6
    assert {row.case.workload.tokens for row in read_measurements([lab.archive]).cases} == {512, 1024}


def test_a_wrong_result_and_a_faulty_node_head_the_verdict_and_fail_the_command(node, capsys):
    node.faults = {("tp", "check"): {"error": 0.4}, ("tp", "time"): {"error": float("nan")}}
    node.health = "fail"
    with pytest.raises(SystemExit) as ending:
        main(["lab", "--minutes", "5", "--output", "out", "--json"])

    data = json.loads(capsys.readouterr().out)
    assert ending.value.code == 1 and data["calibration"]
    assert re.match(r"The node failed .* 2 cases gave a wrong result", data["verdict"])
    assert [check["outcome"] for check in data["checks"]] == ["wrong", "done", "done"]
    assert len(read_measurements(["out"]).cases) == 5


def test_a_fit_that_is_too_slow_gives_way_to_one_of_fewer_rows(node):
    node.slow_fits = 2
    lab = reports.lab("out", minutes=5)

    assert node.fits[0] == 6 > node.fits[1] > node.fits[2] == 0
    assert lab.profile.exists() and "has 0 of the 6 cases" in lab.results.notes[0]
    assert len(read_measurements([lab.archive]).cases) == 6


def test_a_lab_that_measured_nothing_does_not_pass(node):
    node.run_s = 100.0
    node.driver = FakeDriver(1)
    lab = reports.lab("out", minutes=1)
    assert not lab.passed and lab.report().data["verdict"].startswith("Too little was measured")


def test_without_a_fit_the_rows_and_the_report_are_still_sent(unfitted):
    lab = reports.lab("out", minutes=5)

    assert (lab.profile, lab.passed) == (None, False) and "profile is missing" in lab.results.notes[0]
    with tarfile.open(lab.archive) as archive:
        assert {"ctaflow-lab/cases.csv", "ctaflow-lab/report.html"} <= set(archive.getnames())


def test_the_death_of_a_planner_loses_no_case(unfitted):
    unfitted.broken_pools = 4
    lab = reports.lab("out", minutes=5)
    assert outcomes(lab) == [("tp", "failed")] and len(lab.results.times) == 6


def test_a_late_plan_does_not_keep_the_gpus_idle(unfitted, monkeypatch):
    late, real_start = Future(), planners.Planners.start

    def start(self):
        real_start(self)
        name = next(iter(self._plans))
        plans.append(self._plans[name].result())
        self._plans[name] = late

    def finish_late(line):
        if "paper:" in line and not late.done():
            late.set_result(plans[0])

    plans = []
    monkeypatch.setattr(planners.Planners, "start", start)
    monkeypatch.setattr(measuring, "_PLAN_WAIT_S", 0)
    reports.lab("out", minutes=5, progress=finish_late)
    assert [case.workload.tokens for case, _ in unfitted.runs[:5]] == [100, 100, 512, 100, 512]


def test_planning_gives_settings_a_prediction_and_compiled_kernels(monkeypatch):
    monkeypatch.setattr(planners, "build_ahead", lambda plans, gpu: built.extend(plans))
    built, settings = [], replace(key_cases.PAPER_KERNEL, band=2)
    case = Case(Workload(256, (512,) * 3), load_system("hgx-h200"), settings=settings)
    plan = planners.plan_case(case, FakeDriver().gpus()[0])
    assert plan.settings == settings and len(built) == 1
    assert plan.predicted_us == pytest.approx(measurement(case).latency_us, rel=0.2)


def test_rows_and_files_that_others_put_into_the_folder_are_not_sent(unfitted):
    reports.lab("out", minutes=5)
    Path("out/secret.csv").write_text("lovelace\n")
    header, first, *others = Path("out/cases.csv").read_text().splitlines()
    foreign = first.replace("hgx-h200", "lovelace.toml").replace("case ", "run-")
    Path("out/cases.csv").write_text("\n".join([header, first, foreign, *others]))

    assert "lovelace" not in unpacked_text(reports.lab("out", minutes=5).archive)
    assert "lovelace" in Path("out/cases.csv").read_text()


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        *(("new", {"minutes": bad}, "minutes must be") for bad in (0, -1, 1e9, float("nan"), "5", True)),
        ("new", {"preset": "mine.toml"}, "unknown preset"),
        ("thesis", {}, "not a lab's"),
        ("thesis/lab.toml", {}, "cannot write"),
        ("sent", {}, "left from another lab"),
        ("new.tar.gz", {}, "is a folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(node, output, options, message):
    Path("thesis").mkdir()
    kept = (Path("thesis/lab.toml"), Path("sent.tar.gz"))
    for path in kept:
        path.write_text("mine")
    with pytest.raises(InputError, match=message):
        reports.lab(output, **options)
    assert [path.read_text() for path in kept] == ["mine", "mine"] and not node.runs


def test_two_labs_do_not_share_a_folder(unfitted):
    def start_another(line):
        with pytest.raises(CtaflowError, match="another lab is at work"):
            reports.lab("out")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reports.lab("out", progress=start_another)
    assert unfitted.stops == 1


def processes_with(variable):
    """Returns the command line of each process whose environment holds `variable`, by its id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if variable.encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "cmdline").read_bytes().decode(errors="replace")
    return found


def kill_a_rank(lab, variable, log):
    """Kills one of the ranks of the first check. Returns its id, or None if the lab started no ranks."""
    while lab.poll() is None:
        ranks = [pid for pid, line in processes_with(variable).items() if "ctaflow.runtime.ranks" in line]
        if len(ranks) > 1 and "health:" in log.read_text():
            time.sleep(1)
            os.kill(max(ranks), signal.SIGKILL)
            return max(ranks)
        time.sleep(0.2)
    return None


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself, so run it alone")
def test_two_minutes_on_this_machine_survive_a_killed_rank(tmp_path):
    folder, log, variable = tmp_path / "lab", tmp_path / "log", f"CTAFLOW_TEST={tmp_path}"
    command = [sys.executable, "-m", "ctaflow.cli", "lab", "--minutes", "2", "--output", folder]
    environment = os.environ | {"CTAFLOW_TEST": str(tmp_path), "COLUMNS": "140"}
    began_s = time.monotonic()
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as lab:
        try:
            killed = kill_a_rank(lab, variable, log)
            lab.wait(180)
        finally:
            lab.kill()
            took_s = time.monotonic() - began_s
            print(f"{log.read_text()}\nThe lab took {took_s:.1f} s, and ended with status {lab.returncode}.")
    time.sleep(1)

    assert took_s < 120 and not processes_with(variable)
    data = json.loads((folder / "report.json").read_text())
    assert lab.returncode == (0 if data["passed"] else 1) and data["calibration"] and data["health"]
    assert killed and [each["outcome"] for each in data["setbacks"] if each["outcome"] != "left out"] == [
        "failed"
    ]
    assert data["stages"]["correctness"]["done"] and data["stages"]["paper"]["done"]

    sent = unpacked_text(archive := tmp_path / "lab.tar.gz")
    names = {socket.gethostname(), str(tmp_path), str(Path.home()), sys.prefix} - {"/"}
    assert not re.search("|".join([IDENTIFIERS, *(rf"(?<!\w){re.escape(name)}\b" for name in names)]), sent)
    # The page's style sheet and the profile have the word "root" in other meanings.
    assert getpass.getuser() == "root" or not re.search(rf"\b{re.escape(getpass.getuser())}\b", sent)
    assert calibrate(archive, output=tmp_path / "again.toml").parameters
