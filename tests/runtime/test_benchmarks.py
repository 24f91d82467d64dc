"""benchmarks/gpu.py runs from end to end, on small cases against the stand-in for the driver."""

import importlib
from pathlib import Path
from types import SimpleNamespace

from ctaflow.runtime.cuda import driver as driver_module
from ctaflow.sim.inputs.cases import read_cases

from .stand_in import StandIn


def test_rows_give_verdicts_and_a_case_table(monkeypatch, tmp_path, capsys, request):
    stand_in, table = StandIn(), tmp_path / "rows.csv"
    monkeypatch.setattr(driver_module, "Driver", lambda: stand_in)
    driver_module.get_driver.cache_clear()
    request.addfinalizer(driver_module.get_driver.cache_clear)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    gpu = importlib.import_module("gpu")
    small = {"tokens": 256, "kernel": "plain"}
    monkeypatch.setattr("gpu_harness.workers", lambda: SimpleNamespace(map=map))
    monkeypatch.setattr(gpu, "CHAINS", [{"devices": 2, "sms": 64, "dims": (64, 64, 64), **small}])
    monkeypatch.setattr(gpu, "PAPER_GEMM", gpu.PAPER_GEMM | small | {"dims": (64, 64)})
    monkeypatch.setattr(
        "sys.argv", ["gpu.py", "paper", "pipeline", "tp", "planner", "--samples=1", f"--table={table}"]
    )

    status = gpu.main()

    verdicts = [line.split()[-1] for line in capsys.readouterr().out.splitlines() if " target " in line]
    assert len(verdicts) == 10
    assert status == ("MISSED" in verdicts)
    strategies = {row.case.settings.strategy for row in read_cases(table).rows}
    assert strategies == {"single", "pipeline", "microbatch", "tp"}
