"""The speed of the models and of the command line, each as a ratio to a baseline timed in the same run.

Run `python benchmarks/cpu.py`. It exits with 1 if a ratio is past its target.
"""

import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

import numpy as np
import simpy
from rich.console import Console
from rich.table import Table

from ctaflow.sim import predict_array
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.des import simulate
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.strategies import make_plan

ROUNDS = 5
TOKENS = 16384
TIMEOUTS = 300_000
ARRAY_CASES = 10_000


def paper_case(tokens: int) -> Case:
    """Eight layers of 8192 x 8192 on eight B200."""
    settings = Settings("pipeline", split="layers", kernel="plain", tile=PLAIN_TILE, band=4, release="row")
    return Case(Workload(tokens, (8192,) * 9), load_system("paper-b200"), devices=8, settings=settings)


def simulate_case(case: Case) -> None:
    simulate(make_plan(case), case.system, case.timing)


def estimate_many(case: Case) -> None:
    predict_array(case, tokens=np.arange(1, ARRAY_CASES + 1) * 8)


def bare_timeouts() -> None:
    def ticks(env: simpy.Environment) -> Generator[simpy.Event, None, None]:
        for _ in range(TIMEOUTS):
            yield env.timeout(1)

    env = simpy.Environment()
    env.process(ticks(env))
    env.run()


def command(*words: str) -> Callable[[], object]:
    return partial(subprocess.run, words, check=True, capture_output=True)


def best_seconds(*jobs: Callable[[], object], clock: Callable[[], float] = time.process_time) -> list[float]:
    """The jobs take turns, so that a busy spell of the machine falls on all alike."""
    best = [float("inf")] * len(jobs)
    for _ in range(ROUNDS):
        for index, job in enumerate(jobs):
            start = clock()
            job()
            best[index] = min(best[index], clock() - start)
    return best


def peak_mb(case: Case) -> float:
    tracemalloc.start()
    simulate_case(case)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def main() -> int:
    case, tenfold = paper_case(TOKENS), paper_case(10 * TOKENS)
    ctas = make_plan(case).ctas
    timeouts_s, simulation_s, tenfold_s, arrays_s = best_seconds(
        bare_timeouts,
        partial(simulate_case, case),
        partial(simulate_case, tenfold),
        partial(estimate_many, case),
    )
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    compare_s, import_s = best_seconds(
        command(shutil.which("ctaflow", path=search_path) or "ctaflow", "compare"),
        command(sys.executable, "-c", "import scipy.optimize, simpy"),
        clock=time.perf_counter,
    )
    rows = [
        (
            f"A CTA of {ctas:,}, to a bare timeout",
            "µs",
            simulation_s / ctas * 1e6,
            timeouts_s / TIMEOUTS * 1e6,
            30,
        ),
        ("Ten times the tokens: time", "s", tenfold_s, simulation_s, 13),
        ("Ten times the tokens: memory", "MB", peak_mb(tenfold), peak_mb(case), 13),
        (f"{ARRAY_CASES:,} analytical cases, to one simulation", "s", arrays_s, simulation_s, 1),
        ("ctaflow compare, to importing SciPy and SimPy", "s", compare_s, import_s, 5),
    ]
    table = Table("Benchmark", "Measured", "Baseline", "Ratio", "Target")
    for name, unit, measured, baseline, target in rows:
        table.add_row(
            name,
            f"{measured:.3g} {unit}",
            f"{baseline:.3g} {unit}",
            f"{measured / baseline:.2f}",
            f"{target}",
        )
    Console().print(table)
    return int(any(measured > target * baseline for _, _, measured, baseline, target in rows))


if __name__ == "__main__":
    sys.exit(main())
