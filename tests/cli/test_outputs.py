"""Nothing is lost and nothing is silent: collisions, encodings and progress."""

import io
import json
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

from ctaflow import calibrate, reports
from ctaflow.cli import progress
from ctaflow.reports import batch
from ctaflow.sim import load_system, planner
from ctaflow.sim.errors import InputError

LLAMA_8B = Path(__file__).parents[2] / "examples" / "llama_8b.json"
QUICK = "--tokens 128 --dims 128-128-128 --strategy tp"


@pytest.fixture
def files(ctaflow):
    """Inputs of every kind in the working folder. Gives a function that reads all that is there."""
    Path("base.toml").write_text('base = "hgx-h200"\n')
    Path("mine.toml").write_text('base = "base.toml"\n')
    Path("t.csv").write_text("system,tokens,strategy,latency_us\nmine.toml,128,tp,100\n")
    Path("s.toml").write_text('system = "mine.toml"\nstrategy = "tp"\n[axes]\ntokens = [128]\n')
    for folder in ("model", "rows", "drawn"):
        Path(folder).mkdir()
    shutil.copy(LLAMA_8B, "model/config.json")
    shutil.copy("t.csv", "rows/cases.csv")
    Path("model/model.safetensors").write_text("weights")
    Path("link.csv").symlink_to("t.csv")
    Path("dangling").symlink_to("r.csv")
    Path("here").symlink_to(".")
    Path("drawn/parity.png").symlink_to("../t.csv")
    os.link("t.csv", "hard.csv")
    return lambda: {path: path.read_bytes() for path in Path().glob("**/*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "sweep s.toml --output r.csv --report r.csv",
        "sweep s.toml --output r.csv --report rows/../r.csv",
        "sweep s.toml --output r.csv --report dangling",
        "sweep s.toml --output r.csv --report here/r.csv",
        "sweep s.toml --output r.csv --report r.previous.csv",
        "sweep s.toml --report s.csv",
        "sweep s.toml --output out/curves.png --figures out",
        "compare --report x --trace x",
        "compare --report x --figures x",
        "compare --report x --trace x/t.json",
        "predict --report out/timeline.svg --figures out --figure-format svg",
        "run --system hgx-h200 --trace x --report ./x",
        "validate --node --junit x --report x",
        "calibrate t.csv --output x --report x",
        "calibrate t.csv --report profile.toml",
        "calibrate --raw rows --report rows/micro.csv",
        "calibrate --raw x --output x",
    ],
)
def test_two_outputs_in_one_place_are_refused(ctaflow, files, line):
    before, ending = files(), ctaflow(line)
    assert (ending.status, ending.out, files()) == (2, "", before)
    assert "would collide" in ending.err


@pytest.mark.parametrize(
    "line",
    [
        "sweep s.toml --report s.toml",
        "sweep s.toml --output s.toml",
        "sweep s.toml --output base.toml",
        "compare --system mine.toml --report mine.toml",
        "compare --system mine.toml --trace base.toml",
        "predict --model model --trace model/config.json",
        "run --system hgx-h200 --model model --layer 0 --trace model/model.safetensors",
        "validate t.csv --report link.csv",
        "validate link.csv --report ~/t.csv",
        "validate t.csv --report hard.csv",
        "validate t.csv --report mine.toml",
        "validate t.csv --figures drawn",
        "calibrate t.csv --output link.csv",
        "calibrate t.csv --report t.csv",
        "calibrate rows --output rows/cases.csv",
        "calibrate --system mine.toml --output base.toml",
        "reproduce --system mine.toml --report mine.toml",
        "show mine.toml --output mine.toml",
    ],
)
def test_an_output_over_an_input_is_refused(ctaflow, files, monkeypatch, line):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    before, ending = files(), ctaflow(line)
    assert (ending.status, ending.out, files()) == (2, "", before)
    assert "which is an input" in ending.err


def test_python_refuses_the_same_and_forgets_an_output_once_its_job_ends(files):
    before = files()
    for job in (
        lambda: reports.sweep("s.toml", out="mine.toml"),
        lambda: calibrate.calibrate("t.csv", output="link.csv"),
        lambda: calibrate.calibrate(output="mine.toml", base=load_system("mine.toml")),
    ):
        with pytest.raises(InputError, match="which is an input"):
            job()
    assert files() == before and load_system("mine.toml").gpu.model == "h200"


def test_outputs_may_share_a_folder_or_a_device(ctaflow):
    assert ctaflow(f"predict {QUICK} --report /dev/null --trace /dev/null").status == 0
    assert ctaflow(f"predict {QUICK} --trace out/t.json --figures out").status == 0


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "utf-16"])
def test_json_is_utf_8_in_any_terminal(ctaflow, monkeypatch, encoding):
    Path("t.csv").write_text("tokens,x_name\n128,模型\n", encoding="utf-8")
    for line, text in (("show --json", "µs"), (f"predict --cases t.csv {QUICK} --json", "模型")):
        monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding))
        assert ctaflow(line).status == 0
        assert text in str(json.loads(terminal.buffer.getvalue().decode("utf-8")))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_json_takes_a_file_name_that_is_not_text(ctaflow):
    Path(name := os.fsdecode(b"caf\xe9.toml")).write_text('base = "hgx-h200"\n')
    assert ctaflow(f"predict {QUICK} --json --system", name).json["system"] == "caf?"


def test_a_label_that_the_font_lacks_is_noted_once(ctaflow):
    study = 'strategy = "tp"\n[axes]\ntokens = [128, 256]\n[variants]\n"模型" = {}\nplain = { devices = 4 }\n'
    Path("s.toml").write_text(study, encoding="utf-8")
    ending = ctaflow("sweep s.toml --jobs 1 --json --figures out")
    assert ending.json and ending.err.count('can\'t draw all of "模型"') == 1


class Watched(io.StringIO):
    """Standard error, which says when some words have come."""

    def __init__(self, words, terminal):
        super().__init__()
        self.words, self.terminal, self.seen = words, terminal, threading.Event()

    def isatty(self):
        return self.terminal

    def write(self, text):
        if self.words in text:
            self.seen.set()
        return super().write(text)


@pytest.mark.parametrize("terminal", [False, True], ids=["log", "terminal"])
@pytest.mark.parametrize(
    ("line", "module", "step", "words"),
    [
        ("predict --cases t.csv", batch, "best_trial", "Rows: 2 of 3"),
        ("predict", planner, "predict", "Predicting"),
        ("compare", planner, "compare", "Comparing"),
    ],
)
def test_slow_work_shows_progress_beside_clean_json(
    ctaflow, monkeypatch, terminal, line, module, step, words
):
    Path("t.csv").write_text("tokens\n8\n16\n128\n")
    stderr, real = Watched(words, terminal), getattr(module, step)

    def slow(case, *arguments, **options):
        """The case of 128 tokens lasts until the progress is seen."""
        assert case.workload.tokens < 128 or stderr.seen.wait(60)
        return real(case, *arguments, **options)

    monkeypatch.setattr(module, step, slow)
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("QUIET_S", "_LINE_INTERVAL_S", "_BAR_INTERVAL_S"):
        monkeypatch.setattr(progress, name, 0.01)
    assert ctaflow(f"{line} {QUICK} --json").json
    assert words in stderr.getvalue() and ("\x1b[" in stderr.getvalue()) == terminal
