"""What only a process of its own can show: signals, pipes, limits and imports."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from ctaflow.sim import limits

QUICK = "--engine analytic --strategy tp"
MANY_COMMANDS = """
import contextlib, io, json, sys
from ctaflow.cli import main

for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        try:
            main(line.split())
        except SystemExit as ending:
            print(json.dumps([ending.code, messages.getvalue()]))
"""


def limited(kind, amount):
    return lambda: resource.setrlimit(kind, (amount, amount))


@pytest.fixture
def long_table(tmp_path):
    (tmp_path / "long.csv").write_text("tokens\n" + "1024\n" * 10_000)
    return f"predict --cases long.csv {QUICK} --jobs 1"


def test_ctrl_c_keeps_the_rows_that_ended(start, long_table):
    process = start(long_table, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    first = [process.stdout.readline() for _ in range(2)]
    process.send_signal(signal.SIGINT)
    assert set(process.stdout) <= {first[1]}
    assert process.wait() == 130
    assert "Traceback" not in process.stderr.read()


def test_a_closed_pipe_is_quiet(start, long_table):
    process = start(long_table)
    process.stdout.readline()
    process.stdout.close()
    assert [line for line in process.stderr if not line.startswith(("Reading the table", "Rows"))] == []


def test_a_full_disk_is_named_and_loses_nothing(start, tmp_path):
    profile = tmp_path / "mine.toml"
    profile.write_text("old")
    with (tmp_path / "out").open("w") as out:
        for line in ("show -o mine.toml", "show --json"):
            process = start(line, stdout=out, preexec_fn=limited(resource.RLIMIT_FSIZE, 100))
            (message,) = process.stderr.read().splitlines()
            assert "cannot write" in message
            assert process.wait() != 0
    assert profile.read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"mine.toml", "out"}


def test_compare_is_the_same_under_any_hash_seed_and_imports_little(start):
    line = "compare --tokens 512 --dims 512-1024-512 --devices 4"
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONIOENCODING": "ascii"}
    (first, imports), (second, _) = (
        start(line, env=environment | {"PYTHONHASHSEED": seed}).communicate() for seed in "12"
    )
    assert "pipeline" in first
    assert first == second
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "simpy" in packages
    assert not packages & {"scipy", "matplotlib", "jinja2", "cupy", "loky", "huggingface_hub"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_past_a_limit_the_refusal_comes_under_a_4_gb_cap(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(8 * 2**30)
    (tmp_path / "wide.csv").write_text("tokens,dims" + ",a" * 100_000)
    (tmp_path / "tall.csv").write_text("tokens\n" + "8\n" * limits.MAX_LINES)
    axis = list(range(1, 1100))
    (tmp_path / "study.toml").write_text(f"[axes]\ntokens = {axis}\nchunk_rows = {axis}")
    causes = {
        f"compare --tokens {limits.MAX_TOKENS + 1}": "tokens",
        "compare --tokens 1e300": "tokens",
        "compare --dims 2M-2M": "width",
        f"compare --dims {'-'.join(['8'] * (limits.MAX_LAYERS + 2))}": "layers",
        "compare --devices 1000000": "devices",
        "compare --blocks 1000000": "blocks",
        "predict --strategy pipeline --tokens 16M --dims 64k-64k-64k": "analytic",
        "predict --strategy microbatch --tokens 16M --chunk-rows 1": "analytic",
        "compare --tokens 16M --dims 1M-1M-1M": "analytic",
        "compare --model huge": "MiB",
        "compare --system huge": "MiB",
        "predict --cases huge": "MiB",
        "predict --cases wide.csv": "columns",
        "predict --cases tall.csv": "lines",
        "sweep study.toml": "points",
    }
    done = subprocess.run(
        [sys.executable, "-c", MANY_COMMANDS, *causes],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
        preexec_fn=limited(resource.RLIMIT_AS, 4 * 10**9),
    )
    for (line, cause), ending in zip(causes.items(), done.stdout.splitlines(), strict=True):
        status, message = json.loads(ending)
        assert (status, "limit" in message, cause in message) == (2, True, True), (line, message)
