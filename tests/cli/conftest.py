import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from ctaflow.cli import main, progress


@dataclass
class Ending:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def ctaflow(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(progress, "QUIET_S", 3600)  # so that standard error is the same on a slow machine

    def run(line, *more):
        with pytest.raises(SystemExit) as ending:
            main([*line.split(), *map(str, more)])
        return Ending(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def start(tmp_path):
    """Starts a command line as a process of its own."""
    processes = []

    def start(line, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [sys.executable, "-m", "ctaflow.cli", *line.split()]
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, **streams))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
